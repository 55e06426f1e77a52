"""Half floats by integer arithmetic. Without F16C, LLVM would call a library that may be absent."""

from __future__ import annotations

from llvmlite import ir

from convolt.codegen.emitter import I32, Emitter

_REBIAS = (127 - 15) << 23
_INFINITY, _HALF_INFINITY, _HALF_NAN = 0x7F800000, 0x7C00, 0x7E00
_SMALLEST_NORMAL, _OVERFLOW = 113 << 23, 143 << 23  # 2 ** -14 and 2 ** 16, as float32
_ONE_HALF = 126 << 23


def widen(emitter: Emitter, halves: ir.Value) -> ir.Value:
    """Return the bits of half floats as float32."""
    code, (_, words, floats) = emitter.ir, _types(emitter)
    bits = code.zext(halves, words)
    size = code.and_(bits, words(0x7FFF))
    normal = code.add(code.shl(size, words(13)), words(_REBIAS))
    tiny = code.bitcast(code.fmul(code.sitofp(size, floats), floats(2.0**-24)), words)
    result = code.select(code.icmp_signed("<", size, words(0x400)), tiny, normal)
    is_special = code.icmp_signed(">=", size, words(_HALF_INFINITY))
    result = code.select(is_special, code.or_(normal, words(_INFINITY)), result)
    return code.bitcast(code.or_(result, code.shl(code.xor(bits, size), words(16))), floats)


def narrow(emitter: Emitter, singles: ir.Value) -> ir.Value:
    """Return a vector of float32 as the bits of half floats, rounded to even."""
    code, (shorts, words, floats) = emitter.ir, _types(emitter)
    bits = code.bitcast(singles, words)
    size = code.and_(bits, words(0x7FFFFFFF))
    is_odd = code.and_(code.lshr(size, words(13)), words(1))
    normal = code.lshr(code.add(code.add(size, words(0xFFF - _REBIAS)), is_odd), words(13))
    # Adding one half leaves a tiny number, rounded, in the lowest bits.
    shifted = code.bitcast(code.fadd(code.bitcast(size, floats), floats(0.5)), words)
    tiny = code.sub(shifted, words(_ONE_HALF))
    result = code.select(code.icmp_signed("<", size, words(_SMALLEST_NORMAL)), tiny, normal)
    result = code.select(
        code.icmp_signed(">=", size, words(_OVERFLOW)), words(_HALF_INFINITY), result
    )
    result = code.select(code.icmp_signed(">", size, words(_INFINITY)), words(_HALF_NAN), result)
    signed = code.or_(result, code.lshr(code.xor(bits, size), words(16)))
    return code.trunc(signed, shorts)


def _types(emitter: Emitter) -> list[ir.VectorType]:
    return [ir.VectorType(kind, emitter.lanes) for kind in (ir.IntType(16), I32, ir.FloatType())]
