"""Recognise HardSwish, Swish and GELU where exporters spell them out: whole, they are faster."""

from __future__ import annotations

import math

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import OWN_DOMAIN, attributes, is_op, single_number, why_needed_elsewhere
from convolt.graph.rules import Replace, Verdict

_MOST_NESTED = 2


def detect_activation(node: ir.Node, facts: Facts) -> Verdict:
    """Replace x * Clip(x + 3, 0, 6) / 6, x * Sigmoid(x) and x * (Erf(x / sqrt(2)) + 1) / 2.

    Any grouping will do. Products whose parts have other readers, and types other than float32,
    are left alone.
    """
    if not is_op(node, "Mul", "Div") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    scale, factors = _product(node, _MOST_NESTED)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        if _is_near(scale, 1 / 6) and _added_to(_clipped(gate), 3) is x:
            return Replace.by(ir.node("HardSwish", [x], domain=OWN_DOMAIN))
        if scale == 1 and (sigmoid := _only_for_this(gate, "Sigmoid")) and sigmoid.inputs[0] is x:
            return Replace.by(ir.node("Swish", [x], domain=OWN_DOMAIN))
        if _is_near(scale, 1 / 2) and _erf_argument(_added_to(gate, 1)) is x:
            return Replace.by(ir.node("Gelu", [x], domain=OWN_DOMAIN))
    return None


def _product(node: ir.Node, depth: int) -> tuple[float, list[ir.Value | None]]:
    """Return the number and the other factors that a Mul or Div multiplies."""
    scale, factors = 1.0, list[ir.Value | None]()
    for position, value in enumerate(node.inputs):
        number = single_number(value, node)
        if node.op_type == "Div" and position == 1:
            scale /= number or math.nan
        elif number is not None:
            scale *= number
        elif depth and (inner := _only_for_this(value, "Mul", "Div")):
            inner_scale, inner_factors = _product(inner, depth - 1)
            scale, factors = scale * inner_scale, factors + inner_factors
        else:
            factors.append(value)
    return scale, factors


def _added_to(total: ir.Value | None, number: float) -> ir.Value | None:
    node = _only_for_this(total, "Add")
    if node is None:
        return None
    pairs = zip(node.inputs, reversed(node.inputs), strict=True)
    return next((x for x, other in pairs if single_number(other, node) == number), None)


def _clipped(result: ir.Value | None) -> ir.Value | None:
    node = _only_for_this(result, "Clip")
    if node is None:
        return None
    limits = [single_number(limit, node) for limit in node.inputs[1:]]
    is_six = limits == [0, 6] or attributes(node) == {"min": 0, "max": 6}
    return node.inputs[0] if is_six else None


def _erf_argument(result: ir.Value | None) -> ir.Value | None:
    """Return the x of Erf(x / sqrt(2))."""
    erf = _only_for_this(result, "Erf")
    scaling = erf and _only_for_this(erf.inputs[0], "Mul", "Div")
    scale, factors = _product(scaling, 0) if scaling else (0, [])
    return factors[0] if _is_near(scale, math.sqrt(0.5)) and len(factors) == 1 else None


def _only_for_this(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the node that makes a value, if it is of these types and has no other reader."""
    node = None if value is None or why_needed_elsewhere(value) else value.producer()
    return node if is_op(node, *op_types) else None


def _is_near(number: float, wanted: float) -> bool:
    return math.isclose(number, wanted, rel_tol=2e-7)
