"""ARM's 64-bit Advanced SIMD."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from convolt.codegen.isa.base import Isa
from convolt.codegen.types import I32, I64, VOID

if TYPE_CHECKING:
    from convolt.codegen.builder import Builder
    from convolt.codegen.target import Target
    from convolt.codegen.vectors import Vec

_FLUSH_DENORMALS = 1 << 24  # FPCR's FZ bit
_SIGN_BITS = 0x80808080 - 2**32


class Neon(Isa):
    triples = ("aarch64", "arm64")
    register_class = "w"
    broadcast_registers = 4  # LLVM loads several ahead
    has_masked_moves = False
    byte_offset = 128  # sdot takes signed bytes on both sides

    def dots_bytes(self, target: Target) -> bool:
        # LLVM may report no features on macOS, but knows those of Apple's cores.
        return target.has("dotprod") or target.cpu.startswith("apple-m")

    def dot_bytes(self, total: Vec, unsigned: Vec, signed: Vec) -> Vec:
        shifted = unsigned ^ _SIGN_BITS
        return total.called("llvm.aarch64.neon.sdot.v4i32.v16i8", shifted.parts(8), signed.parts(8))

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
