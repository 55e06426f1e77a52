"""Move an activation up to its layer, past the nodes that turn an image into tokens."""

from __future__ import annotations

import onnx_ir as ir

from convolt.graph.infer import Facts
from convolt.graph.nodes import OWN_DOMAIN, feeder, is_op, why_needed_elsewhere
from convolt.graph.rules import Declined, Replace, Verdict

_ACTIVATIONS = ("Gelu", "HardSwish", "LeakyRelu", "Relu", "Swish")
_VIEWS = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def activate_before_views(node: ir.Node, facts: Facts) -> Verdict:
    """Turn Gelu(Transpose(Conv(x))) into Transpose(Gelu(Conv(x))), so that it is an epilogue.

    The sweep meets the activation again, and moves it past the next view.
    """
    if node.op_type not in _ACTIVATIONS or node.domain not in ("", OWN_DOMAIN):
        return None
    chain = [feeder(node)]
    while is_op(chain[-1], *_VIEWS):
        chain.append(feeder(chain[-1]))
    view = chain[0]
    if view is None or len(chain) == 1 or not is_op(chain[-1], "Conv", "Gemm", "MatMul", "Add"):
        return None
    for earlier in filter(None, chain):
        if reason := why_needed_elsewhere(earlier.outputs[0]):
            return Declined(reason)
    early = ir.node(node.op_type, view.inputs[:1], dict(node.attributes), domain=node.domain)
    late = ir.node(view.op_type, [*early.outputs, *view.inputs[1:]], dict(view.attributes))
    return Replace(late.outputs, [early, late])
