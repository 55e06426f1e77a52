"""Walk a window one tap at a time, so that neither padding nor columns take memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from convolt.geometry import Window, tap_outputs

Index = tuple[Any, ...]


def each_tap(
    sizes: Sequence[int], counts: Sequence[int], window: Window, before: Sequence[int]
) -> Iterator[tuple[Index, Index, Index]]:
    """Yield a tap, the windows in which it meets the image, and the pixels that it meets there.

    Each indexes the last axes of an array. Taps come in row-major order.
    """
    per_axis = []
    for axis, (size, count, pad) in enumerate(zip(sizes, counts, before, strict=True)):
        stride, reaches = window.strides[axis], []
        for tap, windows in enumerate(tap_outputs(size, count, axis, window, pad)):
            if windows:
                first = windows.start * stride + tap * window.dilations[axis] - pad
                pixels = slice(first, first + windows.length * stride, stride)
                reaches.append((tap, slice(windows.start, windows.stop), pixels))
        per_axis.append(reaches)
    for combination in itertools.product(*per_axis):
        taps, outputs, inputs = zip(*combination, strict=True)
        yield (..., *taps), (..., *outputs), (..., *inputs)
