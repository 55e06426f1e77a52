"""Operators that are composed of other operators' kernels, at sizes past a vector and a band."""

import numpy as np
import pytest

from convolt.testing import floats, ints
from tests.support.graphs import Graph


def deformable(g, side, groups, offset_groups, *, is_masked):
    counts = (side, (side + 1) // 2)
    inputs = [g.last(g.input(2, 36, side, side)), g.weight(6, 36 // groups, 3, 2)]
    inputs.append(g.feed(3 * g.random(2, 12 * offset_groups, *counts)))
    if is_masked:
        inputs += [g.random(6), g.input(2, 6 * offset_groups, *counts)]
    options = {"pads": (1, 2, 1, 0), "strides": (1, 2), "dilations": (1, 2)}
    return g.op("DeformConv", *inputs, group=groups, offset_group=offset_groups, **options)


def regions(g):
    corners = np.sort(g.rng.uniform(-9, 50, (30, 2, 2)), 1).reshape(30, 4)
    return g.feed(np.float32(np.insert(corners, 0, np.arange(30) % 2, 1)))


CASES = {
    "deformable, in bands": lambda g: deformable(g, 100, 1, 1, is_masked=False),
    "deformable, in groups": lambda g: deformable(g, 7, 2, 3, is_masked=True),
    "roi pool": lambda g: g.op(
        "MaxRoiPool", g.input(2, 19, 17, 20), regions(g), pooled_shape=(3, 4), spatial_scale=0.5
    ),
    "affine grid": lambda g: g.op("AffineGrid", g.input(2, 2, 3), ints(2, 1, 5, 19)),
    "affine volume": lambda g: g.op("AffineGrid", g.input(2, 3, 4), ints(2, 1, 3, 4, 7)),
    "triangle": lambda g: g.op("Trilu", g.last(g.input(2, 3, 21, 37)), np.array(-2)),
    "one-hot": lambda g: g.op(
        "OneHot", g.feed(g.rng.integers(-25, 25, (3, 19))), np.array(21), floats(2, 5), axis=1
    ),
    "hardmax": lambda g: g.op("Hardmax", g.last(g.input(2, 19, 3, 5)), axis=1),
    "lp pool": lambda g: g.op("LpPool", g.input(1, 19, 6, 7), kernel_shape=(2, 3), p=1),
    "standardised": lambda g: g.op("MeanVarianceNormalization", g.input(2, 19, 6, 7)),
    "col2im": lambda g: g.op("Col2Im", g.input(2, 18, 76), ints(9, 21), ints(2, 3), strides=(2, 1)),
    "short rows": lambda g: g.op("ReduceMax", g.input(3, 35, 21), ints(2)),
    "columns": lambda g: g.op("Concat", g.input(35, 1), g.input(35, 1), axis=1),
}


@pytest.mark.parametrize("name", CASES)
def test_in_kernels_as_in_onnxruntime(name):
    g = Graph(21)
    g.check(CASES[name](g))
