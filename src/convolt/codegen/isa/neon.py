"""ARM's 64-bit Advanced SIMD."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from convolt.codegen.isa.base import Isa
from convolt.codegen.types import I32, I64, VOID

if TYPE_CHECKING:
    from convolt.codegen.builder import Builder

_FLUSH_DENORMALS = 1 << 24  # FPCR's FZ bit


class Neon(Isa):
    triples = ("aarch64", "arm64")
    register_class = "w"

    def pause(self, k: Builder) -> None:
        k.call("llvm.aarch64.isb", VOID, [I32(15)])

    @contextmanager
    def flushing_denormals(self, k: Builder) -> Iterator[None]:
        mode = k.call("llvm.aarch64.get.fpcr", I64, [])
        k.call("llvm.aarch64.set.fpcr", VOID, [k.ir.or_(mode, I64(_FLUSH_DENORMALS))])
        yield
        k.call("llvm.aarch64.set.fpcr", VOID, [mode])


# Every such CPU has it, and on some systems LLVM reports no features at all.
ISA = Neon("neon", (), vector_bytes=16, registers=32)
