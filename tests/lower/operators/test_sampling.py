"""The kernels of GridSample and RoiAlign, against ONNX Runtime and the host operators."""

import itertools

import numpy as np
import pytest

from convolt import InputError, LimitError, ShapeError
from convolt.host.detection import roi_align
from convolt.host.sampling import grid_sample
from convolt.testing import ints
from tests.support.graphs import Graph

GRID_MODES = [
    {"mode": mode, "padding_mode": padding, "align_corners": aligns}
    for mode, padding, aligns in itertools.product(
        ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    )
]
ROI_MODES = [
    {"mode": mode, "coordinate_transformation_mode": coordinates, "sampling_ratio": ratio}
    for mode, coordinates, ratio in itertools.product(
        ("avg", "max"), ("half_pixel", "output_half_pixel"), (0, 2)
    )
]
BINS = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}


def named(modes):
    return "-".join(map(str, modes.values()))


def run(kind, *inputs, **attributes):
    g = Graph(20)
    session = g.session(g.op(kind, *map(g.feed, inputs), **attributes), threads=2)
    assert all(step.native for step in session.trace(g.feeds).steps)
    return session.run(None, g.feeds)[0]


def random_boxes(rng, count):
    """Some are reversed, and some reach far outside an image of 9 by 13 pixels."""
    return rng.uniform(-20, 45, (count, 4)).astype(np.float32)


@pytest.mark.parametrize("modes", GRID_MODES, ids=named)
def test_grid_sample_agrees_with_the_host_on_any_place(rng, modes):
    x = rng.standard_normal((2, 19, 5, 7), np.float32)
    x[0, 3, 0, 0] = np.inf  # where a clamped index would read
    grid = rng.uniform(-3, 3, (2, 9, 6, 2)).astype(np.float32)
    awkward = [np.nan, np.inf, -np.inf, 3e38, -1e9, 12345.678, 1, -1, 0]
    grid[:, :, 0, 0] = grid[:, :, 1, 1] = grid[:, :, 2, 0] = grid[:, :, 2, 1] = awkward
    with np.errstate(all="ignore"):
        expected = grid_sample(x, grid, **modes)
    np.testing.assert_allclose(run("GridSample", x, grid, **modes), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("image", "places"), [((2, 37, 6, 5), (3, 11)), ((1, 2, 3, 4, 5), (2, 3, 4))]
)
def test_grid_sample_with_an_epilogue(target, rng, image, places):
    g = Graph(20)
    grid = rng.uniform(-1.2, 1.2, (image[0], *places, len(places))).astype(np.float32)
    y = g.op("GridSample", g.input(*image), g.feed(grid))
    algorithms = g.check(g.op("Mul", y, g.input(image[0], 1, *places)))
    assert "grid sample" in algorithms
    assert "elementwise" not in algorithms


def test_grid_sample_reads_a_flipped_view(rng):
    g = Graph(20)
    x = g.op("Slice", g.last(g.input(1, 8, 5, 6)), ints(-1), ints(-99), ints(2), ints(-1))
    g.check(g.op("GridSample", x, g.input(1, 4, 5, 2)))


@pytest.mark.parametrize("modes", ROI_MODES, ids=named)
def test_roi_align_agrees_with_the_host(rng, modes):
    x = rng.standard_normal((2, 19, 9, 13), np.float32) - 1
    boxes, images = random_boxes(rng, 60), rng.integers(0, 2, 60)
    boxes[:3] = [[4, 4, 4, 4], [-900, -700, 800, 600], [-900, 2, -800, 9]]
    expected = roi_align(x, boxes, images, **modes, **BINS)
    actual = run("RoiAlign", x, boxes, images, **modes, **BINS)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align_with_an_epilogue(target, rng, opset):
    g = Graph(opset)
    boxes = np.sort(random_boxes(rng, 9).reshape(-1, 2, 2), 1).reshape(-1, 4)
    y = g.op("RoiAlign", g.input(2, 37, 9, 13), g.feed(boxes), rng.integers(0, 2, 9), **BINS)
    algorithms = g.check(g.op("Relu", y))
    assert "roi align" in algorithms
    assert "elementwise" not in algorithms


@pytest.mark.parametrize("modes", ROI_MODES, ids=named)
def test_huge_boxes_see_next_to_nothing(modes):
    far = np.array([1e9, 3e38], np.float32)[:, None]
    boxes = np.concatenate([far * [-1, -1, 1.1, 1.1], far * [0.5, 0.5, 1, 1]], dtype=np.float32)
    x = np.full((1, 2, 9, 13), -1, np.float32)
    pooled = run(
        "RoiAlign", x, boxes, np.zeros(4, np.int64), **modes, **BINS | {"spatial_scale": 1.0}
    )
    np.testing.assert_allclose(pooled, 0, atol=1e-6)


def test_a_bin_of_many_samples_does_not_drift():
    x, box = np.full((1, 1, 700, 700), np.float32(0.7)), np.array([[0, 0, 700, 700]], np.float32)
    np.testing.assert_allclose(run("RoiAlign", x, box, ints(0)), x[..., :1, :1], rtol=1e-6)


@pytest.mark.parametrize(
    ("corner", "image", "ratio", "error", "cause"),
    [
        (1, 2, 0, InputError, r"batch index must be in \[0, 1\], got 2"),
        (1, -(2**40), 0, InputError, f"got -{2**40}"),
        (np.nan, 0, 0, InputError, "must be finite"),
        (-np.inf, 0, 0, InputError, "must be finite"),
        (1, 0, 2**20, LimitError, "samples in a bin"),
    ],
)
def test_roi_align_names_what_is_wrong(rng, corner, image, ratio, error, cause):
    boxes = random_boxes(rng, 3)
    boxes[1, 3] = corner
    x = np.ones((2, 3, 4, 5), np.float32)
    with pytest.raises(error, match=cause):
        run("RoiAlign", x, boxes, ints(0, image, 1), sampling_ratio=ratio)


def test_an_image_without_pixels_is_refused():
    g = Graph(20)
    y = g.op("GridSample", g.input(1, 2, 0, 3), g.input(1, 2, 2, 2))
    g.inputs[0].type.tensor_type.shape.dim[2].dim_param = "height"
    with pytest.raises(ShapeError, match="no pixels"):
        g.session(y).run(None, g.feeds)
