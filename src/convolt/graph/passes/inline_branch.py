"""Replace an If whose condition is known by the branch that it takes."""

from __future__ import annotations

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import bodies, constant, is_op
from convolt.graph.rules import Declined, Replace, Verdict


def inline_branch(node: ir.Node, facts: Facts) -> Verdict:
    """Inline a branch on a constant, which a comparison of fixed sizes has become by now.

    The other branch is never looked at: for these sizes it need not be valid.
    """
    if not is_op(node, "If") or len(node.inputs) != 1:
        return None
    if (condition := constant(node.inputs[0])) is None:
        return Declined("its condition is known only in a run")
    if condition.size != 1 or condition.dtype != bool:
        return None
    taken = bodies(node).get("then_branch" if condition.item() else "else_branch")
    if taken is None or taken.inputs or len(taken.outputs) != len(node.outputs):
        return None
    branch = taken.clone(allow_outer_scope_values=True)
    nodes, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    # A branch may return one value twice, or a weight, but each output needs a value of its own.
    copies = [ir.node("Identity", [result]) for result in results]
    return Replace([copy.outputs[0] for copy in copies], nodes + copies)
