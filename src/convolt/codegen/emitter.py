"""The LLVM function under construction, which every value of the language refers to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from convolt.codegen.target import Target

DType = np.dtype[Any]

BIT, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
POINTER, VOID = ir.PointerType(), ir.VoidType()
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def element_type(dtype: DType) -> ir.Type:
    """Return the LLVM type that stores one element of dtype."""
    return _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def type_suffix(kind: ir.Type) -> str:
    """Return a type as the names of overloaded intrinsics spell it."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return str(kind.intrinsic_name)


class Emitter:
    """One function of 64-bit words that returns a word. Vectors compute in `dtype`."""

    def __init__(self, target: Target, dtype: DType, parameters: int) -> None:
        self.target = target
        self.dtype = dtype
        self.lanes = target.lanes(dtype.itemsize)
        self.vector_type = ir.VectorType(element_type(dtype), self.lanes)
        self.bits_type = ir.VectorType(ir.IntType(8 * dtype.itemsize), self.lanes)
        self.module = ir.Module()
        self.function = ir.Function(self.module, ir.FunctionType(I64, [I64] * parameters), "entry")
        self.function.attributes.add("nounwind")
        self._stack = ir.IRBuilder(self.function.append_basic_block())
        body = self.function.append_basic_block()
        self._stack.position_before(self._stack.branch(body))
        self.ir = ir.IRBuilder(body)

    def slot(self, kind: ir.Type, count: int | None = None) -> ir.Value:
        """Reserve stack space. Slots sit in the entry block, so that they can become registers."""
        return self._stack.alloca(kind, count)

    def call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        """Call an intrinsic or a C library function."""
        if name not in self.module.globals:
            types = [POINTER if value.type.is_pointer else value.type for value in arguments]
            ir.Function(self.module, ir.FunctionType(result, types), name)
        return self.ir.call(self.module.globals[name], arguments)

    def splat(self, scalar: ir.Value) -> ir.Value:
        """Return a vector with scalar in every lane."""
        empty = ir.VectorType(scalar.type, self.lanes)(ir.Undefined)
        first = self.ir.insert_element(empty, scalar, I32(0))
        return self.ir.shuffle_vector(first, empty, ir.VectorType(I32, self.lanes)(None))

    def uniform(self, kind: ir.VectorType, value: float) -> ir.Value:
        """Return a constant vector. LLVM parses this short form much faster than a list."""
        constant = ir.FormattedConstant(kind, "")
        constant.constant = (
            f"splat ({kind.element(value)})"  # the constructor would repeat it per lane
        )
        return constant
