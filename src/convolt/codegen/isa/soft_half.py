"""Half floats by integer arithmetic. LLVM would call a library for them, which may be absent."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from convolt.codegen.types import FLOAT16, FLOAT32, INT32

if TYPE_CHECKING:
    from convolt.codegen.vectors import Vec

_UINT16 = np.dtype(np.uint16)
_REBIAS = (127 - 15) << 23
_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F800000, 0x7C00, 0x7E00
_SMALLEST_NORMAL, _OVERFLOW = 113 << 23, 143 << 23  # 2 ** -14 and 2 ** 16, as float32
_ONE_HALF = 126 << 23


def widened(x: Vec) -> Vec:
    bits = x.reinterpreted(_UINT16).cast(INT32)
    size = bits & 0x7FFF
    normal = (size << 13) + _REBIAS
    tiny = (size.cast(FLOAT32) * 2.0**-24).reinterpreted(INT32)
    result = (size < 0x400).select(tiny, normal)
    result = (size >= _HALF_INFINITY).select(normal | _INFINITY, result)
    return (result | (bits ^ size) << 16).reinterpreted(FLOAT32)


def narrowed(x: Vec) -> Vec:
    bits = x.reinterpreted(INT32)
    size = bits & 0x7FFFFFFF
    normal = size + (0xFFF - _REBIAS) + (size >> 13 & 1) >> 13
    # Adding one half leaves a tiny number, rounded, in the lowest bits.
    tiny = (size.reinterpreted(FLOAT32) + 0.5).reinterpreted(INT32) - _ONE_HALF
    result = (size < _SMALLEST_NORMAL).select(tiny, normal)
    result = (size >= _OVERFLOW).select(_HALF_INFINITY, result)
    result = (size > _INFINITY).select(_HALF_NAN, result)
    return (result | (bits ^ size) >> 16).cast(_UINT16).reinterpreted(FLOAT16)
