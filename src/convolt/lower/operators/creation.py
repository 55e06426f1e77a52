"""Operators whose result is a function of its coordinates: masks, one-hot rows and grids."""

from __future__ import annotations

import numpy as np

from convolt.codegen import FLOAT32
from convolt.geometry.creation import (
    affine_grid_shape,
    grid_places,
    kept_diagonals,
    one_hot_shape,
)
from convolt.graph.nodes import NUMBERS, WORDS
from convolt.host.arrays import along, scalar
from convolt.kernels.epilogue.mapped import Apply, Formula, working_type
from convolt.limits import check_memory
from convolt.lower.registry import lowering
from convolt.plan.builder import PlanBuilder
from convolt.plan.values import Planned, Static
from convolt.runtime import Tensor

# Of an index, the positions counted from the front and from the end, and the two values.
_ONE_HOT = (
    Apply("Cast", (0,), (("to", "int64"),)),
    Apply("Equal", (1, -1)),
    Apply("Equal", (1, -2)),
    Apply("Or", (2, 3)),
    Apply("Where", (4, -4, -3)),
)


@lowering("Trilu", dtypes=NUMBERS)
def triangle(b: PlanBuilder, x: Planned, k: Static | None = None, *, upper: int = 1) -> Tensor:
    diagonals = kept_diagonals(x.shape, 0 if k is None else scalar("k", k), is_upper=bool(upper))
    is_dropped = b.tensor(~diagonals).view(x.shape[-2:], (-1, 1), x.shape[-2])
    dtype = working_type(x.dtype)
    formula = Formula().then("Replace", is_dropped, b.tensor(np.zeros((), dtype)))
    return b.map([b.tensor(x)], formula.over(Tensor.empty(x.shape, dtype)))


@lowering("OneHot", dtypes=WORDS)
def one_hot(
    b: PlanBuilder, indices: Planned, depth: Static, values: Planned, *, axis: int = -1
) -> Tensor:
    shape, axis = one_hot_shape(indices.shape, int(scalar("depth", depth)), values.shape, axis)
    check_memory("the positions", 16 * shape[axis])
    positions = along(np.arange(shape[axis]), axis, len(shape))
    off, on = (b.tensor(values).slice(0, number, 1) for number in range(2))
    formula = Formula(_ONE_HOT, (b.tensor(positions), b.tensor(positions - shape[axis]), off, on))
    out = Tensor.empty(shape, working_type(values.dtype))
    return b.map([b.tensor(indices).with_axis(axis)], formula.over(out))


@lowering("AffineGrid")
def affine_grid(b: PlanBuilder, theta: Planned, size: Static, *, align_corners: int = 0) -> Tensor:
    batch, *sizes, rank = shape = affine_grid_shape(theta.shape, size)
    check_memory("the places", FLOAT32.itemsize * sum(sizes))
    # Each column is repeated along a whole row, so that vectors run on past a pixel's few values.
    row = (batch, *[1] * (rank - 1), *shape[-2:])
    matrix = b.reshape(theta, (batch, *[1] * rank, rank, rank + 1)).move_axis(-1, 0)
    columns = b.copy(matrix, Tensor.empty((rank + 1, *row)))
    *factors, grid = (b.reshape(columns.slice(0, number, 1), row) for number in range(rank + 1))
    for axis, factor in zip(reversed(range(rank)), factors, strict=True):
        places = along(grid_places(sizes[axis], FLOAT32, bool(align_corners)), axis, rank + 1)
        out = Tensor.empty((batch, *[1] * axis, *shape[1 + axis :]))
        grid = b.map([factor], Formula().then("MulAdd", b.tensor(places), grid).over(out))
    return grid
