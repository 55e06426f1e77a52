"""Bring the quantising operators into one form, which `graph/steps.py` describes."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from convolt.errors import ConvoltError, ModelError
from convolt.geometry import resolve_axis
from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, constant, describe, is_op, reads
from convolt.graph.quantization import along, dequantized, quantized
from convolt.graph.rules import Declined, Verdict
from convolt.graph.writer import Omittable, UnknownRankError, Value, Writer

_FLOAT, _UINT8, _INT8 = ir.DataType.FLOAT, ir.DataType.UINT8, ir.DataType.INT8
_WIDE = (ir.DataType.INT16, ir.DataType.UINT16)
_SUPPORTED = {_FLOAT, _UINT8, _INT8, ir.DataType.INT32, *_WIDE}


def expand_quantized(node: ir.Node, facts: Facts) -> Verdict:
    """Expand operators with one scale per tensor or per axis. Those of 16 bits become floats."""
    if not is_op(node, *_EXPANSIONS):
        return None
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if any(value.dtype not in _SUPPORTED for value in values):
        return Declined("only float32 and integers of 8, 16 or 32 bits are expanded")
    if attributes(node).get("block_size"):
        return Declined("it has a scale per block")
    if node.op_type == "QuantizeLinear" and all(constant(x) is not None for x in reads(node)):
        return None  # it is folded
    writer = Writer(node, facts.opsets[""])
    try:
        return writer.replacement([_EXPANSIONS[node.op_type](writer, *node.inputs)])
    except UnknownRankError:
        writer.abandon()
        return Declined("it may have a scale per axis, and a rank is unknown")
    except ConvoltError as error:
        writer.abandon()
        raise ModelError(f"{describe(node)}: {error}") from error


def _dequantize(w: Writer, x: Value, scale: Value, zero: Omittable = None) -> Value:
    return _floats(w, x, scale, zero, attributes(w.node).get("axis", 1))


def _quantize(w: Writer, x: Value, scale: Value, zero: Omittable = None) -> Value:
    axis = attributes(w.node).get("axis", 1)
    _check(w, x, scale, zero, axis)
    return _steps(w, w.op("Cast", x, to=_FLOAT), scale, zero, x, axis)


def _linear_conv(w: Writer, *inputs: Value) -> Value:
    x, x_scale, x_zero, filters, filter_scale, filter_zero, scale, zero, *bias = inputs
    factors = [_floats(w, x, x_scale, x_zero, 1), _floats(w, filters, filter_scale, filter_zero, 0)]
    sum_scale = w.op("Mul", x_scale, filter_scale)
    factors += [w.own("Dequantize", b, sum_scale, 0.0) for b in bias if b is not None]
    _check(w, w.node.outputs[0], scale, zero, 1)
    return _steps(w, w.op("Conv", *factors, **attributes(w.node)), scale, zero, x, 1)


def _linear_matmul(w: Writer, *inputs: Value) -> Value:
    left, left_scale, left_zero, right, right_scale, right_zero, scale, zero = inputs
    factors = (
        _floats(w, left, left_scale, left_zero, -2),
        _floats(w, right, right_scale, right_zero, -1),
    )
    _check(w, w.node.outputs[0], scale, zero, -2)
    return _steps(w, w.op("MatMul", *factors), scale, zero, left, -2)


def _floats(w: Writer, x: Value, scale: Value, zero: Omittable, axis: int) -> Value:
    """Dequantise x."""
    _check(w, x, scale, zero, axis)
    if x.dtype in _WIDE:
        return dequantized(w, x, scale, zero, axis)
    factor, shift = along(w, scale, x, axis), along(w, zero, x, axis) if zero else 0.0
    if x.dtype == _INT8 and constant(x) is None:
        return w.own(
            "Dequantize", w.own("FlipSign", x, to=_UINT8), factor, w.op("Add", shift, 128.0)
        )
    return w.own("Dequantize", x, factor, shift)


def _steps(w: Writer, x: Value, scale: Value, zero: Omittable, like: Value, axis: int) -> Value:
    """Quantise x as the node's output, with parameters along an axis of like."""
    dtype = w.node.outputs[0].dtype or _UINT8
    divisor, shift = along(w, scale, like, axis), zero and along(w, zero, like, axis)
    if dtype == _INT8:
        steps = w.own("Quantize", x, divisor, w.op("Add", shift or 0.0, 128.0))
        return w.own("FlipSign", steps, to=_INT8)
    if dtype == _UINT8:
        return w.own("Quantize", x, divisor, shift or 0.0)
    return quantized(w, x, divisor, shift, dtype)


def _check(w: Writer, x: Value, scale: Value, zero: Omittable, axis: int) -> None:
    """Refuse parameters that are neither one number nor one for each place on the axis."""
    for name, parameter in (("scale", scale), ("zero point", zero)):
        if parameter is None or parameter.shape is None or not parameter.shape.is_static():
            continue
        shape = list(parameter.shape.numpy())
        if len(shape) > 1 and w.node.op_type != "QLinearMatMul":  # whose stacks may have their own
            raise ModelError(
                f"the {name} {parameter.name!r} must be a scalar or vector, got {shape}"
            )
        if len(shape) == 1 and shape != [1] and x.shape is not None:
            size = x.shape[resolve_axis(axis, len(x.shape))]
            if isinstance(size, int) and shape != [size]:
                raise ModelError(
                    f"the {name} {parameter.name!r} has {shape[0]} elements, "
                    f"but axis {axis} of {x.name!r} has {size}"
                )


_EXPANSIONS: dict[str, Callable[..., Value]] = {
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
    "QLinearConv": _linear_conv,
    "QLinearMatMul": _linear_matmul,
}
