"""If, Loop and Scan: which of a node's graphs runs, how often, and on what."""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convolt.errors import ConvoltError, ModelError, ShapeError
from convolt.geometry import resolve_axis
from convolt.graph.control import fixed_sizes
from convolt.graph.nodes import attributes, constant, describe, reads
from convolt.limits import check_memory
from convolt.plan import StepReport, Trace
from convolt.runtime import Workspace

if TYPE_CHECKING:
    from convolt.execute.runner import Runner

_Array = NDArray[Any]
_ARRAY_OVERHEAD = 128  # bytes, which count where each iteration adds one number


class ControlStage:
    """A Loop or Scan. As with lowerings, a function's keywords are its attributes."""

    def __init__(self, node: ir.Node, opset: int, runners: Mapping[str, Runner]) -> None:
        self._node, self._runners = node, runners
        self.inputs, self.outputs = _variables(node), node.outputs
        is_batched = node.op_type == "Scan" and opset < 9
        self._function = _FUNCTIONS["BatchedScan" if is_batched else node.op_type]
        self._options = attributes(node)
        _check_attributes(node, inspect.signature(self._function).parameters)

    def run(self, workspace: Workspace, arrays: Sequence[Any], trace: Trace | None) -> list[Any]:
        values: dict[ir.Value | None, Any] = dict(zip(self.inputs, arrays, strict=True))
        graphs = {
            name: _Body(runner, [values[value] for value in runner.captured], workspace, trace)
            for name, runner in self._runners.items()
        }
        try:
            results = self._function(*map(values.get, self._node.inputs), **self._options | graphs)
        except ConvoltError as error:
            raise type(error)(f"{describe(self._node)}: {error}") from error
        if trace is not None:
            trace.steps += [step for body in graphs.values() for step in body.steps.values()]
        return results[: len(self.outputs)]


class BranchStage:
    """An If. Exporters wrap whole models in these, so choosing must cost next to nothing."""

    def __init__(self, node: ir.Node, runners: Mapping[str, Runner]) -> None:
        self._node, self.inputs, self.outputs = node, _variables(node), node.outputs
        _check_attributes(node, ("then_branch", "else_branch"))
        branches = [runners["else_branch"], runners["then_branch"]]
        places: dict[ir.Value | None, int] = {v: place for place, v in enumerate(self.inputs)}
        self._condition = places[node.inputs[0]]
        self._branches = [(branch, [places[v] for v in branch.captured]) for branch in branches]
        self.fresh = [
            value
            for index, value in enumerate(self.outputs)
            if value.dtype != ir.DataType.FLOAT16  # a branch leaves those wide
            and all(_is_fresh(branch, branch.outputs[index]) for branch in branches)
        ]
        """The outputs that either branch gives as new arrays."""

    def run(self, workspace: Workspace, arrays: Sequence[Any], trace: Trace | None) -> list[Any]:
        try:
            branch, places = self._branches[bool(_only(arrays[self._condition], "the condition"))]
            return branch.run(workspace, [arrays[place] for place in places], trace)
        except ConvoltError as error:
            raise type(error)(f"{describe(self._node)}: {error}") from error


def _variables(node: ir.Node) -> list[ir.Value]:
    return [value for value in reads(node) if value in node.inputs or constant(value) is None]


def _check_attributes(node: ir.Node, supported: Collection[str]) -> None:
    for name in node.attributes:
        if name not in supported:
            raise ModelError(f"{describe(node)}: the attribute {name!r} is not supported")


def _is_fresh(runner: Runner, output: ir.Value) -> bool:
    return output in runner.fresh and runner.outputs.count(output) == 1


class _Body:
    """A graph within one run of its node. A step that it repeats is reported once, with totals."""

    def __init__(
        self, runner: Runner, captured: Sequence[Any], workspace: Workspace, trace: Trace | None
    ) -> None:
        self.inputs, self.outputs = runner.inputs, runner.outputs
        self.steps: dict[Hashable, StepReport] = {}
        self._runner, self._captured = runner, captured
        self._workspace, self._trace = workspace, trace

    def __call__(self, *arguments: Any) -> list[Any]:
        own = None if self._trace is None else Trace()
        results = self._runner.run(self._workspace, [*arguments, *self._captured], own)
        if own is not None and self._trace is not None:
            self._trace.arena_bytes = max(self._trace.arena_bytes, own.arena_bytes)
            self._add(own.steps)
        return results

    def _add(self, steps: Sequence[StepReport]) -> None:
        repeats = Counter[Hashable]()
        for step in steps:
            repeats[step.nodes, step.algorithm] += 1
            key = step.nodes, step.algorithm, repeats[step.nodes, step.algorithm]
            before = self.steps.get(key) or replace(step, flops=0, bytes=0, seconds=0)
            self.steps[key] = replace(
                before,
                flops=before.flops + step.flops,
                bytes=before.bytes + step.bytes,
                seconds=before.seconds + step.seconds,
            )


