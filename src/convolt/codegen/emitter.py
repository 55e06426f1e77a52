"""The LLVM function under construction, which every value of the language refers to."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from llvmlite import ir

from convolt.codegen.instructions import QuickBuilder
from convolt.codegen.target import Target
from convolt.codegen.types import BOOL, I32, I64, INT32, POINTER, DType, vector_of, zeros_of


class Emitter:
    """One function of 64-bit words that returns a word. A vector of `dtype` fills a register."""

    def __init__(self, target: Target, dtype: DType, parameters: int) -> None:
        self.target = target
        self.dtype = dtype
        self.lanes = target.vector_bytes // dtype.itemsize
        self.module = ir.Module()
        self.function = ir.Function(self.module, ir.FunctionType(I64, [I64] * parameters), "entry")
        self.function.attributes.add("nounwind")
        self._stack = ir.IRBuilder(self.function.append_basic_block())
        body = self.function.append_basic_block()
        self._stack.position_before(self._stack.branch(body))
        self.ir: ir.IRBuilder = QuickBuilder(body)

    def vector_type(self, dtype: DType) -> ir.VectorType:
        return vector_of(dtype, self.lanes)

    def slot(self, kind: ir.Type, count: int | None = None) -> ir.Value:
        """Reserve stack space. Slots sit in the entry block, so that they can become registers."""
        slot = self._stack.alloca(kind, count)
        slot.type = POINTER  # llvmlite would give it a typed pointer
        return slot

    def call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        """Call an intrinsic or a C library function."""
        if name not in self.module.globals:
            types = [POINTER if value.type.is_pointer else value.type for value in arguments]
            ir.Function(self.module, ir.FunctionType(result, types), name)
        return self.ir.call(self.module.globals[name], arguments)

    def splat(self, scalar: ir.Value) -> ir.Value:
        """Return a vector with scalar in every lane."""
        empty = _undefined(scalar.type, self.lanes)
        first = self.ir.insert_element(empty, scalar, I32(0))
        return self.ir.shuffle_vector(first, empty, zeros_of(INT32, self.lanes))

    def uniform(self, dtype: DType, number: float) -> ir.Value:
        """Return a constant vector. LLVM parses this short form much faster than a list."""
        value = (
            float(number) if dtype.kind == "f" else bool(number) if dtype == BOOL else int(number)
        )
        return _uniform(dtype, self.lanes, value, repr(value))


@functools.cache
def _undefined(element: ir.Type, lanes: int) -> ir.Value:
    return ir.VectorType(element, lanes)(ir.Undefined)


@functools.lru_cache(maxsize=1024)
def _uniform(dtype: DType, lanes: int, value: float, _spelling: str) -> ir.Value:
    """The spelling keeps 0.0 and -0.0 apart in the cache."""
    kind = vector_of(dtype, lanes)
    constant = ir.FormattedConstant(kind, "")
    constant.constant = f"splat ({kind.element(value)})"  # the constructor would repeat it per lane
    return constant
