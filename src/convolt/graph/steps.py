"""The one form of 8-bit quantisation, and how rewrites read it.

An activation is always unsigned. Signed bytes are the same steps with their top bit flipped.

| operator | gives |
| --- | --- |
| `Quantize(x, scale, zero)` | `x / scale`, rounded to even, plus zero, saturated to uint8 |
| `Requantize(x, factor, zero)` | the same of `x * factor` |
| `Dequantize(steps, scale, zero)` | `(steps - zero) * scale` in float32 |
| `FlipSign(steps, to)` | int8 plus 128 as uint8, or the reverse |
| `LookUp(steps, table)` | `table[steps]`, of 256 bytes |
| `MulAdd(x, factor, addend)` | `x * factor + addend` |

Scales and zero points are floats that broadcast.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.graph.nodes import constant, is_op, is_own
from convolt.graph.rules import new_constant
from convolt.graph.writer import Value, Writer

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

_EXTREME = 2.0**60  # products and quotients of two lesser scales cannot overflow


class Grid(NamedTuple):
    """Constant parameters of a quantiser, whose scales are not negative."""

    scale: NDArray[np.float64]
    zero: NDArray[np.float64]

    @staticmethod
    def of(node: ir.Node | None, op_type: str) -> Grid | None:
        if node is None or not is_own(node, op_type):
            return None
        scale, zero = map(constant, node.inputs[1:])
        least = 0 if op_type == "Dequantize" else 1 / _EXTREME  # dead filters have tiny scales
        if scale is None or zero is None or not ((scale >= least) & (scale < _EXTREME)).all():
            return None
        return Grid(scale.astype(np.float64), zero.astype(np.float64))

    @property
    def is_single(self) -> bool:
        return not (self.scale.ndim or self.zero.ndim)

    def equals(self, other: Grid) -> bool:
        return all(map(np.array_equal, self, other))

    def write(self, w: Writer, op_type: str, x: Value) -> Value:
        return w.own(op_type, x, *map(floats, self))


class Dequantized(NamedTuple):
    steps: Value
    grid: Grid

    @staticmethod
    def of(value: Value | None) -> Dequantized | None:
        node = value.producer() if value else None
        grid = Grid.of(node, "Dequantize")
        return Dequantized(node.inputs[0], grid) if node and grid and node.inputs[0] else None

    @staticmethod
    def activation(value: Value | None) -> Dequantized | None:
        """Return the bytes that a value stands for, if they have one scale and are no constant."""
        found = Dequantized.of(value)
        if found is None or not found.grid.is_single or constant(found.steps) is not None:
            return None
        return found if found.steps.dtype == ir.DataType.UINT8 else None


def floats(array: NDArray[np.float64] | float) -> Value:
    return new_constant(np.asarray(array, np.float32))


def is_packed_weight(node: ir.Node | None) -> bool:
    """Return whether a node dequantises a constant that only products read, as their weights."""
    if node is None or not is_own(node, "Dequantize") or node.outputs[0].is_graph_output():
        return False
    return all(constant(value) is not None for value in node.inputs) and all(
        position and is_op(reader, *PRODUCTS) and reader.graph is node.graph
        for reader, position in node.outputs[0].uses()
    )
