"""Types and shapes across the edges of the graphs that If, Loop and Scan hold.

What those graphs declare is not trusted either: it follows from the node's inputs. Only the scan
outputs of no iterations have nothing else to go by.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from convolt.errors import ModelError
from convolt.geometry import resolve_axis
from convolt.graph.extents import Size
from convolt.graph.infer import Facts
from convolt.graph.microsoft import infer_expansion, is_microsoft
from convolt.graph.nodes import attributes, blaming, bodies, is_control

_Sizes = Sequence[Size | None] | None
"""A shape, of which some sizes or even the rank may be unknown."""

_MOST_GUESSES = 3
_DECLARED = "convolt.declared"


def note_declared_rows(model: ir.Model) -> None:
    """Keep the shapes that bodies declare for their results, which inference will overwrite."""
    for node in model.graph.all_nodes():
        body = bodies(node).get("body")
        for value in () if body is None else body.outputs:
            if value.shape is not None:
                value.meta.setdefault(_DECLARED, _fixed(value.shape))


def fixed_sizes(value: ir.Value) -> list[int | None] | None:
    """Return a value's fixed sizes. For a body's result, its declaration fills the gaps."""
    declared: list[int | None] | None = value.meta.get(_DECLARED)
    if value.shape is None:
        return declared
    inferred = _fixed(value.shape)
    if declared is None or len(declared) != len(inferred):
        return inferred
    return [given if size is None else size for size, given in zip(inferred, declared, strict=True)]


def _fixed(sizes: Iterable[object]) -> list[int | None]:
    return [size if isinstance(size, int) and size >= 0 else None for size in sizes]


def infer_control(
    node: ir.Node, facts: Facts, visit: Callable[[ir.Graph], None], *, is_thorough: bool = True
) -> None:
    """Describe the inputs of a node's graphs, have those visited, and then infer its outputs."""
    graphs = bodies(node)
    with blaming(node):
        wanted = ["else_branch", "then_branch"] if node.op_type == "If" else ["body"]
        if sorted(graphs) != wanted:
            raise ModelError(f"it must have the graphs {wanted}, got {sorted(graphs)}")
        if node.op_type == "If":
            _infer_if(node, graphs["then_branch"], graphs["else_branch"], facts, visit)
        elif node.op_type == "Loop":
            _infer_loop(node, graphs["body"], facts, visit, _MOST_GUESSES * is_thorough)
        else:
            _infer_scan(node, graphs["body"], facts, visit)


def _infer_if(
    node: ir.Node, then: ir.Graph, other: ir.Graph, facts: Facts, visit: Callable[[ir.Graph], None]
) -> None:
    (condition,) = _given(node.inputs, 1)
    _check_type(condition, ir.DataType.BOOL)
    for branch in (then, other):
        _check_arity(branch, 0, len(node.outputs), is_exact=True)
        visit(branch)
    for output, first, second in zip(node.outputs, then.outputs, other.outputs, strict=True):
        sizes = _common(facts.sizes(first), facts.sizes(second))
        facts.describe(output, _common_type(first, second), sizes)


def _infer_loop(
    node: ir.Node, body: ir.Graph, facts: Facts, visit: Callable[[ir.Graph], None], guesses: int
) -> None:
    initial = _given(node.inputs[2:], len(node.inputs[2:]))
    _check_arity(body, 2 + len(initial), 1 + max(len(initial), len(node.outputs)))
    kinds = ir.DataType.INT64, ir.DataType.BOOL
    for given, value, kind in zip((*node.inputs, None, None), body.inputs, kinds, strict=False):
        _check_type(given, kind)
        # As in ONNX Runtime, a body that declares these as vectors gets them so.
        facts.describe(value, ir.TensorType(kind), [1] if value.shape else [])

    def assume(shapes: Sequence[_Sizes]) -> None:
        for value, first, sizes in zip(body.inputs[2:], initial, shapes, strict=True):
            facts.describe(value, first.type, sizes)

    # A carried value keeps just the sizes that the body provably gives back.
    shapes: list[_Sizes] = [facts.sizes(value) for value in initial]
    for _ in range(guesses):
        assume(shapes)
        _only_infer(body, facts)
        assumed, shapes = shapes, list(map(_common, shapes, map(facts.sizes, body.outputs[1:])))
        if shapes == assumed:
            break
    else:
        shapes = [None] * len(initial)
    assume(shapes)
    visit(body)
    _check_type(body.outputs[0], ir.DataType.BOOL)
    for index, (output, last) in enumerate(zip(node.outputs, body.outputs[1:], strict=False)):
        if index < len(initial):
            facts.describe(output, _common_type(last, initial[index]), shapes[index])
        else:
            facts.describe(output, last.type, _stacked(facts.sizes(last), 0, [None]))


