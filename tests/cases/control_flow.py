"""If and Loop."""

import numpy as np
from onnx import TensorProto as T

from convolt.testing import ints
from tests.cases.building import case, free, inside_if, nested, scalar, softmax64
from tests.support.graphs import Case, Graph


def loop_over_boxes(count: int) -> Case:
    g = Graph()
    data = g.random(count, 4)
    boxes = free(g, data, 0)
    body = nested(
        g,
        lambda: [g.op("Identity", "go"), g.op("Mul", g.op("Gather", boxes, "i"), scalar(2))],
        [("i", T.INT64, []), ("go", T.BOOL, [])],
        [(T.BOOL, []), (T.FLOAT, [4])],
    )
    trips = g.op("Gather", g.op("Shape", boxes), scalar(0, np.int64))
    rows = g.op("Loop", trips, scalar(True, bool), body=body)
    return g.done(
        rows, g.op("Slice", rows, ints(0), ints(2), ints(1)), expected=[2 * data, 2 * data[:, :2]]
    )


@case
def loop_reads_outer_scope() -> Case:
    return loop_over_boxes(3)


@case
def loop_of_no_iterations() -> Case:
    """The scan output is [0, 4], not [0]: what follows slices its second axis."""
    return loop_over_boxes(0)


def squeeze_if_one(size: int, *axes: int) -> Case:
    g = Graph(13)
    data, w = g.random(2, size, 24), g.weight(24, 5)
    x = free(g, data, *axes)
    is_one = g.op("Equal", g.op("Gather", g.op("Shape", x), ints(1)), ints(1))
    then, other = (
        nested(g, lambda: [g.op("Squeeze", x, ints(1))]),
        nested(g, lambda: [g.op("Identity", x)]),
    )
    y = g.op("Softmax", g.op("MatMul", g.op("If", is_one, then_branch=then, else_branch=other), w))
    return g.done(y, expected=[softmax64((data[:, 0] if size == 1 else data).astype(float) @ w)])


@case
def if_squeezes_a_free_axis() -> Case:
    """PyTorch's squeeze(1): the branches differ in rank."""
    return squeeze_if_one(1, 1)


@case
def if_leaves_a_free_axis() -> Case:
    return squeeze_if_one(3, 1)


@case
def clip_and_reduce_inside_if() -> Case:
    """Old opsets' attributes must hold inside a branch as well."""
    g = Graph(10)
    data = g.random(2, 3, 5, 7) * 5
    x = g.feed(data)
    y = inside_if(g, lambda: g.op("Softmax", g.op("Clip", x, min=0.0, max=6.0)))
    return g.done(
        y, expected=[softmax64(data.clip(0, 6).reshape(2, -1).astype(float)).reshape(data.shape)]
    )


@case
def squeeze_unsorted_axes_of_a_constant() -> Case:
    """The axes of Squeeze and Unsqueeze may come in any order."""
    g = Graph(11)
    data = g.random(3, 4)
    ys = (
        g.op("Unsqueeze", data, axes=(2, 0)),
        g.op("Unsqueeze", data, axes=(-2, -1)),
        g.op("Squeeze", data[None, :, None], axes=(2, 0)),
    )
    x = g.feed(scalar(0))
    return g.done(
        *(g.op("Add", y, x) for y in ys),
        expected=[data[None, :, None], data[..., None, None], data],
    )
