"""What all of x86-64's vector extensions share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from convolt.codegen.isa import soft_half
from convolt.codegen.isa.base import Isa
from convolt.codegen.types import I64, VOID

if TYPE_CHECKING:
    from convolt.codegen.builder import Builder
    from convolt.codegen.target import Target
    from convolt.codegen.vectors import Vec

_FLUSH_DENORMALS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero bits
_PAIR_SUMS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


class X86(Isa):
    triples = ("x86_64",)
    register_class = "v"

    def widen_half(self, x: Vec) -> Vec:
        return super().widen_half(x) if x.emitter.target.has("f16c") else soft_half.widened(x)

    def narrow_to_half(self, x: Vec) -> Vec:
        return super().narrow_to_half(x) if x.emitter.target.has("f16c") else soft_half.narrowed(x)

    def pause(self, k: Builder) -> None:
        k.call("llvm.x86.sse2.pause", VOID, [])

    @contextmanager
    def flushing_denormals(self, k: Builder) -> Iterator[None]:
        saved, flushing = k.local(1, "int32"), k.local(1, "int32")
        k.call("llvm.x86.sse.stmxcsr", VOID, [saved.value])
        mode = saved.read()
        flushing.write(mode.rebound(k.ir.or_(mode.value, I64(_FLUSH_DENORMALS))))
        k.call("llvm.x86.sse.ldmxcsr", VOID, [flushing.value])
        yield
        k.call("llvm.x86.sse.ldmxcsr", VOID, [saved.value])

    def dots_bytes(self, target: Target) -> bool:
        # Without VNNI there is only pmaddubsw, which saturates at 16 bits.
        return target.has("avx512vnni" if self.vector_bytes == 64 else "avxvnni")

    def dot_bytes(self, total: Vec, unsigned: Vec, signed: Vec) -> Vec:
        name = f"llvm.x86.avx512.vpdpbusd.{8 * self.vector_bytes}"
        return total.called(name, unsigned.value, signed.value)

    def dot_shorts(self, total: Vec, left: Vec, right: Vec) -> Vec:
        if self.dots_bytes(total.emitter.target):
            name = f"llvm.x86.avx512.vpdpwssd.{8 * self.vector_bytes}"
            return total.called(name, left.value, right.value)
        name, factors = (
            f"llvm.x86.{_PAIR_SUMS[self.vector_bytes]}",
            [left.parts(16), right.parts(16)],
        )
        return (total + total.rebound(total.emitter.call(name, total.value.type, factors))).pinned()
