"""Which input pixels make each output pixel of a resize, along one axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from convolt.errors import ShapeError
from convolt.limits import check_memory

_Floats = NDArray[np.float64]

_TABLE_BYTES = 256  # per output pixel, with temporaries
_RADII = {"nearest": 0, "area": 0, "linear": 1, "cubic": 2}
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_ROUNDINGS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Sampling:
    """How to interpolate, in ONNX's terms."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coefficient: float = -0.75
    precision: type[np.floating[Any]] | None = None
    """None for exact coordinates. Else the type in which a framework multiplies by its step."""

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("mode", self.mode, _RADII),
            ("coordinate mode", self.coordinates, get_args(Coordinates)),
            ("nearest mode", self.rounding, _ROUNDINGS),
        ):
            if not isinstance(value, str) or value not in choices:
                raise ShapeError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


class Stretch(NamedTuple):
    """One axis of a resize. A given scale may differ from `after / before`."""

    before: int
    after: int
    scale: Fraction
    crop: tuple[float, float] = (0.0, 1.0)
    is_given: bool = False
    """Whether the scale was given as a float32, rather than following from two sizes."""

    @staticmethod
    def to_size(before: int, after: int) -> Stretch:
        if after < 0 or (after and not before):
            raise ShapeError(f"cannot resize an axis of {before} pixels to {after}")
        return Stretch(before, after, Fraction(after, before) if before else Fraction(1))

    @staticmethod
    def by_scale(before: int, scale: float) -> Stretch:
        """Scale an axis. The size is truncated from a float32 product, as in ONNX Runtime."""
        if not 0 < scale < 2**31:
            raise ShapeError(f"a scale must be positive and below 2**31, got {scale}")
        single = np.float32(scale)
        return Stretch(
            before, int(single * np.float32(before)), Fraction(float(single)), is_given=True
        )


@dataclass(frozen=True, eq=False)
class Taps:
    """Output pixel i is the sum over t of `weights[t, i] * input[indices[t, i]]`."""

    indices: NDArray[np.int64]
    weights: _Floats
    outside: NDArray[np.bool_]
    """The pixels that a crop places beyond the input."""
    is_identity: bool = False

    @staticmethod
    def picking(indices: Sequence[int]) -> Taps:
        """Return the table that copies these pixels."""
        count = len(indices)
        return Taps(np.array([indices], np.int64), np.ones((1, count)), np.zeros(count, bool))

    @property
    def count(self) -> int:
        return len(self.outside)

    @property
    def is_picking(self) -> bool:
        """Whether each output is a copy of one input."""
        return len(self.weights) == 1 and bool((self.weights == 1).all())

    def transposed(self, inputs: int) -> Taps:
        """Return the table of the gradient. Inputs that nothing reads are `outside`."""
        if self.is_identity and not self.outside.any():
            return self
        outputs = np.broadcast_to(np.arange(self.count), self.indices.shape)
        is_read = np.broadcast_to(~self.outside, self.indices.shape)
        pairs, which = np.unique(
            (self.indices * self.count + outputs)[is_read], return_inverse=True
        )
        rows, columns = np.divmod(pairs, self.count)
        counts = np.bincount(rows, minlength=inputs)
        slots = np.arange(len(pairs)) - (np.cumsum(counts) - counts)[rows]
        indices = np.zeros((max(1, counts.max()), inputs), np.int64)
        weights = np.zeros(indices.shape)
        indices[slots, rows], weights[slots, rows] = (
            columns,
            np.bincount(which, self.weights[is_read]),
        )
        # An unread input borrows a neighbour's index, so that a vector's inputs stay close.
        is_unread = counts == 0
        indices[0] = indices[0, np.maximum.accumulate(np.where(is_unread, 0, np.arange(inputs)))]
        weights[0, is_unread] = 1
        return Taps(*_without_zeros(indices, weights), is_unread)

    def interleaved(self, channels: int) -> Taps:
        """Return the table for a line in which each pixel has several adjacent numbers."""
        indices = (self.indices[:, :, None] * channels + np.arange(channels)).reshape(
            len(self.indices), -1
        )
        return Taps(
            indices,
            self.weights.repeat(channels, 1),
            self.outside.repeat(channels),
            self.is_identity,
        )


@functools.lru_cache(maxsize=64)
def resize_taps(stretch: Stretch, sampling: Sampling) -> Taps:
    """Return the table for one axis. With one tap, all weights are 1."""
    shrinking = (
        1 / stretch.scale
        if (sampling.antialias or sampling.mode == "area") and stretch.scale
        else 1
    )
    check_memory("a resize table", int(_TABLE_BYTES * max(1, stretch.after) * max(1, shrinking)))
    last = stretch.before - 1
    if sampling.precision is None:
        centres = _centres(stretch, sampling.coordinates)
    else:
        centres = _stepped_centres(stretch, sampling.coordinates, sampling.precision)
    if sampling.mode == "nearest":
        if stretch.is_given:
            centres = _as_in_float32(centres, sampling.coordinates)
        # The frameworks round in float32, whatever they multiply in.
        rounded = centres if sampling.precision is None else centres.astype(np.float32)
        positions = _ROUNDINGS[sampling.rounding](rounded)[None].astype(np.float64)
        weights = np.ones_like(positions)
    elif sampling.mode == "area":
        positions, weights = _boxes(stretch)
    else:
        positions, weights = _filter(centres, stretch, sampling)
    indices, weights = _without_zeros(np.clip(positions, 0, last).astype(np.int64), weights)
    outside = ((centres < 0) | (centres > last)) & (sampling.coordinates == "tf_crop_and_resize")
    is_identity = stretch.before == stretch.after and np.array_equal(indices, [range(last + 1)])
    return Taps(indices, weights, outside, is_identity)


