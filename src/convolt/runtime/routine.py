"""Generated code that is called directly, for work that takes less time than linking a kernel.

It runs on the caller's thread, keeps denormals, and cannot be interrupted.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable

from convolt.codegen import FLOAT32, Builder, Int, Target, compile_function

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)


class Routine:
    """Wraps a function `(k, *words, *floats)`, at the top level of its module, that emits code.

    It sees each word as an Int and each float as a Vec, and returns an Int.
    """

    def __init__(self, emit: Callable[..., Int], *, words: int, floats: int) -> None:
        self._emit, self._words, self._floats = emit, words, floats
        self._pack = struct.Struct(f"{words}q{floats}f").pack
        self._functions: dict[str, Callable[[bytes], int]] = {}

    def run(self, target: Target, *arguments: float) -> int:
        function = self._functions.get(target.name)
        if function is None:
            name = f"{self._emit.__module__}.{self._emit.__name__}"
            address = compile_function(name, target, lambda: self._build(target))
            function = self._functions[target.name] = _SIGNATURE(address)
        return function(self._pack(*arguments))

    def _build(self, target: Target) -> Builder:
        k = Builder(target, FLOAT32, parameters=1)
        packed = k.pointer(k.parameters[0])
        words = [(packed + index).read() for index in range(self._words)]
        rest = (packed + self._words).viewed_as(FLOAT32)
        floats = [(rest + index).broadcast() for index in range(self._floats)]
        k.finish(self._emit(k, *words, *floats))
        return k
