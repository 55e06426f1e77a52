"""What this machine allows: its peak at each precision, and its bandwidth for data of a size."""

from __future__ import annotations

import math

import numpy as np

from convolt.bench.timing import race
from convolt.codegen import current_target
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.peak import multiply_adds
from convolt.kernels.products.dots import Dot
from convolt.runtime import Blueprint, Call, Executable, Setup, Tensor, Workspace, aligned_zeros

_DOTTED = ("int8", "int16")
_SMALLEST, _LARGEST = 20, 29  # powers of two: a call's overhead below, and plain memory above


class Roofline:
    def __init__(self, threads: int) -> None:
        self._threads, self._target = threads, Setup(current_target())
        self._bandwidths: dict[int, float] = {}
        self._peaks: dict[Dot | None, float] = {}
        self.gflops = self.peak("float32")

    def peak(self, precision: str) -> float:
        """Return the billions of operations per second of a step's plain products."""
        dot = (
            Dot.fastest(self._target.target, np.dtype(precision)) if precision in _DOTTED else None
        )
        if dot not in self._peaks:
            call, operations = multiply_adds(self._target, 64 * self._threads, dot)
            self._peaks[dot] = operations / self._seconds(call) / 1e9
        return self._peaks[dot]

    def gbs(self, nbytes: int) -> float:
        """Return the bytes read plus written per second by a copy that touches about nbytes."""
        power = min(max(round(math.log2(max(1, nbytes))), _SMALLEST), _LARGEST)
        if power not in self._bandwidths:
            both = aligned_zeros((2, 2**power // 8), np.float32)
            both += 1  # untouched pages would all be one page
            source, result = map(Tensor.wrap, both)
            seconds = self._seconds(elementwise(self._target, source, Formula().over(result)))
            self._bandwidths[power] = 2**power / seconds / 1e9
        return self._bandwidths[power]

    def seconds(self, flops: int, nbytes: int, precision: str = "float32") -> float:
        """Return the least time for some arithmetic and traffic, done in the plain way."""
        return max(flops / self.peak(precision), nbytes / self.gbs(nbytes)) / 1e9

    def _seconds(self, call: Call) -> float:
        program, workspace = Executable(Blueprint.of([call], [], self._threads)), Workspace()
        return race({"": lambda _: program.run(workspace, [])}, rounds=3, seconds=0.02)[""].ms / 1e3
