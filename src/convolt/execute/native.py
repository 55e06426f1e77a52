"""A run of nodes that all have kernels, planned once for each set of input shapes."""

from __future__ import annotations

import contextlib
import gc
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.codegen import FLOAT32, DType, Target, compiling
from convolt.errors import ConvoltError, ModelError
from convolt.geometry import broadcast_shape
from convolt.graph import Decision
from convolt.graph.evaluation import HostNode
from convolt.graph.exactness import is_exact
from convolt.graph.nodes import attributes, constant, describe, reads
from convolt.kernels.epilogue.mapped import Formula
from convolt.limits import HIGHEST_RANK, check_limit, check_memory
from convolt.lower.fusion import FUSION, Group, group_nodes, separate_nodes
from convolt.lower.partition import Roles, Stage
from convolt.plan.builder import Gated, Origin, PlanBuilder, Planned, Static, is_channels_last
from convolt.plan.depth_first import DEPTH_FIRST
from convolt.plan.plan import Plan
from convolt.plan.trace import Trace
from convolt.runtime import Buffer, Setup, Tensor, Workspace

MOST_PLANS = 32
_RUNS_OF_A_DRAFT = 8
_LARGEST_DRAFT = 2**28  # bytes that its steps write

_Values = dict[ir.Value, Planned]


@dataclass(frozen=True)
class Settings:
    """What all the graphs of a model share."""

    opsets: Mapping[str, int]
    target: Target
    threads: int
    disabled: Collection[str]
    returned: Collection[ir.Value]
    """The model's outputs. Only these are rounded if they are half floats."""


