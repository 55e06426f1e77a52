"""Put back the matrix products whose stacks PyTorch flattened, so that attention can be found."""

from __future__ import annotations

from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from convolt.dynamo.admission import aten, value_of

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default, aten.expand.default)


def restore_stacks(module: fx.GraphModule) -> None:
    """Turn each `bmm` between reshapes that only join and part its stack into one `matmul`."""
    for product in module.graph.find_nodes(op="call_function", target=aten.bmm.default):
        result, *others = product.users
        operands: Any = product.args
        if others or any(node.target not in _RESHAPES for node in (*operands, result)):
            continue
        factors, stack = [node.args[0] for node in operands], value_of(result).shape[:-2]
        pairs = zip((*factors, result), (*operands, product), strict=True)
        if all(_has_shape(node, (*stack, *value_of(flat).shape[1:])) for node, flat in pairs):
            result.target, result.args = aten.matmul.default, tuple(map(_original, factors))
    module.graph.eliminate_dead_code()
    module.recompile()


def _original(node: Any) -> Any:
    while node.target in _COPIES and _has_shape(node.args[0], tuple(value_of(node).shape)):
        node = node.args[0]
    return node


def _has_shape(node: fx.Node, shape: tuple[Any, ...]) -> bool:
    return statically_known_true(sym_eq(tuple(value_of(node).shape), shape))
