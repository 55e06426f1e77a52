"""Draw a graph with Graphviz. What only carries a shape is grey and dashed, unlike data."""

from __future__ import annotations

import graphviz
import onnx_ir as ir

from convolt.errors import InputError
from convolt.graph.nodes import attributes, constant, is_op, reads
from convolt.text import printable

_COLOURS = {
    "#bcd7f5": ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU"),
    "#c9e8c4": ("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Upsample"),
    "#f7dfb0": ("ChannelShuffle", "Concat", "Split", "Slice", "Reshape", "Transpose", "Flatten"),
}
_FILLS = {op_type: colour for colour, op_types in _COLOURS.items() for op_type in op_types}
_FAINT = {"style": "dashed", "color": "grey55", "fontcolor": "grey40"}
_FONT = "Helvetica"
_LONGEST_NAME = 44


def draw(graph: ir.Graph) -> graphviz.Digraph:
    """Return the picture of a graph whose shapes have been inferred."""
    picture = graphviz.Digraph(
        graph_attr={"ranksep": "0.2", "nodesep": "0.3"},
        node_attr={
            "shape": "box",
            "style": "rounded,filled",
            "fontname": _FONT,
            "fontsize": "10",
            "height": "0.25",
        },
        edge_attr={"fontname": _FONT, "fontsize": "9", "arrowsize": "0.6"},
    )
    sources: dict[ir.Value, str] = {}  # weights never get here, and so stay hidden
    shapes: set[ir.Value] = set()
    for number, value in enumerate(graph.inputs):
        sources[value] = f"input{number}"
        picture.node(sources[value], _label(value.name), shape="ellipse", fillcolor="white")

    def connect(value: ir.Value, reader: str, *, is_for_shape: bool = False) -> None:
        if is_for_shape or value in shapes:
            picture.edge(
                sources[value], reader, " shape" * is_for_shape or None, arrowhead="empty", **_FAINT
            )
        else:
            sizes = "?" if value.shape is None else " x ".join(map(str, value.shape)) or "scalar"
            picture.edge(sources[value], reader, _label(f" {sizes}"))

    for number, node in enumerate(graph):
        name, inputs = f"node{number}", [value for value in reads(node) if value in sources]
        if not inputs and reads(node):
            continue  # it only prepares weights
        measures = is_op(node, "Shape", "Size")
        if measures or (inputs and shapes.issuperset(inputs)):
            shapes.update(node.outputs)
            picture.node(name, _label(node.op_type), fontsize="8", **_FAINT)
        else:
            label = _label(f"{node.op_type} {_details(node)}".strip(), _shortened(node.name or ""))
            picture.node(name, label, fillcolor=_FILLS.get(node.op_type, "#eeeeee"))
        for value in inputs:
            connect(value, name, is_for_shape=measures)
        sources.update(dict.fromkeys(node.outputs, name))

    for number, value in enumerate(graph.outputs):
        picture.node(f"output{number}", _label(value.name), shape="ellipse", fillcolor="white")
        if value in sources:
            connect(value, f"output{number}")
    return picture


def render(picture: graphviz.Digraph, kind: str) -> bytes:
    """Return the picture as svg, png or dot."""
    try:
        return bytes(picture.source.encode() if kind == "dot" else picture.pipe(kind, quiet=True))
    except graphviz.ExecutableNotFound as error:
        raise InputError(
            "Graphviz's dot program is not installed; install it, or write a .dot file"
        ) from error
    except graphviz.CalledProcessError as error:
        raise InputError(
            f"Graphviz could not draw this graph as {kind}; write a .dot file"
        ) from error


def _details(node: ir.Node) -> str:
    options = attributes(node)
    second = constant(node.inputs[1]) if len(node.inputs) > 1 else None
    if node.op_type == "ChannelShuffle" and second is not None:
        return f"{second.item()} groups"
    kernel = options.get("kernel_shape") or (
        second.shape[2:] if second is not None and is_op(node, "Conv") else ()
    )
    words = ["x".join(map(str, kernel)), options.get("mode")]
    if max(options.get("strides", (1,))) > 1:
        words.append(f"stride {max(options['strides'])}")
    if options.get("group", 1) > 1:
        words.append(f"{options['group']} groups")
    return ", ".join(filter(None, words))


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"


def _label(*lines: str | None) -> str:
    """Return text in which Graphviz finds no markup, entities or escapes."""
    escaped = [graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines if line]
    label: str = graphviz.nohtml(r"\n".join(escaped))
    return label
