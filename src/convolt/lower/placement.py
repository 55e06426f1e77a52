"""Where to run the nodes whose sizes depend on the data, so that a new count needs no new plan."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Reversible

import onnx_ir as ir

from convolt.graph.evaluation import can_evaluate
from convolt.graph.nodes import constant, is_op, reads
from convolt.graph.variation import Variation
from convolt.lower.fusion import is_elementwise
from convolt.lower.registry import find_lowering
from convolt.lower.rowwise import is_rowwise

_MOVERS = (
    *("Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze", "Expand"),
    *("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"),
    *("Compress", "NonZero", "ConstantOfShape", "Range", "TopK"),
)
"""These select or relabel, at about the same speed on the host."""
_LIGHT = (
    *_MOVERS,
    *("Concat", "Pad", "Slice", "Split", "Tile", "Transpose", "Resize", "Upsample"),
    *("ArgMax", "ArgMin", "CumProd", "CumSum", "LogSoftmax", "LpNormalization", "Softmax"),
    *("AffineGrid", "Hardmax", "MaxUnpool", "MeanVarianceNormalization", "OneHot", "Trilu"),
)
"""These, reductions and element-wise nodes do little per element. A plan would cost them more."""
_CAPS = ("NonMaxSuppression", "TopK")
_BOOKKEEPING = (ir.DataType.BOOL, ir.DataType.INT64)


class Placement:
    """Divides the nodes of one graph that have kernels and varying sizes.

    Heavy ones that treat rows apart are planned for a few fixed row counts, with the row-wise nodes
    that follow them. Light ones go to their host operators. A network whose rows meet, as in
    attention, is in neither set: it stays whole, and is planned for each shape. So are the light
    nodes that lead to it: they add little to that planning, but hosted they slow every run.
    """

    def __init__(self, graph: ir.Graph, opsets: Mapping[str, int], variation: Variation) -> None:
        self.hosted: set[ir.Node] = set()
        self.by_rows: set[ir.Node] = set()
        self.with_rows: set[ir.Value | None] = {*variation.values}
        """The values that a stage of `by_rows` divides among its runs."""
        opset = opsets.get("", 0)
        varying = [
            node
            for node in graph
            if node in variation.nodes and (is_elementwise(node) or find_lowering(node, opset))
        ]
        heavy = {node for node in varying if not _is_light(node, opsets)}
        layers = {node for node in heavy if not is_op(node, "RoiAlign", "MaxRoiPool")}
        if layers and graph in variation.loop_bodies:
            return  # a recurrent step: its iterations share one plan, and stages would slow each
        inner = _after(layers, varying) & _before(layers, varying, _features)
        whole: set[ir.Node] = set()
        for node in varying:
            producers = {value.producer() for value in reads(node)}
            follows_rows = node in heavy or not producers.isdisjoint(self.by_rows)
            is_apart = is_rowwise(node, self.with_rows)
            needs_kernel = node in heavy or (node in inner and not is_op(node, *_MOVERS))
            if not producers.isdisjoint(whole) or (needs_kernel and not is_apart):
                whole.add(node)
            elif follows_rows and is_apart:
                self.by_rows.add(node)
                self.with_rows.update(node.outputs)
            else:
                self.hosted.add(node)
        # Before a cap or a stage of rows, counts may change while the network's shapes do not.
        steadying = {node for node in variation.nodes if is_op(node, *_CAPS)} | self.by_rows
        self.hosted -= _before(layers & whole, graph) - _before(steadying, graph)
        self._host_arithmetic_on_counts(graph, opsets)

    def _host_arithmetic_on_counts(self, graph: ir.Graph, opsets: Mapping[str, int]) -> None:
        """A stage for each step of it would take longer to enter than the step does."""
        counts: set[ir.Value] = set()
        for node in graph:
            variables = [value for value in reads(node) if constant(value) is None]
            if is_op(node, "Shape", "Size") and node in self.hosted:
                counts.update(node.outputs)
            elif variables and counts.issuperset(variables) and _is_light(node, opsets):
                self.hosted.add(node)
                counts.update(value for value in node.outputs if value not in self.with_rows)


def _is_light(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    is_listed = is_op(node, *_LIGHT) or node.op_type.startswith("Reduce") or is_elementwise(node)
    return is_listed and can_evaluate(node, opsets)


def _after(layers: set[ir.Node], nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Return the nodes that some layers' features reach. Indices and boxes are not features."""
    reached = set(layers)
    for node in nodes:
        if any(value.producer() in reached for value in _features(node)):
            reached.add(node)
    return reached


def _before(
    ends: set[ir.Node],
    nodes: Reversible[ir.Node],
    inputs_of: Callable[[ir.Node], Iterable[ir.Value]] = reads,
) -> set[ir.Node | None]:
    reaching: set[ir.Node | None] = {*ends}
    for node in reversed(nodes):
        if node in reaching:
            reaching.update(value.producer() for value in inputs_of(node))
    return reaching


def _features(node: ir.Node) -> list[ir.Value]:
    inputs = reads(node)[:1] if is_op(node, "RoiAlign", "MaxRoiPool") else reads(node)
    return [value for value in inputs if value.dtype not in _BOOKKEEPING]
