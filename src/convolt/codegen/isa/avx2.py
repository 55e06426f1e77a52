"""AVX2 with fused multiply-adds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from convolt.codegen.isa.x86 import X86

if TYPE_CHECKING:
    from convolt.codegen.vectors import Vec


class Avx2(X86):
    def permute(self, x: Vec, lanes: Vec) -> Vec:
        if not x.is_one_register_of_singles:
            return super().permute(x, lanes)
        return x.called("llvm.x86.avx2.permps", lanes.value)


# LLVM would take these from the name of the CPU, but a virtual machine may hide any.
_OPTIONAL = ("f16c", "bmi", "bmi2", "lzcnt", "movbe")

ISA = Avx2(
    "avx2", ("avx2", "fma"), vector_bytes=32, registers=16, cpu="haswell", optional=_OPTIONAL
)