class _History:
    """What each iteration gives for the scan outputs."""

    def __init__(self, values: Sequence[ir.Value]) -> None:
        self._rows: list[list[_Array]] = [[] for _ in values]
        self._values, self._bytes = values, 0

    def add(self, results: Sequence[_Array]) -> None:
        for value, rows, result in zip(self._values, self._rows, results, strict=True):
            if rows and result.shape != rows[0].shape:
                raise ShapeError(
                    f"the scan output {value.name!r} changed its shape from "
                    f"{list(rows[0].shape)} to {list(result.shape)} in iteration {len(rows)}"
                )
            rows.append(result)
            self._bytes += 2 * result.nbytes + _ARRAY_OVERHEAD
            check_memory("the scan outputs", self._bytes)

    def stacked(self) -> list[_Array]:
        pairs = zip(self._values, self._rows, strict=True)
        return [np.stack(rows) if rows else _no_rows(value) for value, rows in pairs]


def _no_rows(value: ir.Value) -> _Array:
    """Return the scan output of no iterations. Sizes that only a run would tell are 0."""
    sizes = [size or 0 for size in fixed_sizes(value) or ()]
    return np.empty((0, *sizes), (value.dtype or ir.DataType.FLOAT).numpy())


def _loop(
    count: _Array | None = None, condition: _Array | None = None, *carried: Any, body: _Body
) -> list[Any]:
    history = _History(body.outputs[1 + len(carried) :])
    step_rank, condition_rank = (len(value.shape or ()) for value in body.inputs[:2])
    goes_on = condition is None or _only(condition, "the condition")
    for step in itertools.count() if count is None else range(_only(count, "the trip count")):
        if condition is not None and not goes_on:
            break
        verdict, *results = body(
            np.array(step, np.int64, ndmin=step_rank),
            np.array(goes_on, bool, ndmin=condition_rank),
            *carried,
        )
        goes_on, carried = _only(verdict, "the body's condition"), tuple(results[: len(carried)])
        history.add(results[len(carried) :])
    return [*carried, *history.stacked()]


def _scan(
    *inputs: _Array,
    body: _Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    states, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    sequences = [
        np.moveaxis(x, resolve_axis(axis, x.ndim), 0)[::step]
        for x, axis, step in _directed(scanned, scan_input_axes, scan_input_directions)
    ]
    if len({len(x) for x in sequences}) > 1:
        raise ShapeError(f"the scan inputs differ in length: {[len(x) for x in sequences]}")
    history, shapes = _History(body.outputs[len(states) :]), [x.shape for x in states]
    for index in range(len(sequences[0])):
        results = body(*states, *(x[index, ...] for x in sequences))
        states = results[: len(states)]
        if [x.shape for x in states] != shapes:
            raise ShapeError(f"the states changed from {shapes} to {[x.shape for x in states]}")
        history.add(results[len(states) :])
    return states + [
        np.moveaxis(x[::step], 0, resolve_axis(axis, x.ndim))
        for x, axis, step in _directed(history.stacked(), scan_output_axes, scan_output_directions)
    ]


def _batched_scan(
    lengths: _Array | None,
    *inputs: _Array,
    body: _Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Any]:
    """Scan of opset 8: each row of a batch is scanned for its own length, and padded with zeros."""
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    batch, longest, *_ = (*scanned[0].shape, 0, 0)
    is_batch = all(x.shape[:1] == (batch,) for x in states)
    if not (batch and is_batch and all(x.shape[:2] == (batch, longest) for x in scanned)):
        raise ShapeError(f"{[x.shape for x in inputs]} are not one batch of sequences")
    counts = np.full(batch, longest) if lengths is None else lengths
    if counts.shape != (batch,) or not ((counts > 0) & (counts <= longest)).all():
        raise ShapeError(f"expected {batch} lengths from 1 to {longest}, got {counts.tolist()}")
    history = _History(body.outputs)
    for row, count in enumerate(counts):
        own = [x[row, ...] for x in states] + [x[row, :count] for x in scanned]
        results = _scan(
            *own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        padded = [
            np.concatenate([x, np.zeros((longest - count, *x.shape[1:]), x.dtype)])
            for x in results[len(states) :]
        ]
        history.add(results[: len(states)] + padded)
    return history.stacked()


def _directed(
    arrays: Sequence[_Array], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[_Array, int, int]]:
    """Return each array with its axis, and the step along that."""
    zeros = [0] * len(arrays)
    axes, directions = axes or zeros, directions or zeros
    if not len(axes) == len(directions) == len(arrays) or not set(directions) <= {0, 1}:
        raise ShapeError(
            f"expected {len(arrays)} axes, and as many directions of 0 or 1, "
            f"got {list(axes)} and {list(directions)}"
        )
    return [(x, axis, 1 - 2 * back) for x, axis, back in zip(arrays, axes, directions, strict=True)]


def _only(array: _Array, what: str) -> Any:
    if array.size != 1:
        raise ShapeError(f"{what} must have one element, got shape {list(array.shape)}")
    return array.item()


_FUNCTIONS: dict[str, Callable[..., list[Any]]] = {
    "Loop": _loop,
    "Scan": _scan,
    "BatchedScan": _batched_scan,
}
