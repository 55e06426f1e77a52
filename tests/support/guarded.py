"""Run single kernel calls on memory that shows every stray access."""

import ctypes
import math
import mmap
import sys

import numpy as np

from convolt.kernels.epilogue.mapped import Formula
from convolt.runtime import Status, Tensor, run_once

_PROT_NONE, _PAGE_NOACCESS = 0, 1


def around(size):
    """Return sizes that straddle a tile's edges: around(8) gives 1, 7, 8, 9, 16, 17."""
    return sorted({1, max(1, size - 1), size, size + 1, 2 * size, 2 * size + 1})


def small_integers(rng, *shape):
    """Return values whose products sum exactly in float32, so that no tolerance is needed."""
    return rng.integers(-4, 5, shape).astype(np.float32)


def fenced(array):
    """Return a copy that ends at a page on which any access crashes, and starts near another."""
    page, array = mmap.PAGESIZE, np.asarray(array)
    body = math.ceil(array.nbytes / page) * page
    memory = np.frombuffer(mmap.mmap(-1, body + 2 * page), np.uint8)
    memory[:] = 0xFF  # NaN, as floats
    for start in (0, page + body):
        _forbid(ctypes.c_void_p(memory.ctypes.data + start))
    copy = memory[page + body - array.nbytes : page + body].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _forbid(page):
    if sys.platform == "win32":
        before = ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(page, mmap.PAGESIZE, _PAGE_NOACCESS, before)
    else:
        assert ctypes.pythonapi.mprotect(page, mmap.PAGESIZE, _PROT_NONE) == 0


def given(array):
    return Tensor.wrap(fenced(array))


class Output:
    """A result that starts as NaN, with guard zones around it and between its rows."""

    _GAP = 3

    def __init__(self, *shape):
        self._whole = fenced(
            np.full((shape[0] + 2, *shape[1:-1], shape[-1] + self._GAP), np.nan, np.float32)
        )
        self.array = self._whole[1:-1, ..., : shape[-1]]
        self.tensor = Tensor.wrap(self.array)

    def mapped(self, formula=None):
        return (formula or Formula()).over(self.tensor)

    def after(self, call, status=Status.OK):
        """Run a call, check that it wrote nothing else, and return the result."""
        assert run_once(call, threads=2) == status
        result = self.array.copy()
        self.array[...] = np.nan
        assert np.isnan(self._whole).all(), "the kernel wrote outside its output"
        return result
