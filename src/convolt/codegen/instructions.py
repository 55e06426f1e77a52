"""llvmlite's builder, with a short cut for the instructions that kernels repeat most.

llvmlite takes about 11 microseconds to make, check and print one, and a model has some 60,000.
These are printed at once instead, and LLVM's parser checks their types.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from llvmlite import ir

from convolt.codegen.types import VOID


class _Printed(ir.Value):
    """An instruction, and the value that it gives."""

    def __init__(self, kind: ir.Type, reference: str, line: str) -> None:
        self.type, self._reference, self._line = kind, reference, line

    def get_reference(self) -> str:
        return self._reference

    def __str__(self) -> str:
        return self._line


def _binary(operation: str) -> Callable[[QuickBuilder, ir.Value, ir.Value], ir.Value]:
    def emit(self: QuickBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        return self._add(left.type, f"{operation} {_operand(left)}, {right.get_reference()}")

    return emit


class QuickBuilder(ir.IRBuilder):
    """Its methods take those of llvmlite's arguments that convolt uses, and give the same code."""

    def __init__(self, block: ir.Block) -> None:
        super().__init__(block)
        self._numbers = itertools.count()

    add, sub, mul = map(_binary, ("add", "sub", "mul"))
    fadd, fsub, fmul = map(_binary, ("fadd", "fsub", "fmul"))

    def gep(
        self, pointer: ir.Value, indices: Sequence[ir.Value], source_etype: ir.Type
    ) -> ir.Value:
        (index,) = indices
        text = f"getelementptr {source_etype!s}, ptr {pointer.get_reference()}, {_operand(index)}"
        return self._add(pointer.type, text)

    def load(self, pointer: ir.Value, typ: ir.Type, align: int | None = None) -> ir.Value:
        return self._add(typ, f"load {typ!s}, {_place(pointer, align)}")

    def store(self, value: ir.Value, pointer: ir.Value, align: int | None = None) -> ir.Value:
        return self._add(VOID, f"store {_operand(value)}, {_place(pointer, align)}")

    def call(self, function: ir.Value, arguments: Sequence[ir.Value], name: str = "") -> ir.Value:
        result, listed = function.function_type.return_type, ", ".join(map(_operand, arguments))
        return self._add(result, f"call {result!s} {function.get_reference()}({listed})")

    def select(self, condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
        return self._of_operands(chosen.type, "select", condition, chosen, otherwise)

    def insert_element(self, vector: ir.Value, element: ir.Value, lane: ir.Value) -> ir.Value:
        return self._of_operands(vector.type, "insertelement", vector, element, lane)

    def shuffle_vector(self, first: ir.Value, second: ir.Value, picks: ir.Value) -> ir.Value:
        kind = first.type
        if kind.count != picks.type.count:
            kind = ir.VectorType(kind.element, picks.type.count)
        return self._of_operands(kind, "shufflevector", first, second, picks)

    def _of_operands(self, kind: ir.Type, operation: str, *operands: ir.Value) -> ir.Value:
        return self._add(kind, f"{operation} {', '.join(map(_operand, operands))}")

    def _add(self, kind: ir.Type, text: str) -> ir.Value:
        reference = f"%v{next(self._numbers)}"
        instruction = _Printed(kind, reference, text if kind is VOID else f"{reference} = {text}")
        self._insert(instruction)
        return instruction


def _operand(value: ir.Value) -> str:
    return f"{value.type!s} {value.get_reference()}"


def _place(pointer: ir.Value, align: int | None) -> str:
    return f"ptr {pointer.get_reference()}" + (f", align {align}" if align else "")