class NativeStage:
    """Turns input arrays into output arrays through generated code."""

    def __init__(self, stage: Stage, roles: Roles, settings: Settings) -> None:
        self.inputs, self.outputs = stage.inputs, stage.outputs
        self._settings, disabled = settings, settings.disabled
        # The contents of these inputs shape the plan, so they are part of its key.
        wanted = {value for node in stage.nodes for value in roles.static_inputs(node)}
        self._is_static = [value in wanted or value in roles.static for value in self.inputs]
        self.depends_on_contents = any(self._is_static)
        self._constants: _Values = {
            value: array
            for node in stage.nodes
            for value in reads(node)
            if (array := constant(value)) is not None
        }
        self._wrapped: dict[int, Tensor | None] = dict.fromkeys(map(id, self._constants.values()))
        self.decisions: list[Decision] = []
        self._chains = DEPTH_FIRST not in disabled
        if fuses := FUSION not in disabled:
            groups, self.decisions = group_nodes(stage.nodes, roles.elementwise, roles.lowerings)
        else:
            groups = separate_nodes(stage.nodes, roles.elementwise)
        self._units = [
            _Unit(group, roles, is_final=group.nodes[-1].outputs[0] in self.outputs, fuses=fuses)
            for group in groups
        ]
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()

    def run(
        self, workspace: Workspace, arrays: Sequence[Any], trace: Trace | None = None
    ) -> list[Any]:
        pairs = zip(arrays, self._is_static, strict=True)
        ports = [
            np.require(array, requirements=["C", "A"])
            for array, is_static in pairs
            if not is_static
        ]
        results = self.plan(arrays).run(workspace, ports, trace)
        if results is None:
            results = self.plan(arrays, is_exact=True).run(workspace, ports, trace)
        assert results is not None, "no kernel of an exact plan doubts"
        return results

    def plan(self, arrays: Sequence[NDArray[Any]], *, is_exact: bool = False) -> Plan:
        """Return the plan for inputs like these, keeping the most recently used."""
        pairs = zip(arrays, self._is_static, strict=True)
        key = (is_exact, *[(x.shape, x.dtype, is_static and x.tobytes()) for x, is_static in pairs])
        plan = self._plans.get(key)
        if plan is None or (plan.is_draft and plan.runs >= _RUNS_OF_A_DRAFT):
            with compiling, _collector_paused():
                if self._plans.get(key) in (None, plan):  # else another thread was first
                    self._plans[key] = self._new_plan(arrays, is_exact, may_draft=plan is None)
                plan = self._plans[key]
                if len(self._plans) > MOST_PLANS:
                    self._plans.popitem(last=False)
        with contextlib.suppress(KeyError):  # another thread may have dropped it meanwhile
            self._plans.move_to_end(key)
        return plan

    def _new_plan(self, arrays: Sequence[NDArray[Any]], is_exact: bool, *, may_draft: bool) -> Plan:
        # A second size suggests a stream of them, which must not keep compiling.
        settings = self._settings
        setup = Setup(settings.target, fits_tiles=not self._plans, threads=settings.threads)
        builder = PlanBuilder(setup, self._wrapped, is_exact=is_exact, disabled=settings.disabled)
        inputs: list[Planned] = [
            np.array(array) if is_static else Tensor.empty(array.shape, array.dtype)
            for array, is_static in zip(arrays, self._is_static, strict=True)
        ]
        for value in inputs:
            _check_size(value)
        values = self._constants | dict(zip(self.inputs, inputs, strict=True))
        for unit in self._units:
            try:
                unit.lower(builder, values)
            except ConvoltError as error:
                blamed = f"{describe(unit.group.nodes[0])}: "
                raise type(error)(blamed + str(error).removeprefix(blamed)) from error
        ports = [value for value in inputs if isinstance(value, Tensor)]
        taken = {port.buffer for port in ports}
        outputs = [
            _as_output(builder, value, values[value], taken, value in settings.returned)
            for value in self.outputs
        ]
        # Nor may it spend more on finding chains than they save in the runs that a size gets.
        traffic = sum([step.result.buffer.nbytes for step in builder.steps])
        is_draft = may_draft and self._chains and bool(self._plans) and traffic < _LARGEST_DRAFT
        plan = Plan(
            setup,
            builder.steps,
            ports,
            outputs,
            chains=self._chains and not is_draft,
            index_checks=builder.index_checks,
        )
        plan.is_draft = is_draft
        return plan


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes thousands of short-lived tuples, which would set off full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Unit:
    """A group, with all that lowering it needs and that no shape changes."""

    def __init__(self, group: Group, roles: Roles, *, is_final: bool, fuses: bool) -> None:
        self.group, self._is_final = group, is_final
        self._names = tuple(node.name or str(node.outputs[0].name) for node in group.nodes)
        self._operators = tuple(node.op_type for node in group.nodes)
        self._is_exact = is_exact(group.nodes[0].outputs[0])
        self._result = group.nodes[-1].outputs[0]
        self._dtype = _storage(group.nodes[-1]) if group.tail else FLOAT32
        self._tail = group.expression() if group.tail else None
        self._is_gate = fuses and group.is_gate and not is_final
        self._head = None if group.head is None else _head_lowerer(group.head, roles)
        static = roles.static_inputs(group.head) if group.head else []
        self._cache: dict[Hashable, Any] | None = (
            {} if all(constant(v) is not None for v in static) else None
        )

    def lower(self, builder: PlanBuilder, values: _Values) -> None:
        cache = {} if self._cache is None else self._cache
        builder.origin = origin = Origin(
            self._names, self._operators, cache, self._dtype, self._is_final, self._is_exact
        )
        if self._tail is not None:
            _, expression, operands = self._tail
            origin.tail = Formula(expression, tuple([builder.tensor(values[v]) for v in operands]))
        if self._head is not None:
            results = self._head(builder, values)
            for result in results.values():
                _check_size(result)
            values.update(results)
        if self._tail is not None:
            start = values[self._tail[0]]
            if origin.tail is not None:
                gated = _as_gated(start, *origin.tail.operands) if self._is_gate else None
                start = gated or _apply(builder, start, origin.tail)
            values[self._result] = start


