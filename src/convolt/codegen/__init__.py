"""A small vector language over llvmlite. Nothing else in convolt imports llvmlite."""

from convolt.codegen.builder import Builder, Variable
from convolt.codegen.jit import Code, compile_function, compiler_identity
from convolt.codegen.memory import CACHE_LINE, Array, Pointer, Table
from convolt.codegen.scalars import Bool, Index, Int, ceil_div, every, product_of, some, unravel
from convolt.codegen.target import Target, current_target, runnable_targets
from convolt.codegen.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    DType,
)
from convolt.codegen.vectors import Mask, Vec, run_sums, transposed
from convolt.codegen.words import ROUNDER, Halves, stacked

__all__ = [
    "BOOL",
    "CACHE_LINE",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "ROUNDER",
    "UINT8",
    "Array",
    "Bool",
    "Builder",
    "Code",
    "DType",
    "Halves",
    "Index",
    "Int",
    "Mask",
    "Pointer",
    "Table",
    "Target",
    "Variable",
    "Vec",
    "ceil_div",
    "compile_function",
    "compiler_identity",
    "current_target",
    "every",
    "product_of",
    "run_sums",
    "runnable_targets",
    "some",
    "stacked",
    "transposed",
    "unravel",
]