def _infer_scan(
    node: ir.Node, body: ir.Graph, facts: Facts, visit: Callable[[ir.Graph], None]
) -> None:
    options, batch_axes = attributes(node), int(facts.opsets[""] < 9)
    inputs = _given(node.inputs[batch_axes:], len(node.inputs) - batch_axes)
    scanned = options.get("num_scan_inputs")
    if not isinstance(scanned, int) or not 1 <= scanned <= len(inputs):
        raise ModelError(f"num_scan_inputs must be from 1 to {len(inputs)}, got {scanned}")
    states = len(inputs) - scanned
    _check_arity(body, len(inputs), max(states, len(node.outputs)))
    input_axes, output_axes = (
        dict(enumerate(options.get(name, ()), states))
        for name in ("scan_input_axes", "scan_output_axes")
    )
    lengths: list[Size | None] = []
    for index, (given, value) in enumerate(zip(inputs, body.inputs, strict=True)):
        sizes = facts.sizes(given)
        sizes = None if sizes is None else sizes[batch_axes:]
        if sizes is not None and index >= states:
            lengths.append(sizes.pop(resolve_axis(input_axes.get(index, 0), len(sizes))))
        facts.describe(value, given.type, sizes)
    visit(body)
    for index, (output, last) in enumerate(zip(node.outputs, body.outputs, strict=False)):
        if index < states:
            facts.describe(output, _common_type(last, inputs[index]), facts.sizes(inputs[index]))
        else:
            added = [None] * batch_axes + (lengths or [None])[:1]
            shape = _stacked(facts.sizes(last), output_axes.get(index, 0), added)
            facts.describe(output, last.type, shape)


def _only_infer(graph: ir.Graph, facts: Facts) -> None:
    """Guessing again in each nested loop would take time exponential in the depth."""
    for node in graph:
        if is_control(node):
            infer_control(node, facts, lambda body: _only_infer(body, facts), is_thorough=False)
        elif is_microsoft(node, facts.opsets):
            infer_expansion(node, facts)
        else:
            facts.infer(node, may_not_run=True)


def _common(first: _Sizes, second: _Sizes) -> _Sizes:
    if first is None or second is None or len(first) != len(second):
        return None
    return [size if size == other else None for size, other in zip(first, second, strict=True)]


def _stacked(element: _Sizes, axis: int, added: Sequence[Size | None]) -> _Sizes:
    """Return the shape of a scan output. With no iterations, only fixed sizes are known."""
    if element is None:
        return None
    fixed = _fixed(element)
    axis = resolve_axis(axis, len(fixed) + 1)
    return [*fixed[:axis], *added, *fixed[axis:]]


def _common_type(first: ir.Value, second: ir.Value) -> ir.TypeProtocol | None:
    if first.dtype and second.dtype and first.dtype != second.dtype:
        raise ModelError(
            f"{first.name!r} is {first.dtype}, but {second.name!r}, "
            f"which stands in the same place, is {second.dtype}"
        )
    return first.type or second.type


def _given(inputs: Sequence[ir.Value | None], count: int) -> list[ir.Value]:
    values = [value for value in inputs if value is not None]
    if not len(values) == len(inputs) == count:
        raise ModelError(f"expected {count} input(s), got {len(values)}")
    return values


def _check_type(value: ir.Value | None, dtype: ir.DataType) -> None:
    if value is not None and value.type not in (None, ir.TensorType(dtype)):
        raise ModelError(f"{value.name!r} must be a tensor of {dtype}, got {value.type}")


def _check_arity(graph: ir.Graph, inputs: int, outputs: int, *, is_exact: bool = False) -> None:
    surplus = len(graph.outputs) - outputs
    if len(graph.inputs) != inputs or surplus < 0 or (surplus and is_exact):
        raise ModelError(
            f"its graph {graph.name!r} must have {inputs} input(s) and {outputs} output(s), "
            f"got {len(graph.inputs)} and {len(graph.outputs)}"
        )
