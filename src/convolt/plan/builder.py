"""What a lowering works with: layouts, buffers, packed weights and the list of steps."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from convolt.codegen import CACHE_LINE, FLOAT32, UINT8, DType
from convolt.geometry import Taps
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.movement.planar_resize import resize_planar
from convolt.kernels.products import PRODUCTS, ROUNDING
from convolt.plan.bundle import Bundle
from convolt.plan.store import WeightStore, tensors_in
from convolt.plan.values import (
    IMAGE_TYPES,
    Gated,
    Planned,
    Widened,
    last_channels,
    lies_channels_last,
)
from convolt.runtime import Buffer, Call, Filling, Setup, Shape, Tensor

WINOGRAD = "winograd"
FAST_FORMS = frozenset({WINOGRAD, *(kind.form for kind in PRODUCTS if kind.form)})
"""The algorithms that round differently, by the names under which they are switched off."""

PACK = "pack"
"""The algorithm of a step that derives something from weights which came with the run."""

WORD_BYTES = 4
"""Products read the channels of a quantised image in words of this size."""

_T = TypeVar("_T")
_ALIASING_PITCH = 1024  # pixels this many bytes apart would crowd a few cache sets
_MOST_PADDING = 1.15  # whole vectors per pixel keep loads aligned, but cost memory traffic

_name = functools.cache(str)  # NumPy takes microseconds to name a type


class Origin(NamedTuple):
    """The nodes that some steps stand for."""

    names: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    is_final: bool = False
    """Whether the result leaves the plan, and so must end up contiguous."""
    is_exact: bool = False
    """Whether a later node could tell a fast form's rounding from that of direct arithmetic."""


class Step(NamedTuple):
    """One algorithm applied to one result."""

    origin: Origin
    algorithm: str
    calls: Sequence[Call]
    inputs: Sequence[Planned]
    result: Tensor
    flops: int
    precision: str
    """The type in which the operator multiplies."""


class IndexCheck(NamedTuple):
    """Where a run reports an index that only it can see to be outside an axis."""

    origin: Origin
    size: int
    found: Tensor
    """Whether there is one, and its value."""
    complaint: str
    """The message, in which {index}, {lowest} and {highest} are filled in."""
    lowest: int = 0


