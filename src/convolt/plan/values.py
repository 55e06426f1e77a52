"""What stands for a node's result while it is planned."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Never, cast

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import FLOAT32, UINT8, DType
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.plan.bundle import Bundle
from convolt.runtime import Shape, Tensor
from convolt.symbols import EscapeError, is_symbol

Static = NDArray[Any]
"""A value that is known when planning, such as the result of arithmetic on shapes."""


@dataclass(frozen=True)
class Sizes:
    """Stands for a static array of a few integers, some of which are symbols."""

    dtype: DType
    shape: Shape
    items: tuple[int, ...]

    def __array__(self, *_: object, **__: object) -> Never:
        raise EscapeError


def static_integers(items: Sequence[int], shape: Shape, dtype: DType) -> Static:
    """Return an array, or if there are symbols what few lowerings can take in its place."""
    if any(map(is_symbol, items)):
        return cast("Static", Sizes(dtype, shape, tuple(items)))
    return np.array(items, dtype).reshape(shape)


def integers(array: Static | Sizes | None) -> list[int]:
    if isinstance(array, Sizes):
        return list(array.items)
    return [] if array is None else array.ravel().tolist()


IMAGE_TYPES = (FLOAT32, UINT8)
"""Those in which images stay channels-last between steps."""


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


class Widened(NamedTuple):
    """Bytes that stand for floats of the same values, which some kernels convert as they read."""

    steps: Tensor

    @property
    def shape(self) -> Shape:
        return self.steps.shape

    @property
    def dtype(self) -> DType:
        return FLOAT32


Planned = Tensor | Bundle | Gated | Widened | Static


class Unwritten(NamedTuple):
    """A result whose steps are not emitted yet, so that they can still take an epilogue."""

    result: Tensor
    write: Callable[[Mapped], Planned]
    own: Formula = Formula()
    """What the operator itself applies as it stores."""
    is_shuffled: bool = False
    """Whether its channels are stored in another order, to which no operand would correspond."""
    is_retypable: bool = False
    """Whether `write` gives its epilogue the result's type, and takes a result of any other."""

    def takes(self, epilogue: Formula, dtype: DType) -> bool:
        """Return whether an epilogue, with results of a type, can be applied in the same place."""
        shape = () if self.is_shuffled else self.result.shape
        is_storable = dtype == self.result.dtype or (self.is_retypable and dtype in IMAGE_TYPES)
        return is_storable and all([broadcasts(x.shape, shape) for x in epilogue.operands])

    def written(self, epilogue: Formula | None = None, result: Tensor | None = None) -> Planned:
        """Emit the steps, into a result of another type if one is given."""
        formula = self.own
        if epilogue is not None:
            if (
                self.result.dtype.kind != "f" and not self.is_retypable
            ):  # it may be computed as a float
                formula = formula.then("Cast", to=self.result.dtype.name)
            formula += epilogue
        return self.write(formula.over(result or self.result))


def last_channels(image: Tensor) -> Tensor:
    """View [batch, channels, *spatial] as kernels do: [batch, *spatial, channels]."""
    return image.move_axis(1, -1)


def is_channels_last(value: Planned) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(value, Bundle) or (
            isinstance(value, Widened) and is_channels_last(value.steps)
        )
    return value.dtype in IMAGE_TYPES and lies_channels_last(value)


def lies_channels_last(value: Tensor) -> bool:
    if value.rank < 3 or value.strides[1] != 1 or value.shape[1] < 2:
        return False
    # A transposed view can have adjacent channels by accident, with its pixels in another order.
    strides = [s for s, size in zip(value.strides[2:], value.shape[2:], strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def broadcasts(operand: Shape, result: Shape) -> bool:
    """Return whether an operand can be repeated to fill a result."""
    pairs = zip(reversed(operand), reversed(result), strict=False)
    return len(operand) <= len(result) and all([size in (1, whole) for size, whole in pairs])
