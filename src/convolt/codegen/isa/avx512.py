"""AVX-512."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from llvmlite import ir

from convolt.codegen.isa.x86 import X86
from convolt.codegen.types import I32

if TYPE_CHECKING:
    from convolt.codegen.memory import Pointer
    from convolt.codegen.vectors import Vec

_ROUND_DOWN, _CURRENT_ROUNDING = 9, 4


class Avx512(X86):
    def has_spare_adders(self, features: Collection[str]) -> bool:
        return "sse4a" in features  # which only AMD has

    def permute(self, x: Vec, lanes: Vec) -> Vec:
        if not x.is_one_register_of_singles:
            return super().permute(x, lanes)
        return x.called("llvm.x86.avx512.permvar.sf.512", lanes.value)

    def pick(self, vectors: Sequence[Vec], lanes: Vec) -> Vec:
        if not vectors[0].is_one_register_of_singles:
            return super().pick(vectors, lanes)
        picks = [
            first.called("llvm.x86.avx512.vpermi2var.ps.512", lanes.value, second.value)
            for first, second in zip(vectors[0::2], vectors[1::2], strict=False)
        ]
        odd = [vectors[-1].permute(lanes)] if len(vectors) % 2 else []
        return self._chosen([*picks, *odd], lanes, 2 * lanes.emitter.lanes)

    def exp2(self, x: Vec, of_fraction: Callable[[Vec], Vec]) -> Vec:
        if not x.is_one_register_of_singles:
            return super().exp2(x, of_fraction)
        # These two take infinities as they come, so nothing needs clamping.
        unmasked = x.value.type(None), ir.IntType(16)(-1), I32(_CURRENT_ROUNDING)
        fraction = x.called("llvm.x86.avx512.mask.reduce.ps.512", I32(_ROUND_DOWN), *unmasked)
        return of_fraction(fraction).called(
            "llvm.x86.avx512.mask.scalef.ps.512", x.value, *unmasked
        )

    def look_up(self, table: Pointer, indices: Vec) -> Vec:
        emitter, code = indices.emitter, indices.emitter.ir
        if not emitter.target.has("avx512vbmi"):
            return super().look_up(table, indices)
        register, own = ir.VectorType(ir.IntType(8), 64), indices.value
        lanes = [min(lane, emitter.lanes) for lane in range(64)]
        wide = code.shuffle_vector(own, own.type(ir.Undefined), ir.VectorType(I32, 64)(lanes))
        quarters = [code.load((table + 64 * i).value, align=1, typ=register) for i in range(4)]
        low, high = (
            emitter.call("llvm.x86.avx512.vpermi2var.qi.512", register, [first, wide, second])
            for first, second in (quarters[:2], quarters[2:])
        )
        found = code.select(code.icmp_signed("<", wide, register(None)), high, low)
        kept = ir.VectorType(I32, emitter.lanes)(lanes[: emitter.lanes])
        return indices.rebound(code.shuffle_vector(found, found, kept))


# To LLVM, a CPU that hides one of the last three has no AVX-512 either.
_REQUIRED = ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx2", "fma", "f16c")

ISA = Avx512("avx512", _REQUIRED, vector_bytes=64, registers=32)
