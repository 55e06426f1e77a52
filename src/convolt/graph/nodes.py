"""Small questions about nodes and values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.errors import ConvoltError, ModelError

OWN_DOMAIN = "convolt"
"""The domain of the operators that rewrites introduce."""

INTEGRAL = "convolt.integral"
"""The key, in a Cast's metadata, that says that its floats are integers of its type already."""

FLOATS = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16})
NUMBERS = FLOATS | {ir.DataType.DOUBLE, ir.DataType.BOOL}
NUMBERS |= {ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)}
"""The types that kernels can at least move."""
WORDS = FLOATS | {ir.DataType.DOUBLE}
WORDS |= {ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (32, 64)}
"""The types that kernels can accumulate."""

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def is_own(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == OWN_DOMAIN and node.op_type in op_types


def feeder(node: ir.Node | None) -> ir.Node | None:
    """Return the node that makes a node's first input."""
    first = node.inputs[0] if node is not None and node.inputs else None
    return None if first is None else first.producer()


def is_deterministic(node: ir.Node) -> bool:
    return not any(inner.op_type.startswith(_RANDOM) for inner in (node, *nested_nodes(node)))


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Return a value's contents, if they are fixed."""
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return contents(value.const_value)


def contents(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """Return a tensor's array. Strings are `str` objects, though files hold them as bytes."""
    array = tensor.numpy()
    if tensor.dtype != ir.DataType.STRING:
        return array
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.flat]
    return np.array(texts, object).reshape(array.shape)


def single_number(value: ir.Value | None, reader: ir.Node) -> float | None:
    """Return a constant that is one number, and adds no axes to its reader's result."""
    array = constant(value)
    ranks = [len(x.shape or ()) for x in reader.inputs if x is not None and x is not value]
    is_number = array is not None and array.size == 1 and array.ndim <= max(ranks, default=0)
    return float(array.item()) if array is not None and is_number else None


def attributes(node: ir.Node) -> dict[str, Any]:
    """Return a node's attributes as hashable Python values."""
    values = {name: attribute.value for name, attribute in node.attributes.items()}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}


def is_control(node: ir.Node) -> bool:
    return is_op(node, "If", "Loop", "Scan")


def has_body(schema: Any) -> bool:
    """Return whether ONNX defines an operator as a function of others."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def bodies(node: ir.Node) -> dict[str, ir.Graph]:
    """Return a node's branches or body, by the names of their attributes."""
    held = node.attributes.items()
    return {name: given.as_graph() for name, given in held if given.type == ir.AttributeType.GRAPH}


def nested_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """Yield the nodes inside the branches or body of a control-flow node."""
    for graph in bodies(node).values():
        yield from graph.all_nodes()


def captured(graph: ir.Graph) -> list[ir.Value]:
    """Return the values of outer scopes that a graph reads, at any depth."""
    read = (value for node in graph for value in reads(node))
    return list(dict.fromkeys(value for value in read if value.graph is not graph))


def reads(node: ir.Node) -> list[ir.Value]:
    """Return the values that a node needs, including those that its subgraphs capture."""
    outer = [value for graph in bodies(node).values() for value in captured(graph)]
    return list(dict.fromkeys([value for value in node.inputs if value is not None] + outer))


def why_needed_elsewhere(value: ir.Value) -> str | None:
    """Say why a value cannot vanish into its one reader, if it cannot."""
    if value.is_graph_output():
        return f"{value.name} is a graph output"
    if len(value.uses()) > 1:
        return f"{value.name} has other readers"
    return None


def describe(node: ir.Node) -> str:
    name = node.name or (node.outputs[0].name if node.outputs else "")
    return f"{node.op_type} node {name!r}"


@contextmanager
def blaming(node: ir.Node) -> Iterator[None]:
    """Report errors as faults of the model at this node."""
    try:
        yield
    except ConvoltError as error:
        kind = type(error) if isinstance(error, ModelError) else ModelError
        raise kind(f"{describe(node)}: {error}") from error
