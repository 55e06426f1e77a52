"""Pointers and strided arrays. Loads and stores never convert."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np
from llvmlite import ir

from convolt.codegen.emitter import Emitter
from convolt.codegen.scalars import Emitted, Index, Int, word
from convolt.codegen.types import (
    BOOL,
    I32,
    I64,
    POINTER,
    VOID,
    DType,
    element_type,
    lane_numbers,
    type_suffix,
    vector_of,
    zeros_of,
)
from convolt.codegen.vectors import Mask, Vec

_Row = TypeVar("_Row")

CACHE_LINE = 64

_BYTE = np.dtype(np.uint8)
_ANY_ALIGNMENT = I32(1)  # LLVM 20 needs this operand, and later ones still read it


class Pointer(Emitted):
    """An address. Adding an index moves it by that many elements of `dtype`."""

    def __init__(self, emitter: Emitter, value: ir.Value, dtype: DType) -> None:
        super().__init__(emitter, value)
        self.dtype = dtype
        self._element = element_type(dtype)

    @property
    def _stored(self) -> DType:
        return _BYTE if self.dtype == BOOL else self.dtype

    @property
    def _vector(self) -> ir.VectorType:
        return vector_of(self._stored, self.emitter.lanes)

    def rebound(self, value: ir.Value) -> Self:
        return type(self)(self.emitter, value, self.dtype)

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        moved = self.emitter.ir.gep(self.value, [word(offset)], source_etype=self._element)
        return self.rebound(moved)

    def viewed_as(self, dtype: DType | str) -> Pointer:
        return Pointer(self.emitter, self.value, np.dtype(dtype))

    def load(self, mask: Mask | None = None) -> Vec:
        """Read a vector. Lanes outside the mask are zero, and their memory is not touched."""
        if mask is None:
            return self._as_vector(self._load(self._vector))
        name = f"llvm.masked.load.{type_suffix(self._vector)}.p0"
        arguments = [
            self.value,
            _ANY_ALIGNMENT,
            mask.value,
            zeros_of(self._stored, self.emitter.lanes),
        ]
        return self._as_vector(self.emitter.call(name, self._vector, arguments))

    def store(self, vector: Vec, mask: Mask | None = None) -> None:
        """Write a vector, or the lanes inside the mask."""
        if vector.dtype != self.dtype:
            raise TypeError(f"cannot store {vector.dtype} as {self.dtype}; cast it")
        stored = (vector.cast(_BYTE) if self.dtype == BOOL else vector).value
        if mask is None:
            self.emitter.ir.store(stored, self.value, align=1)
        else:
            name = f"llvm.masked.store.{type_suffix(self._vector)}.p0"
            self.emitter.call(name, VOID, [stored, self.value, _ANY_ALIGNMENT, mask.value])

    def store_first(self, vector: Vec) -> None:
        """Write one element, from the first lane."""
        if vector.dtype != self.dtype or self.dtype == BOOL:
            raise TypeError(f"cannot store one {vector.dtype} as {self.dtype}; cast it")
        code = self.emitter.ir
        code.store(code.extract_element(vector.value, I32(0)), self.value, align=1)

    def broadcast(self, count: int = 1) -> Vec:
        """Read count adjacent elements, and repeat them over the lanes."""
        if count > 1:
            run, lanes = self._load(ir.VectorType(self._element, count)), self.emitter.lanes
            picks = lane_numbers(tuple([lane % count for lane in range(lanes)]))
            return self._as_vector(self.emitter.ir.shuffle_vector(run, run, picks))
        return self._as_vector(self.emitter.splat(self._load(self._element)))

    def gather(self, offsets: Vec) -> Vec:
        """Read each lane from its own offset."""
        code = self.emitter.ir
        lanes = [code.extract_element(offsets.value, I32(i)) for i in range(self.emitter.lanes)]
        return self.collect([Int(self.emitter, code.sext(lane, I64)) for lane in lanes])

    def look_up(self, indices: Vec) -> Vec:
        """Read each lane from a table of 256 bytes, by an unsigned byte."""
        return self.emitter.target.isa.look_up(self.viewed_as(_BYTE), indices)

    def collect(self, offsets: Sequence[Index]) -> Vec:
        """Read each lane from its own offset. Scalar loads beat most CPUs' gather instruction."""
        result = self._vector(None)
        for lane, offset in enumerate(offsets):
            element = (self + offset)._load(self._element)
            result = self.emitter.ir.insert_element(result, element, I32(lane))
        return self._as_vector(result)

    def read(self) -> Int:
        """Read one signed integer."""
        return Int(self.emitter, self.emitter.ir.sext(self._load(self._element), I64))

    def write(self, number: Index) -> None:
        """Write one integer."""
        self.emitter.ir.store(self.emitter.ir.trunc(word(number), self._element), self.value)

    def read_shared(self) -> Int:
        """Read a word that other threads write."""
        return Int(self.emitter, self.emitter.ir.load_atomic(self.value, "seq_cst", 8, typ=I64))

    def write_shared(self, number: Index) -> None:
        """Write a word that other threads read."""
        self.emitter.ir.atomic_rmw("xchg", self.value, word(number), "seq_cst")

    def fetch_add(self, number: Index) -> Int:
        """Add to a shared word, and return what it held before."""
        before = self.emitter.ir.atomic_rmw("add", self.value, word(number), "seq_cst")
        return Int(self.emitter, before)

    def set_bits(self, bits: Index) -> None:
        """Set some bits of a shared word."""
        self.emitter.ir.atomic_rmw("or", self.value, word(bits), "seq_cst")

    def prefetch(self, level: int = 1, *, to_write: bool = False) -> None:
        """Ask for this line in the L1 or L2 cache. Any address is safe."""
        read, locality, data = I32(int(to_write)), I32(4 - level), I32(1)
        self.emitter.call("llvm.prefetch.p0", VOID, [self.value, read, locality, data])

    def opaque(self) -> Pointer:
        """Return self, which the compiler must then step from, and not derive in another way."""
        signature = ir.FunctionType(POINTER, [POINTER])
        return self.rebound(self.emitter.ir.asm(signature, "", "=r,0", [self.value], False))

    def address(self) -> Int:
        return Int(self.emitter, self.emitter.ir.ptrtoint(self.value, I64))

    def _load(self, kind: ir.Type) -> ir.Value:
        return self.emitter.ir.load(self.value, align=1, typ=kind)

    def _as_vector(self, stored: ir.Value) -> Vec:
        if self.dtype == BOOL:
            return Vec(self.emitter, stored, _BYTE).cast(BOOL)
        return Vec(self.emitter, stored, self.dtype)


@dataclass(frozen=True)
class Array:
    """A tensor as a kernel sees it: the rank is fixed, the sizes and strides are not."""

    pointer: Pointer
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]

    def at(self, *coordinates: Index) -> Pointer:
        """Return the address of the leading coordinates, with zero for the others."""
        pairs = zip(coordinates, self.strides[: len(coordinates)], strict=True)
        return self.pointer + sum(stride * coordinate for coordinate, stride in pairs)


@dataclass(frozen=True)
class Table(Generic[_Row]):
    """Rows of arguments whose count is known only at run time."""

    count: Int
    row: Callable[[Index], _Row]
