"""What a lowering works with: layouts, buffers, the pending epilogue and the list of steps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import FLOAT32, DType
from convolt.geometry import Taps
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.movement.resize import resize_planar
from convolt.kernels.products.packing import Packing
from convolt.plan.bundle import Bundle
from convolt.runtime import Call, Setup, Shape, Tensor

Static = NDArray[Any]
"""A value that is known when planning: a weight, or the result of arithmetic on shapes."""


class Gated(NamedTuple):
    """One image times a factor per channel, which a pointwise layer can apply to its weights."""

    image: Tensor
    gate: Tensor

    @property
    def shape(self) -> Shape:
        return self.image.shape

    @property
    def dtype(self) -> DType:
        return self.image.dtype


Planned = Tensor | Bundle | Gated | Static

WINOGRAD, PAIRING = FAST_FORMS = "winograd", "pairing"
"""The algorithms that round differently, by the names under which they are switched off."""

_T = TypeVar("_T")
_ALIASING_PITCH = 256  # pixels this many floats apart would crowd a few cache sets
_MOST_PADDING = 1.15  # whole vectors per pixel keep loads aligned, but cost memory traffic


@dataclass(eq=False)
class Origin:
    """The nodes being lowered together."""

    names: tuple[str, ...]
    operators: tuple[str, ...]
    cache: dict[Hashable, Any]
    dtype: DType = FLOAT32
    is_final: bool = False
    """Whether the result leaves the plan, and so must end up contiguous."""
    is_exact: bool = False
    """Whether a later node could tell a fast form's rounding from that of direct arithmetic."""
    tail: Formula | None = None
    """The element-wise nodes after the first node, until a kernel takes them as its epilogue."""


class Step(NamedTuple):
    """One algorithm applied to one result."""

    origin: Origin
    algorithm: str
    calls: Sequence[Call]
    inputs: Sequence[Planned]
    result: Tensor
    flops: int


class IndexCheck(NamedTuple):
    """Where a run reports an index that only it can see to be outside an axis."""

    origin: Origin
    size: int
    found: Tensor
    """Whether there is one, and its value."""