def _as_gated(image: Planned, gate: Tensor | None = None) -> Gated | None:
    if gate is None or not isinstance(image, Tensor) or not is_channels_last(image):
        return None
    is_per_channel = gate.shape == (1, image.shape[1], *[1] * (image.rank - 2))
    return Gated(image, gate) if is_per_channel and image.shape[0] == 1 else None


def _check_size(value: Planned) -> None:
    """Views take no memory, but the work on them grows with their size all the same."""
    check_limit("the rank", len(value.shape), HIGHEST_RANK)
    check_memory(
        f"a tensor of shape {list(value.shape)}", math.prod(size or 1 for size in value.shape)
    )


def _head_lowerer(
    node: ir.Node, roles: Roles
) -> Callable[[PlanBuilder, _Values], Mapping[ir.Value, Planned]]:
    options, outputs = attributes(node), node.outputs
    if node not in roles.lowerings:
        evaluate = HostNode(node, roles.opsets)
        return lambda _, values: dict(
            zip(evaluate.outputs, evaluate([values[v] for v in evaluate.inputs]), strict=True)
        )
    lowering = roles.lowerings[node]
    if "output_count" in lowering.keywords:
        options["output_count"] = len(outputs)

    def lower(builder: PlanBuilder, values: _Values) -> Mapping[ir.Value, Planned]:
        inputs = [None if value is None else values[value] for value in node.inputs]
        result = lowering.lower(builder, *inputs, **options)
        results = result if isinstance(result, list) else [result]
        if len(results) < len(outputs):
            raise ModelError(f"it has {len(outputs)} outputs, but gives {len(results)}")
        return dict(zip(outputs, results, strict=False))

    return lower


def _apply(builder: PlanBuilder, start: Planned, formula: Formula) -> Tensor:
    """Run a tail as a step of its own, in the layout of its largest input."""
    shape = broadcast_shape([start.shape, *(operand.shape for operand in formula.operands)])
    check_memory(f"a tensor of shape {list(shape)}", math.prod(size or 1 for size in shape))
    pieces = builder.pieces(start) if start.shape == shape else [builder.tensor(start)]
    candidates = [pieces[0], *formula.operands]
    model = (
        pieces[0]
        if start.shape == shape
        else max(candidates, key=lambda x: (x.size, is_channels_last(x)))
    )
    if builder.origin.is_final:
        result = Tensor.empty(shape, builder.origin.dtype)
    else:
        result = builder.new_like(model, shape, builder.origin.dtype)
    return builder.map(pieces, formula.over(result))


def _storage(node: ir.Node) -> DType:
    """Return the type in which a result is kept. Half floats stay wide, unless a Cast asks."""
    dtype = _numpy_type(node.outputs[0])
    return FLOAT32 if dtype == np.float16 and node.op_type != "Cast" else dtype


def _as_output(
    builder: PlanBuilder, name: ir.Value, value: Planned, taken: set[Buffer], is_returned: bool
) -> Tensor | Static:
    """Return a value as a contiguous buffer of its own, which a run can hand to the caller."""
    dtype = _numpy_type(name)
    if dtype == np.float16 and not is_returned:
        dtype = value.dtype
    if isinstance(value, np.ndarray):
        return value.astype(dtype, copy=False)
    builder.origin = Origin((str(name.name),), (), {})
    first, *rest = pieces = builder.pieces(value)
    is_whole = first.offset == 0 and first.buffer.nbytes == first.size * dtype.itemsize
    is_free = first.buffer.array is None and first.buffer not in taken
    if rest or not (is_whole and is_free and first.is_contiguous and first.dtype == dtype):
        first = builder.map(pieces, Formula().over(Tensor.empty(value.shape, dtype)), "copy")
    taken.add(first.buffer)
    return first


def _numpy_type(value: ir.Value) -> DType:
    assert value.dtype is not None, "only typed values reach a kernel"
    return value.dtype.numpy()
