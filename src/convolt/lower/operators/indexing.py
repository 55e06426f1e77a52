"""The Gather and Scatter families."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from convolt.codegen import FLOAT32, FLOAT64, INT64
from convolt.errors import ShapeError
from convolt.geometry import Taps, Window, resolve_axis
from convolt.geometry.indexing import check_updates, element_axis, tuple_axes, unpooled_shape
from convolt.graph.nodes import NUMBERS, WORDS, attributes
from convolt.kernels.epilogue.mapped import Formula, working_type
from convolt.kernels.indexing.lookup import Picks, gather, name_bad_index, scatter
from convolt.kernels.products.tile import LONGEST_PLAIN_RUN
from convolt.lower.operators.resize import resample
from convolt.lower.registry import lowering
from convolt.plan.builder import IndexCheck, PlanBuilder
from convolt.plan.values import Planned, Static, Unwritten, is_channels_last
from convolt.runtime import Call, Shape, Tensor

_FUNCTIONS = {"none": None, "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}

_COMPLAINT = "indices must be in [{lowest}, {highest}], got {index}"


class _Lookup:
    """How the items of an operator, its result or its updates, correspond to places in a table."""

    def __init__(
        self,
        shape: Shape,
        axes: Sequence[int | None],
        indices: Mapping[int, Tensor],
        *,
        counts_back: bool = True,
    ) -> None:
        """Axes has, for each of the items', the table's axis that moves with it, if any.

        Indices are by the table's axis that they are for, and broadcast to the shape. A negative
        one counts back from the end, or else is out of range.
        """
        self.shape, self._axes, self._indices = shape, axes, indices
        self._counts_back = counts_back

    @staticmethod
    def of_slices(table: Shape, indices: Tensor, axis: int) -> _Lookup:
        before, after = range(axis), range(axis + 1, len(table))
        shape = (*table[:axis], *indices.shape, *table[axis + 1 :])
        axes = [*before, *[None] * indices.rank, *after]
        return _Lookup(shape, axes, {axis: _trailed(indices, len(after))})

    @staticmethod
    def of_elements(table: Shape, indices: Tensor, axis: int) -> _Lookup:
        axis = element_axis(table, indices.shape, axis)
        axes = [None if own == axis else own for own in range(len(table))]
        return _Lookup(indices.shape, axes, {axis: indices})

    @staticmethod
    def of_tuples(table: Shape, indices: Tensor, batch_axes: int) -> _Lookup:
        picked = tuple_axes(table, indices.shape, batch_axes)
        after = range(picked.stop, len(table))
        axes = [*range(batch_axes), *[None] * (indices.rank - 1 - batch_axes), *after]
        columns = {
            axis: indices.view(
                indices.shape[:-1], indices.strides[:-1], number * indices.strides[-1]
            )
            for number, axis in enumerate(picked)
        }
        shape = indices.shape[:-1] + table[picked.stop :]
        return _Lookup(shape, axes, {a: _trailed(x, len(after)) for a, x in columns.items()})

    def view(self, table: Tensor) -> Tensor:
        return table.view(self.shape, [0 if a is None else table.strides[a] for a in self._axes])

    def order(self, table: Tensor) -> list[int] | None:
        """Return a layout for the items in which walking them follows the table's memory."""
        picked = min((abs(table.strides[axis]) for axis in self._indices), default=0)
        strides = [picked if a is None else abs(table.strides[a]) for a in self._axes]
        return None if 0 in strides else sorted(range(len(strides)), key=lambda a: -strides[a])

    def picks(self, b: PlanBuilder, table: Tensor) -> tuple[list[Picks], list[Call]]:
        """Return what a kernel takes, and the calls after it that name an index out of range."""
        picks, checks = [], []
        for axis, indices in self._indices.items():
            size, found = table.shape[axis], Tensor.empty((2,), INT64)
            wrap, spread = size * self._counts_back, indices.broadcast_to(self.shape)
            picks.append(Picks(spread, size, wrap, table.strides[axis], found))
            if indices.is_constant:
                _check_constant(indices, -wrap, size)
            else:
                b.index_checks.append(IndexCheck(b.origin, size, found, _COMPLAINT, -wrap))
                checks.append(name_bad_index(b.setup, indices, picks[-1]))
        return picks, checks

    @property
    def indices(self) -> list[Tensor]:
        return list(self._indices.values())[:1]

    @property
    def most_meetings(self) -> int:
        """How many items can have the same place."""
        return math.prod(n for n, axis in zip(self.shape, self._axes, strict=True) if axis is None)


