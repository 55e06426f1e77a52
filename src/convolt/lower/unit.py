"""Lower one group of nodes: a head, and the element-wise tail that it may take as its epilogue."""

from __future__ import annotations

import math
from collections.abc import Mapping, MutableMapping
from typing import cast

import onnx_ir as ir

from convolt.codegen import FLOAT16, FLOAT32, DType
from convolt.errors import ModelError
from convolt.geometry import broadcast_shape
from convolt.graph.evaluation import HostNode
from convolt.graph.exactness import is_exact
from convolt.graph.nodes import FLOATS, attributes
from convolt.kernels.epilogue.mapped import TABLE, Formula, roughened
from convolt.limits import HIGHEST_RANK, check_limit, check_memory
from convolt.lower.fusion import Group, is_table
from convolt.lower.partition import Roles
from convolt.lower.sizes import evaluate
from convolt.plan.builder import Origin, PlanBuilder
from convolt.plan.values import Gated, Planned, Static, Unwritten, Widened, is_channels_last
from convolt.runtime import Shape, Tensor

Values = MutableMapping[ir.Value, Planned]


class Unit:
    """A group, with all that lowering it needs and that no shape changes."""

    def __init__(self, group: Group, roles: Roles, *, is_final: bool, fuses: bool) -> None:
        self.first, self._head, last = group.nodes[0], group.head, group.nodes[-1]
        self.origin = Origin(
            names=tuple(node.name or str(node.outputs[0].name) for node in group.nodes),
            operators=tuple(node.op_type for node in group.nodes),
            is_final=is_final,
            is_exact=is_exact(self.first.outputs[0]) and self.first.outputs[0].dtype in FLOATS,
        )
        self._lowering = roles.lowerings.get(self.first)
        self._options = attributes(self.first)
        if self._lowering is not None and "output_count" in self._lowering.keywords:
            self._options["output_count"] = len(self.first.outputs)
        is_static = group.head is not None and self._lowering is None
        self._host = HostNode(self.first, roles.opsets) if is_static else None
        self._tail = group.expression() if group.tail else None
        self._result, self._dtype = last.outputs[0], _storage(last) if group.tail else FLOAT32
        self._is_gate = fuses and group.is_gate and not is_final
        self._is_widening = fuses and group.is_widening and not is_final
        self._tables = [is_table(value) for value in self._tail[2]] if self._tail else []

    def lower(self, builder: PlanBuilder, values: Values) -> None:
        """Emit the steps, and add the results to the values."""
        b = builder.of(self.origin)
        if self._head is None:
            assert self._tail is not None
            self.finish(b, values[self._tail[0]], values)
            return
        results = self._lower_head(b, self._head, values)
        if self._tail is None:
            values.update({name: _written(result) for name, result in results.items()})
        else:
            self.finish(b, results[self._tail[0]], values)

    def epilogue(self, b: PlanBuilder, values: Values) -> Formula:
        """Return what the tail computes, with its operands."""
        if self._tail is None:
            return Formula()
        _, expression, operands = self._tail
        tensors = [b.tensor(values[value]) for value in operands]
        pairs = zip(tensors, self._tables, strict=True)
        return Formula(
            roughened(expression) if b.rounds else expression,
            tuple([Tensor(x.buffer, TABLE, (), ()) if is_table else x for x, is_table in pairs]),
        )

    def finish(self, b: PlanBuilder, start: Planned | Unwritten, values: Values) -> None:
        """Apply the tail to the head's one result, and add that to the values."""
        tail = self.epilogue(b, values)
        if self._tail is None:
            values[self._result] = _written(start)
        elif isinstance(start, Unwritten) and start.takes(tail, self._dtype):
            model, result = start.result, None
            if self._dtype != model.dtype:
                result = b.new_like(model, model.shape, self._dtype)
            values[self._result] = start.written(tail, result)
        elif self._is_widening and isinstance(start, Tensor):
            values[self._result] = Widened(start)
        elif gated := self._is_gate and _as_gated(start, *tail.operands):
            values[self._result] = gated
        else:
            values[self._result] = _applied(b, _written(start), tail, self._dtype)

    def _lower_head(
        self, b: PlanBuilder, node: ir.Node, values: Values
    ) -> Mapping[ir.Value, Planned | Unwritten]:
        if self._lowering is None:
            assert self._host is not None
            arrays = evaluate(self._host, [_as_array(values[x]) for x in self._host.inputs])
            return dict(zip(self._host.outputs, arrays, strict=True))
        inputs = [None if value is None else values[value] for value in node.inputs]
        for position, kind in self._lowering.static_inputs.items():
            if position < len(inputs) and (given := inputs[position]) is not None:
                inputs[position] = b.tensor(given) if kind is Tensor else _as_array(given)
        lowered = self._lowering.lower(b, *inputs, **self._options)
        results = lowered if isinstance(lowered, list) else [lowered]
        if len(results) < len(node.outputs):
            raise ModelError(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
        for result in results:
            check_size((result.result if isinstance(result, Unwritten) else result).shape)
        return dict(zip(node.outputs, results, strict=False))


def check_size(shape: Shape) -> None:
    """Views take no memory, but the work on them grows with their size all the same."""
    check_limit("the rank", len(shape), HIGHEST_RANK)
    check_memory(lambda: f"a tensor of shape {list(shape)}", math.prod([s or 1 for s in shape]))


def _as_array(known: Planned) -> Static:
    if isinstance(known, Tensor):
        return known.buffer.contents()  # a weight, whole
    return cast("Static", known)


def _written(result: Planned | Unwritten) -> Planned:
    return result.written() if isinstance(result, Unwritten) else result


def _as_gated(image: Planned | Unwritten, gate: Tensor | None = None) -> Gated | None:
    if gate is None or not isinstance(image, Tensor) or not is_channels_last(image):
        return None
    is_per_channel = gate.shape == (1, image.shape[1], *[1] * (image.rank - 2))
    return Gated(image, gate) if is_per_channel and image.shape[0] == 1 else None


def _applied(b: PlanBuilder, start: Planned, tail: Formula, dtype: DType) -> Tensor:
    """Run a tail as a step of its own, in the layout of its largest input."""
    shape = broadcast_shape([start.shape, *(operand.shape for operand in tail.operands)])
    check_size(shape)
    if start.shape == shape:
        model, *_ = pieces = b.pieces(start)
    else:
        pieces = [b.tensor(start)]
        model = max([*pieces, *tail.operands], key=lambda x: (x.size, is_channels_last(x)))
    result = Tensor.empty(shape, dtype) if b.origin.is_final else b.new_like(model, shape, dtype)
    return b.map(pieces, tail.over(result))


def _storage(node: ir.Node) -> DType:
    """Return the type in which a result is kept. Half floats stay wide, unless a Cast asks."""
    assert node.outputs[0].dtype is not None, "only typed values reach a kernel"
    dtype = node.outputs[0].dtype.numpy()
    return FLOAT32 if dtype == FLOAT16 and node.op_type != "Cast" else dtype
