"""Apply rewrites to a model and give it back as standard ONNX, which any engine can run."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx.parser
import onnx_ir as ir
from onnx_ir.passes import common

from convolt.graph.control import fixed_sizes
from convolt.graph.load import Source, load
from convolt.graph.nodes import OWN_DOMAIN, is_op
from convolt.graph.passes import PORTABLE_RULES
from convolt.graph.rewrite import Decision, rewrite
from convolt.graph.rules import Rule

_FIRST_IR_WITH_FUNCTIONS = 8

_SATURATE = """
    rounder = Constant<value = float {12582912.0}>()
    one = Constant<value = float {1.0}>()
    raised = Add(steps, rounder)
    rounded = Sub(raised, rounder)
    shifted = Add(rounded, zero)
    y = QuantizeLinear(shifted, one)
"""

_AS_ROWS = """
    shape = Shape(x)
    last = Constant<value = int64[1] {-1}>()
    length = Gather(shape, last)
    lead = Constant<value = int64[2] {-1, 1}>()
    flat = Concat<axis = 0>(lead, length)
    rows = Reshape(x, flat)
"""
_OVER_RMS = """
    squares = Mul(terms, terms)
    variance = GlobalAveragePool(squares)
    raised = Add(variance, epsilon)
    deviation = Sqrt(raised)
    scaled = Div(terms, deviation)
    y = Reshape(scaled, shape)
"""

# These use only operators that mean the same in every supported opset.
_FUNCTIONS = {
    "ChannelShuffle": """ChannelShuffle (x, groups) => (y) {
        shape = Shape(x)
        first = Constant<value = int64[1] {0}>()
        second = Constant<value = int64[1] {1}>()
        rest = Constant<value = int64[2] {2, 3}>()
        batch = Gather(shape, first)
        channels = Gather(shape, second)
        pixels = Gather(shape, rest)
        members = Div(channels, groups)
        grouped_shape = Concat<axis = 0>(batch, groups, members, pixels)
        grouped = Reshape(x, grouped_shape)
        swapped = Transpose<perm = [0, 2, 1, 3, 4]>(grouped)
        y = Reshape(swapped, shape)
    }""",
    "HardSwish": """HardSwish (x) => (y) {
        gate = HardSigmoid<alpha = 0.16666667>(x)
        y = Mul(x, gate)
    }""",
    "Swish": """Swish (x) => (y) {
        gate = Sigmoid(x)
        y = Mul(x, gate)
    }""",
    "Gelu": """Gelu (x) => (y) {
        root = Constant<value = float {0.70710678}>()
        half = Constant<value = float {0.5}>()
        scaled = Mul(x, root)
        erf = Erf(scaled)
        halved = Mul(erf, half)
        gate = Add(halved, half)
        y = Mul(x, gate)
    }""",
    "Standardize": f"""Standardize (x, epsilon) => (y) {{
        {_AS_ROWS}
        mean = GlobalAveragePool(rows)
        terms = Sub(rows, mean)
        {_OVER_RMS}
    }}""",
    "DivideByRms": f"""DivideByRms (x, epsilon) => (y) {{
        {_AS_ROWS}
        terms = Identity(rows)
        {_OVER_RMS}
    }}""",
    # The rest need opset 10, as all quantised models do.
    "Quantize": f"Quantize (x, scale, zero) => (y) {{ steps = Div(x, scale) {_SATURATE} }}",
    "Requantize": f"Requantize (x, factor, zero) => (y) {{ steps = Mul(x, factor) {_SATURATE} }}",
    "Dequantize": """Dequantize (x, scale, zero) => (y) {
        steps = Cast<to = 1>(x)
        centred = Sub(steps, zero)
        y = Mul(centred, scale)
    }""",
    "MulAdd": """MulAdd (x, factor, addend) => (y) {
        scaled = Mul(x, factor)
        y = Add(scaled, addend)
    }""",
    "HideLater": """HideLater (x, rows, columns) => (y) {
        later = Greater(columns, rows)
        hidden = Constant<value = float {-inf}>()
        shown = Constant<value = float {0}>()
        penalty = Where(later, hidden, shown)
        typed = CastLike(penalty, x)
        y = Add(x, typed)
    }""",
    "LookUp": """LookUp (x, table) => (y) {
        indices = Cast<to = 7>(x)
        y = Gather(table, indices)
    }""",
    "FlipSign": """FlipSign<to> (x) => (y) {
        middle = Constant<value = int32 {128}>()
        wide = Cast<to = 6>(x)
        shifted = Add(wide, middle)
        y = Cast<to: int = @to>(shifted)
    }""",
    "ConvTransposeInteger": """ConvTransposeInteger
    <auto_pad, dilations, group, kernel_shape, output_padding, output_shape, pads, strides>
    (x, w, x_zero, w_zero) => (y) {
        x_steps = Cast<to = 1>(x)
        x_shift = Cast<to = 1>(x_zero)
        w_steps = Cast<to = 1>(w)
        w_shift = Cast<to = 1>(w_zero)
        image = Sub(x_steps, x_shift)
        filters = Sub(w_steps, w_shift)
        sums = ConvTranspose<
            auto_pad: string = @auto_pad, dilations: ints = @dilations, group: int = @group,
            kernel_shape: ints = @kernel_shape, output_padding: ints = @output_padding,
            output_shape: ints = @output_shape, pads: ints = @pads, strides: ints = @strides
        >(image, filters)
        y = Cast<to = 6>(sums)
    }""",
}


def optimize(
    source: Source | ir.Model, rules: Sequence[Rule] = PORTABLE_RULES
) -> tuple[onnx.ModelProto, list[Decision]]:
    """Return the rewritten model, with the same inputs and outputs, and what was done to it."""
    model = source if isinstance(source, ir.Model) else load(source)
    graph = model.graph
    declared = [value.shape for value in (*graph.inputs, *graph.outputs)]
    decisions = rewrite(model, rules)
    # Inference makes up names for sizes, which mean nothing outside it.
    inner_inputs = [value for body in graph.subgraphs() for value in body.inputs]
    for value in (*inner_inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if (sizes := fixed_sizes(value)) is not None:
            value.shape = ir.Shape(sizes)
    for value, shape in zip((*graph.inputs, *graph.outputs), declared, strict=True):
        value.shape = value.shape if shape is None else shape

    return _as_standard(model), decisions


def _as_standard(model: ir.Model) -> onnx.ModelProto:
    """Serialise a rewritten model, with convolt's own operators as model-local functions."""
    graph = model.graph
    common.NameFixPass()(model)  # the nodes that stand for one node share its name
    for loop in (node for node in graph.all_nodes() if is_op(node, "Loop")):
        loop.resize_inputs(max(2, len(loop.inputs)))  # an omitted condition must still be listed
    proto = ir.to_proto(model)
    header = f'<domain: "{OWN_DOMAIN}", opset_import: ["": {model.opset_imports.get("")}]>'
    for op_type in sorted(
        {node.op_type for node in graph.all_nodes() if node.domain == OWN_DOMAIN}
    ):
        proto.functions.append(onnx.parser.parse_function(header + _FUNCTIONS[op_type]))
    # Older files must list every initializer as an input, which new constants are not.
    proto.ir_version = max(proto.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    return proto
