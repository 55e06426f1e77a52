"""Let NonMaxSuppression stop at the number of boxes that a later Slice keeps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import attributes, bodies, constant, is_op, why_needed_elsewhere
from convolt.graph.rules import Declined, Replace, Verdict, new_constant


def limit_suppression(node: ir.Node, facts: Facts) -> Verdict:
    """Turn NonMaxSuppression(..., most)[:n] into NonMaxSuppression(..., n)[:n].

    Each class's boxes come out best first, so the first n rows hold no later ones. Exporters ask
    for all boxes, pick their column, and wrap that in an If for the case of none.
    """
    rows = _rows_kept(node, facts)
    path = [] if rows is None else _path(node.inputs[0])
    if rows is None or not path or not (suppressions := _suppressions(path[0], rows)):
        return None
    for step in (*path, *(step for inner in suppressions for step in inner)):
        result = step.outputs[0]
        is_returned = step not in path and result.is_graph_output() and not result.uses()
        if not is_returned and (reason := why_needed_elsewhere(result)):
            return Declined(reason)
    source, limit = _copy(path[0], path[0].inputs), new_constant(np.array([rows], np.int64))
    for suppression, *_ in _suppressions(source, rows):
        unlimited = suppression.inputs[2]
        suppression.replace_input_with(2, limit)
        for branch in bodies(source).values():
            if unlimited is not None and unlimited.graph is branch and not unlimited.uses():
                del branch.initializers[str(unlimited.name)]
    nodes = [source]
    for step in (*path[1:], node):
        nodes.append(_copy(step, [nodes[-1].outputs[0], *step.inputs[1:]]))
    return Replace(nodes[-1].outputs, nodes)


def _rows_kept(node: ir.Node, facts: Facts) -> int | None:
    """Return the row at which a Slice stops, if it counts from the front."""
    if not is_op(node, "Slice") or len(node.inputs) < 3:
        return None
    given = [*node.inputs[1:], None, None]
    match [
        facts.contents(x) if x else [default]
        for x, default in zip(given, (0, 0, 0, 1), strict=False)
    ]:
        case [[int(start)], [int(stop)], [0], [int(step)]] if min(start, stop, step - 1) >= 0:
            return stop
    return None


def _path(value: ir.Value | None) -> list[ir.Node]:
    """Return the node that makes a value's rows, and then those that only pick their columns."""
    node = None if value is None else value.producer()
    if node is None or len(node.outputs) != 1:
        return []
    axes = attributes(node).get("axes", constant(node.inputs[-1]) if node.inputs[1:] else None)
    is_squeeze = is_op(node, "Squeeze") and axes is not None and list(np.ravel(axes)) == [1]
    if is_squeeze or (is_op(node, "Gather") and attributes(node).get("axis") == 1):
        before = _path(node.inputs[0])
        return before and [*before, node]
    return [node]


def _suppressions(source: ir.Node, rows: int) -> list[list[ir.Node]]:
    """Return the paths from those that may give more rows: the node, or one in each branch."""
    graphs = bodies(source).values() if is_op(source, "If") else ()
    paths = [[source], *(path for g in graphs if (path := _path(g.outputs[0])))]
    return [path for path in paths if _may_exceed(path[0], rows)]


def _may_exceed(node: ir.Node, rows: int) -> bool:
    most = (
        constant(node.inputs[2]) if is_op(node, "NonMaxSuppression") and node.inputs[2:] else None
    )
    return most is not None and most.size == 1 and most.item() > rows


def _copy(node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
    graphs = {name: g.clone(allow_outer_scope_values=True) for name, g in bodies(node).items()}
    return ir.node(node.op_type, inputs, {**node.attributes, **graphs}, name=node.name)
