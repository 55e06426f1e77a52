"""What this machine allows: its FMA peak, and its copy bandwidth for data of a given size."""

from __future__ import annotations

import math

import numpy as np

from convolt.bench.timing import race
from convolt.codegen import current_target
from convolt.kernels.epilogue.mapped import Formula
from convolt.kernels.movement.elementwise import elementwise
from convolt.kernels.peak import multiply_adds
from convolt.runtime import Blueprint, Call, Executable, Setup, Tensor, Workspace, aligned_zeros

_SMALLEST, _LARGEST = 20, 29  # powers of two: a call's overhead below, and plain memory above


class Roofline:
    def __init__(self, threads: int) -> None:
        self._threads, self._target = threads, Setup(current_target())
        self._bandwidths: dict[int, float] = {}
        call, flops = multiply_adds(self._target, 64 * threads)
        self.gflops = flops / self._seconds(call) / 1e9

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

    def seconds(self, flops: int, nbytes: int) -> float:
        """Return the least time for some arithmetic and traffic, done in the plain way."""
        return max(flops / self.gflops, nbytes / self.gbs(nbytes)) / 1e9

    def _seconds(self, call: Call) -> float:
        program, workspace = Executable(Blueprint.of([call], [], self._threads)), Workspace()
        return race({"": lambda _: program.run(workspace, [])}, rounds=3, seconds=0.02)[""].ms / 1e3
