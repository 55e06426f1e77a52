"""Where the windows of a convolution or a pooling lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.errors import ShapeError
from convolt.geometry.shapes import Progression
from convolt.limits import LARGEST_WINDOW, check_limit
from convolt.symbols import least, most

Sizes = tuple[int, ...]

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Window(NamedTuple):
    """A window's taps, and its step, along each spatial axis."""

    kernel: Sizes
    strides: Sizes
    dilations: Sizes

    @staticmethod
    def checked(
        kernel: Sequence[int],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
    ) -> Window:
        """Return a window, with ones for what is omitted."""
        ones = (1,) * len(kernel)
        window = Window(tuple(kernel), tuple(strides or ones), tuple(dilations or ones))
        for name, values in zip(Window._fields, window, strict=True):
            if len(values) != len(kernel):
                raise ShapeError(f"{name} must have {len(kernel)} values, got {list(values)}")
            if min(values, default=0) < 1:
                raise ShapeError(f"{name} must be at least 1 on every axis, got {list(values)}")
            check_limit(f"the largest of {name}", max(values), LARGEST_WINDOW)
        check_limit("the number of taps", window.taps, LARGEST_WINDOW)
        return window

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def spans(self) -> Sizes:
        """How many pixels the dilated kernel covers."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def lifted(self, rank: int) -> Window:
        """Return this window with leading axes of one tap, up to rank."""
        ones = (1,) * (rank - len(self.kernel))
        return Window(*(ones + values for values in self))


class Placement(NamedTuple):
    """The padding before and after each spatial axis, and the size of the output."""

    before: Sizes
    after: Sizes
    output: Sizes

    @property
    def sides(self) -> list[int]:
        """The padding with two values per axis, as in (top, bottom, left, right)."""
        return [side for pair in zip(self.before, self.after, strict=True) for side in pair]


def count_offsets(
    window: Window, pads: Sequence[int] | None, auto_pad: str, *, ceil_mode: bool
) -> list[int]:
    """Return for each axis the c with which any size holds `(size + c) // stride` windows."""
    offsets = []
    ends = _explicit_pads(window, pads, auto_pad)
    for span, stride, before, after in zip(window.spans, window.strides, *ends, strict=True):
        offset = before + after - span + stride
        if auto_pad.startswith("SAME"):
            offset = stride - 1
        elif ceil_mode:
            # A last, short window counts, unless it would start in the end padding.
            offset = min(offset, before) + stride - 1
        offsets.append(offset)
    return offsets


def place_windows(
    sizes: Sizes,
    window: Window,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    *,
    ceil_mode: bool = False,
) -> Placement:
    """Resolve padding and count windows. Pads lists all the beginnings, then all the ends."""
    _check_rank(sizes, window)
    before, after = _explicit_pads(window, pads, auto_pad)
    offsets = count_offsets(window, pads, auto_pad, ceil_mode=ceil_mode)
    output = []
    for axis, (size, span, stride) in enumerate(
        zip(sizes, window.spans, window.strides, strict=True)
    ):
        count = (size + offsets[axis]) // stride
        if auto_pad.startswith("SAME"):
            before[axis], after[axis] = _halves(
                max(0, (count - 1) * stride + span - size), auto_pad
            )
        padded = before[axis] + size + after[axis]
        if count < 1 or size < 1:
            raise ShapeError(
                f"kernel {window.kernel[axis]} with dilation {window.dilations[axis]} spans {span} "
                f"pixels, but spatial axis {axis} has {size} ({padded} with padding); "
                "use a larger input or more padding"
            )
        output.append(count)
    return Placement(tuple(before), tuple(after), tuple(output))


def place_transposed(
    sizes: Sizes,
    window: Window,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    *,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Placement:
    """Resolve what a transposed convolution crops from each end, and its output size."""
    _check_rank(sizes, window)
    before, after = _explicit_pads(window, pads, auto_pad)
    extras = tuple(output_padding or (0,) * len(sizes))
    if len(extras) != len(sizes) or min(extras) < 0:
        raise ShapeError(f"output_padding must be {len(sizes)} sizes, got {list(extras)}")
    if output_shape is not None and len(output_shape) != len(sizes):
        raise ShapeError(f"output_shape must have {len(sizes)} values, got {list(output_shape)}")
    output = []
    for axis, (size, span, stride) in enumerate(
        zip(sizes, window.spans, window.strides, strict=True)
    ):
        full = stride * (size - 1) + span + extras[axis]
        if output_shape is not None or auto_pad.startswith("SAME"):
            wanted = min(full, size * stride) if output_shape is None else output_shape[axis]
            before[axis] = _halves(max(0, full - wanted), auto_pad)[0]
            after[axis] = full - wanted - before[axis]
        output.append(full - before[axis] - after[axis])
        if output[-1] < 1 or size < 1:
            raise ShapeError(f"spatial axis {axis} of size {size} gives an output of {output[-1]}")
    return Placement(tuple(before), tuple(after), tuple(output))


class Phase(NamedTuple):
    """Every stride-th output of a transposed convolution: a plain convolution, with stride 1."""

    first: int
    outputs: int
    taps: range
    """The taps that reach these outputs, in the order of the inputs that they read."""
    dilation: int
    pad: int


def transposed_phases(axis: int, window: Window, placement: Placement) -> list[Phase]:
    """Return the phases along one axis."""
    kernel, stride, dilation = (values[axis] for values in window)
    size, crop, common = placement.output[axis], placement.before[axis], math.gcd(stride, dilation)
    phases = []
    for first in range(min(stride, size)):
        reaching = (
            t for t in reversed(range(kernel)) if (first + crop - t * dilation) % stride == 0
        )
        last = next(reaching, -1)
        taps, pad = range(last, -1, -stride // common), (last * dilation - first - crop) // stride
        phases.append(
            Phase(
                first,
                Progression.between(first, size, stride).length,
                taps,
                dilation // common,
                pad,
            )
        )
    return phases


def tap_outputs(size: int, count: int, axis: int, window: Window, pad: int) -> list[Progression]:
    """Return, for each tap along an axis, which of count outputs find it inside the image."""
    taps, stride, dilation = (values[axis] for values in window)
    shifts = [pad - tap * dilation for tap in range(taps)]
    return [
        Progression.between(
            most(0, -(-shift // stride)), least(count, (size - 1 + shift) // stride + 1)
        )
        for shift in shifts
    ]


def taps_inside(
    size: int, axis: int, window: Window, placement: Placement, *, count_padding: bool
) -> NDArray[np.int64]:
    """Return, for each window along an axis, how many taps an average divides by.

    If all are whole, one number stands for them.
    """
    before, after = placement.before[axis], placement.after[axis]
    low, high = (-before, size + after) if count_padding else (0, size)
    count, stride = placement.output[axis], window.strides[axis]
    if low <= -before and (count - 1) * stride - before + window.spans[axis] <= high:
        return np.array([window.kernel[axis]])
    starts = np.arange(count) * stride - before

    def taps_below(limit: int) -> NDArray[np.int64]:
        return np.clip(-((starts - limit) // window.dilations[axis]), 0, window.kernel[axis])

    return taps_below(high) - taps_below(low)


def filter_window(
    filter_shape: Sizes,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> Window:
    """Return the window of some filters, which any kernel_shape must agree with."""
    if len(filter_shape) < 3:
        raise ShapeError(f"filters must have rank 3 or more, got shape {list(filter_shape)}")
    if kernel_shape is not None and tuple(kernel_shape) != filter_shape[2:]:
        raise ShapeError(
            f"kernel_shape is {list(kernel_shape)}, but the filters are {list(filter_shape)}"
        )
    return Window.checked(filter_shape[2:], strides, dilations)


def check_filters(channels: int, filter_shape: Sequence[int], groups: int) -> None:
    """Check filters of shape [filters, channels per group, ...] against the input's channels."""
    filters, per_group = filter_shape[:2]
    if groups < 1:
        raise ShapeError(f"groups must be at least 1, got {groups}")
    if filters < 1 or filters % groups:
        raise ShapeError(f"{filters} filters cannot be divided into {groups} groups")
    if channels != per_group * groups or channels < 1:
        raise ShapeError(
            f"the input has {channels} channels, but filters of shape {list(filter_shape)} in "
            f"{groups} group(s) need {per_group * groups}; are the channels on the expected axis?"
        )