class PlanBuilder:
    """Collects the steps for one set of input shapes."""

    def __init__(self, setup: Setup, store: WeightStore, disabled: frozenset[str]) -> None:
        self.setup, self.disabled, self.origin = setup, disabled, Origin()
        self.steps: list[Step] = []
        self.sharers = 1
        """How many parts, each like the one that is being described, share its packed weights."""
        self.index_checks: list[IndexCheck] = []
        self._shared, self._own = store, WeightStore(store.setup)
        self.made: MutableMapping[Buffer, tuple[tuple[object, Any], ...]] = {}
        """What has been made from each buffer that a run fills, until that is written again.

        Steps may learn of earlier ones only through this, since a recorder replays no other state.
        """

    @property
    def rounds(self) -> bool:
        """Whether errors as large as those of rounding to int16 are allowed."""
        return self.setup.is_fast and ROUNDING not in self.disabled

    def __copy__(self) -> PlanBuilder:
        # Each part of a plan makes one, and this takes a fifth of the usual time.
        b = object.__new__(type(self))
        b.__dict__.update(self.__dict__)
        return b

    def of(self, origin: Origin) -> PlanBuilder:
        """Return a builder that adds the steps of some nodes to the same plan."""
        b = copy.copy(self)
        b.origin, b.disabled = (
            origin,
            self.disabled | FAST_FORMS if origin.is_exact else self.disabled,
        )
        return b

    def emptied(self) -> PlanBuilder:
        """Return a builder for the same plan that collects steps of its own."""
        b = copy.copy(self)
        b.steps, b.index_checks = [], []
        return b

    def computing_in(self, dtype: DType) -> PlanBuilder:
        """Return a builder whose sums and scalars have another type."""
        if dtype == self.setup.dtype:
            return self
        b = copy.copy(self)
        b.setup = replace(self.setup, dtype=dtype)
        return b

    def emit(
        self,
        algorithm: str,
        inputs: Sequence[Planned],
        result: Mapped,
        *calls: Call,
        flops: int = 0,
        precision: str | None = None,
    ) -> Tensor:
        """Add a step, and return its result. Inputs and flops only describe it."""
        for buffer in [b for call in calls for _, b in call.buffers if b.recipe]:
            if isinstance(filling := buffer.recipe, Filling) and not buffer.is_constant:
                buffer.recipe = None
                self.emit(PACK, [], Formula().over(filling.tensor), *filling.calls)
        if self.made.get(result.tensor.buffer):
            self.made[result.tensor.buffer] = ()
        operands = [x for x in result.tensors[1:] if x.shape and 0 not in x.strides]
        read, precision = (*inputs, *operands), precision or _name(self.setup.dtype)
        self.steps.append(
            Step(self.origin, algorithm, calls, read, result.tensor, flops, precision)
        )
        return result.tensor

    def derived(self, function: Callable[..., _T], *arguments: Hashable) -> _T | None:
        """Return `function(setup, *arguments)`, or None if packing has found that unfit.

        What follows from weights alone is made once for all plans, and all else once in this one.
        """
        derivation = function, arguments
        tensors = list(tensors_in(arguments))
        if filled := [tensor.buffer for tensor in tensors if not tensor.is_constant]:
            make = functools.partial(function, self._own.setup, *arguments)
            return self._once(filled[0], derivation, make)
        for store in (self._shared, self._own):
            if (entry := store.entries.get(derivation, store)) is not store:
                return cast("_T | None", entry)
        if all(tensor.is_weight for tensor in tensors):
            self._shared.add(derivation, is_shared=True)
        else:
            self._own.add(derivation, is_shared=False)
            self._own.pack()  # a verdict on these would not outlast this builder
        return self.derived(function, *arguments)

    def packed(self, function: Callable[..., _T], *arguments: Hashable) -> _T:
        """Return what is `derived` by a function that takes any weights."""
        return cast("_T", self.derived(function, *arguments))

    def new_image(self, shape: Shape, dtype: DType | None = None) -> Tensor:
        """Return a new [batch, channels, *spatial] tensor with the channels last in memory."""
        (batch, channels, *spatial), dtype = shape, dtype or self.setup.dtype
        pitch = channels + (-channels % WORD_BYTES if dtype == UINT8 else 0)
        if any([size > 1 for size in spatial]):
            lanes = self.setup.lanes(max(dtype.itemsize, WORD_BYTES))
            whole = -(-channels // lanes) * lanes
            pitch = whole if whole <= _MOST_PADDING * channels else pitch
            pitch += CACHE_LINE // dtype.itemsize * (pitch * dtype.itemsize % _ALIASING_PITCH == 0)
        return Tensor.empty((batch, *spatial, pitch), dtype).move_axis(-1, 1).slice(1, 0, channels)

    def new_like(self, model: Tensor, shape: Shape, dtype: DType = FLOAT32) -> Tensor:
        """Return a new tensor whose axes lie in memory as the model's do."""
        if dtype in IMAGE_TYPES and len(shape) == model.rank and lies_channels_last(model):
            return self.new_image(shape, dtype)
        is_usable = len(shape) == model.rank and 0 not in model.strides
        return Tensor.empty(shape, dtype, model.order if is_usable else None)

    def tensor(self, value: Planned) -> Tensor:
        """Return a value as one tensor."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Gated):
            out = Formula().then("Mul", value.gate).over(self.new_like(value.image, value.shape))
            return self.map([value.image], out)
        if isinstance(value, Widened):
            return self.copy(value.steps, self.new_like(value.steps, value.shape))
        if isinstance(value, Bundle):
            return self._once(value.parts[0].buffer, value, functools.partial(self._gather, value))
        # What only repeats along an axis is stored once.
        core = value[(*[slice(None if stride else 1) for stride in value.strides], ...)]
        return Tensor.wrap(np.require(core, requirements=["C", "A"])).broadcast_to(value.shape)

    def scalar(self, number: float) -> Tensor:
        return Tensor.scalar(number, self.setup.dtype)

    def floats(self, value: Planned, adjacent: int | None = None) -> Tensor:
        """Return a value in the vectors' type, with stride 1 along any adjacent axis named."""
        return self.arranged(value, self.setup.dtype, adjacent)

    def arranged(self, value: Planned, dtype: DType, adjacent: int | None = None) -> Tensor:
        """Return a value in a type, with stride 1 along any adjacent axis named."""
        x = value.steps if isinstance(value, Widened) else self.tensor(value)
        is_arranged = adjacent is None or x.strides[adjacent] == 1 or x.shape[adjacent] == 1
        if is_arranged:
            return x if x.dtype == dtype else self.copy(x, self.new_like(x, x.shape, dtype))
        if adjacent == 1 and x.rank > 2:
            return self._once(
                x.buffer, (x, _name(dtype)), lambda: self.copy(x, self.new_image(x.shape, dtype))
            )
        order = [axis for axis in range(x.rank) if axis != cast("int", adjacent) % x.rank]
        return self.copy(x, Tensor.empty(x.shape, dtype, [*order, cast("int", adjacent)]))

    def readable(self, value: Planned, adjacent: int | None = None) -> Tensor:
        """Return `floats`, or the bytes that stand for them, for a kernel that converts itself."""
        dtype = value.steps.dtype if isinstance(value, Widened) else self.setup.dtype
        return self.arranged(value, dtype, adjacent)

    def channels_last(self, value: Planned) -> Bundle:
        """Return an image as parts that have adjacent channels, in any order."""
        if isinstance(value, Bundle):
            return value
        dtype = UINT8 if value.dtype == UINT8 else self.setup.dtype
        return Bundle.of(self.arranged(value, dtype, adjacent=1))

    def pieces(self, value: Planned) -> list[Tensor]:
        """Return tensors that give the value when joined along axis 1."""
        is_split = isinstance(value, Bundle) and value.is_in_order
        return list(cast("Bundle", value).parts) if is_split else [self.tensor(value)]

    def reshape(self, value: Planned, shape: Shape) -> Tensor:
        x = self.tensor(value)
        view = x.reshaped(shape)
        return view if view is not None else self.reshape(self.contiguous(x), shape)

    def contiguous(self, x: Tensor) -> Tensor:
        return self.copy(x, Tensor.empty(x.shape, x.dtype))

    def copy(self, x: Tensor, out: Tensor) -> Tensor:
        return self.map([x], Formula().over(out), "copy")

    def map(self, pieces: Sequence[Tensor], out: Mapped, algorithm: str = "elementwise") -> Tensor:
        """Write out's expression of the pieces, joined along axis 1 or, if only one, broadcast."""
        calls = [
            elementwise(self.setup, piece.broadcast_to(part.shape), part)
            for piece, part in zip(pieces, split_like(out, pieces), strict=True)
        ]
        return self.emit(
            algorithm, pieces, out, *calls, flops=out.tensor.size * len(out.expression)
        )

    def _once(self, source: Buffer, key: object, make: Callable[[], _T]) -> _T:
        """Keys are compared and never hashed, since their sizes may be symbols."""
        if source.is_constant:
            return make()
        earlier = self.made.get(source, ())
        for known, result in earlier:
            if known == key:
                return cast("_T", result)
        self.made[source] = (*earlier, (key, result := make()))
        return result

    def _gather(self, bundle: Bundle) -> Tensor:
        joined = bundle.parts[0]
        if len(bundle.parts) > 1:
            joined = self.map(
                bundle.parts, Formula().over(self.new_image(bundle.shape, bundle.dtype)), "concat"
            )
        if bundle.is_in_order:
            return joined
        out = Formula().over(self.new_image(bundle.shape, bundle.dtype))
        pixels, channels = Taps.picking(range(joined.shape[-1])), Taps.picking(bundle.order)
        call = resize_planar(
            self.setup, last_channels(joined), out.viewed(last_channels), pixels, channels
        )
        return self.emit("shuffle", [joined], out, call)


def split_like(out: Mapped, pieces: Sequence[Tensor]) -> list[Mapped]:
    """Divide axis 1 of out as it is divided among the pieces."""
    if len(pieces) == 1:
        return [out]
    parts, start = [], 0
    for piece in pieces:
        parts.append(out.sliced(1, start, piece.shape[1]))
        start += piece.shape[1]
    return parts
