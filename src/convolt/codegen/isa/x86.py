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
    from convolt.codegen.vectors import Vec

_FLUSH_DENORMALS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero bits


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