@lowering("Gather", dtypes=NUMBERS)
def gather_slices(
    b: PlanBuilder, x: Planned, indices: Planned, *, axis: int = 0
) -> Unwritten | Tensor:
    table, given, axis = b.tensor(x), b.tensor(indices), resolve_axis(axis, len(x.shape))
    lookup = _Lookup.of_slices(table.shape, given, axis)
    if given.is_constant and given.size:
        _check_constant(given, -table.shape[axis], table.shape[axis])
        picks = (given.contents().ravel() % table.shape[axis]).tolist()
        step = picks[1] - picks[0] if len(picks) > 1 else 1
        if step and picks == list(range(picks[0], picks[-1] + step, step)):
            return b.reshape(table.slice(axis, picks[0], len(picks), step), lookup.shape)
        if table.dtype == FLOAT32:
            picked = resample(b, table, {axis: Taps.picking(picks)})
            return picked if given.rank == 1 else b.reshape(picked.written(), lookup.shape)
    return _gathered(b, table, lookup)


@lowering("GatherElements", dtypes=NUMBERS)
def gather_elements(b: PlanBuilder, x: Planned, indices: Planned, *, axis: int = 0) -> Tensor:
    return _gathered(b, b.tensor(x), _Lookup.of_elements(x.shape, b.tensor(indices), axis))


@lowering("GatherND", dtypes=NUMBERS)
def gather_nd(b: PlanBuilder, x: Planned, indices: Planned, *, batch_dims: int = 0) -> Tensor:
    return _gathered(b, b.tensor(x), _Lookup.of_tuples(x.shape, b.tensor(indices), batch_dims))


def _has_kernel(node: ir.Node) -> bool:
    reduction = attributes(node).get("reduction", "none")
    return reduction == "none" or (reduction in _FUNCTIONS and node.outputs[0].dtype in WORDS)


@lowering("Scatter", "ScatterElements", dtypes=NUMBERS, condition=_has_kernel)
def scatter_elements(
    b: PlanBuilder,
    x: Planned,
    indices: Planned,
    updates: Planned,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    check_updates(updates.shape, indices.shape)
    return _scattered(
        b, x, _Lookup.of_elements(x.shape, b.tensor(indices), axis), updates, reduction
    )


@lowering("ScatterND", dtypes=NUMBERS, condition=_has_kernel)
def scatter_nd(
    b: PlanBuilder, x: Planned, indices: Planned, updates: Planned, *, reduction: str = "none"
) -> Tensor:
    lookup = _Lookup.of_tuples(x.shape, b.tensor(indices), 0)
    check_updates(updates.shape, lookup.shape)
    return _scattered(b, x, lookup, updates, reduction)


@lowering("MaxUnpool")
def max_unpool(
    b: PlanBuilder,
    x: Planned,
    indices: Planned,
    output_shape: Static | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window = Window.checked(kernel_shape, strides)
    shape = unpooled_shape(x.shape, indices.shape, output_shape, window, pads)
    lookup = _Lookup(x.shape, [None] * len(x.shape), {0: b.tensor(indices)}, counts_back=False)
    zeros = b.scalar(0).broadcast_to((math.prod(shape),))
    return b.reshape(_scattered(b, zeros, lookup, x, "none"), shape)


def _gathered(b: PlanBuilder, table: Tensor, lookup: _Lookup) -> Tensor:
    out = Tensor.empty(
        lookup.shape, table.dtype, None if b.origin.is_final else lookup.order(table)
    )
    picks, checks = lookup.picks(b, table)
    call = gather(b.setup, lookup.view(table), picks, out)
    return b.emit("gather", [out, *lookup.indices], Formula().over(out), call, *checks)


def _scattered(
    b: PlanBuilder, x: Planned, lookup: _Lookup, updates: Planned, reduction: str
) -> Tensor:
    dtype = working_type(x.dtype)
    is_long_sum = (
        reduction == "add" and dtype == FLOAT32 and lookup.most_meetings > LONGEST_PLAIN_RUN
    )
    table = b.copy(b.tensor(x), Tensor.empty(x.shape, FLOAT64 if is_long_sum else dtype))
    items = b.tensor(updates)
    if items.dtype != table.dtype or is_channels_last(items):
        items = b.copy(items, Tensor.empty(items.shape, table.dtype))
    picks, checks = lookup.picks(b, table)
    call = scatter(b.setup, lookup.view(table), picks, items, _FUNCTIONS[reduction])
    b.emit("scatter", [items, *lookup.indices], Formula().over(table), call, *checks)
    return b.copy(table, Tensor.empty(x.shape, dtype)) if is_long_sum else table


def _trailed(indices: Tensor, axes: int) -> Tensor:
    return indices.view(indices.shape + (1,) * axes, indices.strides + (0,) * axes)


def _check_constant(indices: Tensor, lowest: int, size: int) -> None:
    known = indices.unbroadcast().contents() if indices.size else np.empty(0)
    if (bad := known[(known < lowest) | (known >= size)]).size:
        raise ShapeError(_COMPLAINT.format(lowest=lowest, highest=size - 1, index=bad[0]))
