"""Undo the flattening that ONNX Runtime's optimiser puts around a linear layer."""

from __future__ import annotations

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, feeder, is_op, why_needed_elsewhere
from convolt.graph.rules import Declined, Verdict
from convolt.graph.writer import Writer

_PLAIN = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}


def restore_matmul(node: ir.Node, facts: Facts) -> Verdict:
    """Replace Gemm and a Reshape of its rows by MatMul and Add, whose epilogue can go on.

    A Gemm that transposes or scales, and a Reshape that divides the columns, are left alone.
    """
    gemm = feeder(node) if is_op(node, "Reshape") else None
    if gemm is None or not is_op(gemm, "Gemm") or attributes(gemm).items() - _PLAIN.items():
        return None
    rows, weights, bias = (*gemm.inputs, None)[:3]
    matrix, wanted = facts.sizes(weights), constant(node.inputs[1])
    if matrix is None or wanted is None or not isinstance(depth := matrix[0], int):
        return None
    if len(wanted) < 3 or not wanted.all() or wanted[-1] != matrix[-1] or not depth:
        return None
    if bias is not None and (bias.shape is None or len(bias.shape) > 1):
        return Declined("the bias may differ from row to row")
    if reason := why_needed_elsewhere(gemm.outputs[0]):
        return Declined(reason)
    w, shape = Writer(gemm, facts.opsets[""]), [*wanted[:-1].tolist(), depth]
    flattening = feeder(gemm)
    source = flattening.inputs[0] if flattening and is_op(flattening, "Reshape") else rows
    if facts.sizes(source) != shape:
        source = w.op("Reshape", source, shape)
    return w.replacement([w.plus(w.op("MatMul", source, weights), bias)])