def resize_tables(
    stretches: Mapping[int, Stretch], sampling: Sampling, *, is_gradient: bool
) -> dict[int, Taps]:
    """Return the table of each resized axis, or of its gradient."""
    tables = {axis: resize_taps(stretch, sampling) for axis, stretch in stretches.items()}
    if is_gradient:
        return {axis: taps.transposed(stretches[axis].before) for axis, taps in tables.items()}
    return tables


def _centres(stretch: Stretch, coordinates: str) -> _Floats:
    """Return input coordinates. Each is one division of whole numbers, so ties are exact."""
    before, after, scale, (start, stop), _ = stretch
    x = np.arange(after, dtype=np.float64)
    up, down = scale.numerator, scale.denominator
    match coordinates:
        case "asymmetric":
            return x * down / up
        case "align_corners":
            return x * (before - 1) / max(1, after - 1)
        case "tf_half_pixel_for_nn":
            return (2 * x + 1) * down / (2 * up)
        case "half_pixel_symmetric":
            return ((2 * x + 1 - after) * down + (before - 1) * up) / (2 * up)
        case "tf_crop_and_resize" if after == 1:
            return x + (start + stop) * (before - 1) / 2
        case "tf_crop_and_resize":
            return start * (before - 1) + x * (stop - start) * (before - 1) / (after - 1)
        case "pytorch_half_pixel" if after == 1:
            return x
        case _:
            return ((2 * x + 1) * down - up) / (2 * up)


def _stepped_centres(stretch: Stretch, coordinates: str, kind: type[np.floating[Any]]) -> _Floats:
    """Return input coordinates as PyTorch, Paddle and MXNet round them."""
    before, after, scale, *_ = stretch
    is_aligned = coordinates == "align_corners"
    step = kind(float(Fraction(before - 1, max(1, after - 1)) if is_aligned else 1 / scale))
    x = np.arange(after).astype(kind)
    if (
        is_aligned
        or coordinates == "asymmetric"
        or (after, coordinates) == (1, "pytorch_half_pixel")
    ):
        return np.asarray(x * step, np.float64)
    shift = 0 if coordinates == "tf_half_pixel_for_nn" else 0.5
    # Their compilers fuse the product and the shift, which rounds once.
    return np.asarray(((x + np.float64(0.5)) * np.float64(step) - shift).astype(kind), np.float64)


def _boxes(stretch: Stretch) -> tuple[_Floats, _Floats]:
    """Average the pixels that each output touches, as adaptive pooling does."""
    edges = np.arange(stretch.after + 1) * stretch.before / stretch.after
    starts, counts = np.floor(edges[:-1]), np.ceil(edges[1:]) - np.floor(edges[:-1])
    offsets = np.arange(counts.max())[:, None]
    return starts + offsets, (offsets < counts) / counts


def _as_in_float32(centres: _Floats, coordinates: str) -> _Floats:
    """Round as ONNX Runtime does. By a float32 0.6, pixel 3 then samples 5 and not 4.9999998."""
    shift = np.float32(0.5 if coordinates in ("half_pixel", "pytorch_half_pixel") else 0)
    rounded = ((centres + shift).astype(np.float32) - shift).astype(np.float64)
    ties = np.floor(rounded) + 0.5
    return np.where(np.abs(rounded - ties) <= 1e-6, ties, rounded)


def _filter(centres: _Floats, stretch: Stretch, sampling: Sampling) -> tuple[_Floats, _Floats]:
    widening = max(1.0, float(1 / stretch.scale)) if sampling.antialias else 1.0
    reach = math.ceil(_RADII[sampling.mode] * widening)
    indices = np.floor(centres) + np.arange(1 - reach, reach + 1, dtype=np.float64)[:, None]
    x = np.abs(indices - centres) / widening
    if sampling.mode == "linear":
        weights = np.maximum(0, 1 - x)
    else:
        weights = cubic_weights(x, sampling.cubic_coefficient)
    if sampling.exclude_outside:
        inside = weights * ((indices >= 0) & (indices < stretch.before))
        weights = np.where(inside.any(axis=0), inside, weights)
    return indices, weights / weights.sum(axis=0)


def cubic_weights(x: NDArray[Any], a: float) -> NDArray[Any]:
    """Return the weights of Keys's filter with coefficient a, at distances x."""
    near, far = (x - 1) * (((a + 2) * x - 1) * x - 1), a * (x - 1) * (x - 2) ** 2
    return np.where(x < 1, near, np.where(x >= 2, 0, far))


def _without_zeros(
    indices: NDArray[np.int64], weights: _Floats
) -> tuple[NDArray[np.int64], _Floats]:
    """Remove zero weights, since zero times infinity would put NaN where none belongs.

    A tap that only some pixels need shares, for the others, the work of their largest tap.
    """
    is_zero = weights == 0
    if not is_zero.any():
        return indices, weights
    is_needed = ~is_zero.all(axis=1)
    indices, weights, is_zero = indices[is_needed], weights[is_needed], is_zero[is_needed]
    largest = np.abs(weights).argmax(axis=0), np.arange(weights.shape[1])
    shares = is_zero.copy()
    shares[largest] = True
    shared_weight = weights[largest] / shares.sum(axis=0)
    return np.where(shares, indices[largest], indices), np.where(shares, shared_weight, weights)