def transposed_filter_shape(shape: Sequence[int], groups: int) -> Sizes:
    """Turn [inputs, outputs per group, ...] into [outputs, inputs per group, ...]."""
    inputs, outputs, *kernel = shape
    if groups < 1 or inputs % groups:
        raise ShapeError(f"filters for {inputs} channels cannot be divided into {groups} groups")
    return (groups * outputs, inputs // groups, *kernel)


def _check_rank(sizes: Sizes, window: Window) -> None:
    rank = len(window.kernel)
    if len(sizes) != rank:
        raise ShapeError(f"the kernel has {rank} spatial axes, but the input has {len(sizes)}")


def _explicit_pads(
    window: Window, pads: Sequence[int] | None, auto_pad: str
) -> tuple[list[int], list[int]]:
    rank = len(window.kernel)
    if auto_pad not in _AUTO_PADS:
        raise ShapeError(f"auto_pad must be one of {', '.join(_AUTO_PADS)}, got {auto_pad!r}")
    if not pads or auto_pad != "NOTSET":
        return [0] * rank, [0] * rank
    if len(pads) != 2 * rank or min(pads) < 0:
        raise ShapeError(f"pads must be {2 * rank} values of at least 0, got {list(pads)}")
    check_limit("the largest of pads", max(pads), LARGEST_WINDOW)
    return list(pads[:rank]), list(pads[rank:])


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)
