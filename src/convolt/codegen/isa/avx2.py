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


# Code for Haswell may use any of these, and a virtual machine may hide some.
_HASWELL = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")

ISA = Avx2("avx2", _HASWELL, vector_bytes=32, registers=16, cpu="haswell")