class PlanBuilder:
    """Collects the steps for one set of input shapes."""

    def __init__(
        self,
        setup: Setup,
        constants: dict[int, Tensor | None],
        *,
        is_exact: bool,
        disabled: Collection[str] = (),
    ) -> None:
        self.setup = setup
        self._disabled = FAST_FORMS if is_exact else disabled
        self.steps: list[Step] = []
        self.index_checks: list[IndexCheck] = []
        self.origin = Origin((), (), {})
        self._constants = constants
        self._derived: dict[Hashable, Any] = {}
        self._gathered: dict[Bundle, Tensor] = {}

    def may_use(self, form: str) -> bool:
        """Return whether one of the `FAST_FORMS` is allowed for this origin."""
        return not (self.origin.is_exact or form in self._disabled)

    def emit(
        self,
        algorithm: str,
        inputs: Sequence[Planned],
        result: Mapped,
        *calls: Call,
        flops: int = 0,
    ) -> Tensor:
        """Add a step, and return its result. Inputs and flops only describe it."""
        operands = [
            operand for operand in result.tensors[1:] if operand.shape and 0 not in operand.strides
        ]
        self.steps.append(
            Step(self.origin, algorithm, calls, (*inputs, *operands), result.tensor, flops)
        )
        return result.tensor

    def cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """Return something derived from the node's static inputs, made once for all shapes."""
        if key not in self.origin.cache:
            self.origin.cache[key] = make()
        return cast("_T", self.origin.cache[key])

    def derived(self, key: Hashable, weights: Tensor, make: Callable[[], _T]) -> _T:
        """Return something made from weights: once for all plans if they are constant."""
        if weights.is_constant:
            return self.cached(key, make)
        if (self.origin, key) not in self._derived:
            self._derived[self.origin, key] = make()
        return cast("_T", self._derived[self.origin, key])

    def packed(self, key: Hashable, weights: Tensor, pack: Callable[[], Packing]) -> Tensor:
        """Pack constant weights now, for all plans, and others by a step, once in this plan."""
        return self.derived(key, weights, lambda: self.filled(weights, pack()))

    def filled(self, weights: Tensor, packing: Packing) -> Tensor:
        """Pack weights for one use: now if they are constant, and else by a step."""
        if weights.is_constant:
            return packing.now()
        return self.emit("pack", [weights], Formula().over(packing.tensor), *packing.calls)

    def new_image(self, shape: Shape) -> Tensor:
        """Return a new [batch, channels, *spatial] tensor with the channels last in memory."""
        batch, channels, *spatial = shape
        pitch = channels
        if max(spatial) > 1:
            whole = -(-channels // self.setup.lanes()) * self.setup.lanes()
            pitch = whole if whole <= _MOST_PADDING * channels else channels
            pitch += 16 * (pitch % _ALIASING_PITCH == 0)
        return (
            Tensor.empty((batch, *spatial, pitch), self.setup.dtype)
            .move_axis(-1, 1)
            .slice(1, 0, channels)
        )

    def new_like(self, model: Tensor, shape: Shape, dtype: DType = FLOAT32) -> Tensor:
        """Return a new tensor whose axes lie in memory as the model's do."""
        if dtype == FLOAT32 and len(shape) == model.rank and is_channels_last(model):
            return self.new_image(shape)
        is_usable = len(shape) == model.rank and 0 not in model.strides
        return Tensor.empty(shape, dtype, model.order if is_usable else None)

    def finish(self, result: Tensor, first: Formula | None = None) -> Mapped:
        """Return the node's result with its epilogue: first, then the tail if its shapes allow."""
        formula, tail = first or Formula(), self.origin.tail
        is_usable = tail is not None and self.origin.dtype == result.dtype
        if (
            tail
            and is_usable
            and all(_fits(operand.shape, result.shape) for operand in tail.operands)
        ):
            if result.dtype.kind != "f":  # the kernel may have computed it as a float
                formula = formula.then("Cast", to=result.dtype.name)
            formula, self.origin.tail = formula + tail, None
        return formula.over(result)

    def tensor(self, value: Planned) -> Tensor:
        """Return a value as one tensor."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Gated):
            out = Formula().then("Mul", value.gate).over(self.new_like(value.image, value.shape))
            return self.map([value.image], out)
        if isinstance(value, Bundle):
            if value not in self._gathered:
                self._gathered[value] = self._gather(value)
            return self._gathered[value]
        tensor = self._constants.get(id(value)) or Tensor.wrap(
            np.require(value, requirements=["C", "A"])
        )
        if id(value) in self._constants:
            self._constants[id(value)] = tensor
        return tensor

    def scalar(self, number: float) -> Tensor:
        return Tensor.wrap(np.array(number, self.setup.dtype))

    def is_constant(self, value: Planned) -> bool:
        """Return whether a value is the same in every plan."""
        return id(value) in self._constants

    def floats(self, value: Planned, adjacent: int | None = None) -> Tensor:
        """Return a value in the vectors' type, with stride 1 along any adjacent axis named."""
        x, dtype = self.tensor(value), self.setup.dtype
        is_arranged = adjacent is None or x.strides[adjacent] == 1 or x.shape[adjacent] == 1
        if is_arranged:
            return x if x.dtype == dtype else self.copy(x, self.new_like(x, x.shape, dtype))
        if adjacent == 1 and x.rank > 2:
            return self.copy(x, self.new_image(x.shape))
        order = [axis for axis in range(x.rank) if axis != cast("int", adjacent) % x.rank]
        return self.copy(x, Tensor.empty(x.shape, dtype, [*order, cast("int", adjacent)]))

    def channels_last(self, value: Planned) -> Bundle:
        """Return an image as parts that have adjacent channels, in any order."""
        return value if isinstance(value, Bundle) else Bundle.of(self.floats(value, adjacent=1))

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

    def _gather(self, bundle: Bundle) -> Tensor:
        joined = bundle.parts[0]
        if len(bundle.parts) > 1:
            joined = self.map(bundle.parts, Formula().over(self.new_image(bundle.shape)), "concat")
        if bundle.is_in_order:
            return joined
        out = Formula().over(self.new_image(bundle.shape))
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


def last_channels(image: Tensor) -> Tensor:
    """View [batch, channels, *spatial] as kernels do: [batch, *spatial, channels]."""
    return image.move_axis(1, -1)


def is_channels_last(value: Planned) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(value, Bundle)
    if value.rank < 3 or value.dtype != FLOAT32 or value.strides[1] != 1 or value.shape[1] < 2:
        return False
    # A transposed view can have adjacent channels by accident, with its pixels in another order.
    strides = [s for s, size in zip(value.strides[2:], value.shape[2:], strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def _fits(operand: Shape, result: Shape) -> bool:
    pairs = zip(reversed(operand), reversed(result), strict=False)
    return len(operand) <= len(result) and all([size in (1, whole) for size, whole in pairs])
