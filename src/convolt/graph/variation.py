"""Which sizes depend on a run's data, such as the number of boxes that a detector keeps.

The answer only steers how nodes are run, so a wrong one costs time and never changes a meaning.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from convolt.graph.nodes import bodies, constant, is_control, is_deterministic, is_op, reads

_SELECTORS = {"Compress": [1], "NonMaxSuppression": [0, 1], "NonZero": [0], "Unique": [0]}
"""The inputs whose contents decide how many elements are selected."""
_SIZES = {
    "AffineGrid": [1],
    "CenterCropPad": [1],
    "ConstantOfShape": [0],
    "Expand": [1],
    "OneHot": [1],
    "Pad": [1],
    "Range": [0, 1, 2],
    "Reshape": [1],
    "Resize": [1, 2, 3],
    "Slice": [1, 2, 3, 4],
    "Split": [1],
    "Tile": [1],
    "TopK": [1],
    "Upsample": [1],
}
"""The inputs whose contents are sizes or places."""
_INDICES = (ir.DataType.INT32, ir.DataType.INT64)


class Variation:
    """Follows such sizes through a model and its subgraphs. A feed's own shape is not one."""

    def __init__(self, graph: ir.Graph) -> None:
        self.values: set[ir.Value] = set()
        """Those whose shape varies with the data."""
        self.nodes: set[ir.Node] = set()
        """Those that read such a value, or take a size from the data."""
        self.loop_bodies: set[ir.Graph] = set()
        self._measured: set[ir.Value] = set()  # follow from the feeds' shapes
        self._chosen = {value for value in graph.inputs if _may_hold_sizes(value)}
        self._steady_sizes: set[str] = set()
        self._note(graph.inputs, may_vary=False)
        self._visit(graph)

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            if is_control(node):
                self._visit_control(node)
                continue
            varies = (
                not self.values.isdisjoint(reads(node))
                or not all(map(self._is_measured, _inputs(node, _SELECTORS)))
                or not all(map(self._is_chosen, _inputs(node, _SIZES)))
            )
            self._note(node.outputs, may_vary=varies)
            if varies:
                self.nodes.add(node)
            elif is_op(node, "Shape", "Size") or all(map(self._is_measured, reads(node))):
                self._measured.update(node.outputs if is_deterministic(node) else ())
            elif all(map(self._is_chosen, reads(node))):
                self._chosen.update(node.outputs)

    def _visit_control(self, node: ir.Node) -> None:
        graphs = list(bodies(node).values())
        is_loop = is_op(node, "Loop")
        self.loop_bodies.update(() if is_op(node, "If") else graphs)
        for graph in graphs:
            grown = _grown(graph) if is_loop else set()
            for value, given in zip(graph.inputs[::-1], node.inputs[::-1], strict=False):
                self._note([value], may_vary=given in self.values or value in grown)
            self._visit(graph)
        carried = len(graphs[0].inputs) - 2 if is_loop else len(node.outputs)
        runs_vary = is_loop and self._stops_by_data(node, graphs[0])
        scans_varying = is_op(node, "Scan") and not self.values.isdisjoint(node.inputs)
        for index, output in enumerate(node.outputs):
            results = [graph.outputs[index + is_loop] for graph in graphs]
            is_stacked = scans_varying or (runs_vary and index >= carried)
            self._note([output], may_vary=is_stacked or not self.values.isdisjoint(results))
            if not is_stacked and all(map(self._is_chosen, results)):
                self._chosen.add(output)

    def _stops_by_data(self, loop: ir.Node, body: ir.Graph) -> bool:
        """Converters write a fixed count as a condition too, on a counter that the loop carries."""
        sources: dict[ir.Value, Sequence[ir.Value | None]] = {
            value: (first, last)
            for value, first, last in zip(
                body.inputs, loop.inputs, (None, *body.outputs), strict=False
            )
        }
        pending: list[ir.Value | None] = [*loop.inputs[:2], body.outputs[0]]
        seen: set[ir.Value | None] = {None, *body.inputs[:2]}
        while pending:
            if (value := pending.pop()) in seen or value is None or self._is_chosen(value):
                continue
            seen.add(value)
            if value in sources:
                pending += sources[value]
            elif value.graph is body and (producer := value.producer()) is not None:
                pending += reads(producer)
            else:
                return True
        return False

    def _note(self, values: Iterable[ir.Value], *, may_vary: bool) -> None:
        """A value is steady all the same if inference has tied its sizes to steady ones."""
        for value in values:
            unknown = {str(size) for size in value.shape or () if not isinstance(size, int)}
            if not may_vary:
                self._steady_sizes |= unknown
            elif value.shape is None or not unknown <= self._steady_sizes:
                self.values.add(value)

    def _is_measured(self, value: ir.Value) -> bool:
        return value in self._measured or constant(value) is not None

    def _is_chosen(self, value: ir.Value) -> bool:
        """Return whether it follows from the feeds' shapes and the sizes that a caller passes."""
        return value in self._chosen or self._is_measured(value)


def _inputs(node: ir.Node, table: dict[str, list[int]]) -> list[ir.Value]:
    positions = table.get(node.op_type, ()) if node.domain == "" else ()
    return [value for i, value in enumerate(node.inputs) if i in positions and value is not None]


def _may_hold_sizes(feed: ir.Value) -> bool:
    return feed.dtype in _INDICES or (feed.shape is not None and len(feed.shape) <= 1)


def _grown(body: ir.Graph) -> set[ir.Value]:
    """Return the values that a loop carries and appends to."""
    pairs = zip(body.inputs[2:], (value.producer() for value in body.outputs[1:]), strict=False)
    return {
        value for value, last in pairs if last and is_op(last, "Concat") and value in last.inputs
    }
