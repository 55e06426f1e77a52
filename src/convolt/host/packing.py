"""Pack and Unpack: small codes as the digits of numbers, and those as a stream of bits per row."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from convolt.errors import InputError, ShapeError
from convolt.geometry import resolve_axis
from convolt.host.arrays import Array, check_size, scalar
from convolt.host.casting import numpy_type
from convolt.host.registry import host_operator


class _Code(NamedTuple):
    radix: int
    digits: int
    bits: int

    @staticmethod
    def of(bits: int | None, radix: int | None, group_size: int | None) -> _Code:
        if bits is not None and 1 <= bits <= 8 and radix is None and group_size is None:
            return _Code(2**bits, 1, bits)
        is_grouped = bits is None and radix in range(2, 257) and group_size in range(1, 63)
        if not (is_grouped and radix and group_size and radix**group_size < 2**63):
            raise ShapeError(
                "expected either bits from 1 to 8, or a radix and a group_size that fit 63 bits, "
                f"got {bits=}, {radix=} and {group_size=}"
            )
        return _Code(radix, group_size, (radix**group_size - 1).bit_length())

    @property
    def powers(self) -> Array:
        return self.radix ** np.arange(self.digits)


@host_operator("Pack", prefers_body=True)
def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: Literal[2, 12] = 2,
    radix: int | None = None,
) -> Array:
    code, word = _Code.of(bits, radix, group_size), numpy_type(output_type)
    axis = resolve_axis(axis, x.ndim)
    numbers = _grouped(np.moveaxis(x, axis, -1), code.digits) @ code.powers
    words = _number(_grouped(_stream(numbers, code.bits), 8 * word.itemsize))
    return np.moveaxis(words.astype(word), -1, axis)


@host_operator("Unpack", prefers_body=True)
def unpack(
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    code, length = _Code.of(bits, radix, group_size), scalar("count", count)
    axis, word_bits = resolve_axis(axis, x.ndim), 8 * x.itemsize
    used = -(-length // code.digits) * code.bits
    if length < 0 or x.shape[axis] != -(-used // word_bits):
        raise InputError(f"{x.shape[axis]} words of {word_bits} bits do not hold {length} codes")
    stream = _stream(np.moveaxis(x, axis, -1), word_bits)[..., :used]
    digits = _number(_grouped(stream, code.bits))[..., None] // code.powers % code.radix
    return np.moveaxis(_joined(digits)[..., :length].astype(np.uint8), -1, axis)


def _stream(numbers: Array, bits: int) -> Array:
    """Return the bits of each row's numbers, lowest first."""
    check_size((*numbers.shape, bits), np.int64)
    return _joined(numbers[..., None] >> np.arange(bits) & 1)


def _number(bits: Array) -> Array:
    return bits @ (1 << np.arange(bits.shape[-1]))


def _grouped(x: Array, size: int) -> Array:
    """Divide the last axis into groups, of which the last is filled up with zeros."""
    count = -(-x.shape[-1] // size)
    check_size((*x.shape[:-1], count, size), np.int64)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, count * size - x.shape[-1])]
    return np.pad(x, padding).reshape(*x.shape[:-1], count, size)


def _joined(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
