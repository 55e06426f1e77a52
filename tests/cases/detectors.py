"""What detectors do after their backbone, also when they find nothing."""

from typing import Any

import numpy as np

from convolt.testing import floats, ints
from tests.cases.building import F32, I64, case, real, sample_linear, scalar, several
from tests.support.graphs import Case, Graph


def greedy(
    boxes: np.ndarray, scores: np.ndarray, overlap: float, least: float = -np.inf
) -> np.ndarray:
    low, high = (
        np.minimum(boxes[..., :2], boxes[..., 2:]).astype(float),
        np.maximum(boxes[..., :2], boxes[..., 2:]).astype(float),
    )
    rows = []
    for n, c in np.ndindex(scores.shape[:2]):
        kept: list[int] = []
        for i in np.argsort(-scores[n, c], kind="stable"):
            shared = np.clip(
                np.minimum(high[n, i], high[n, kept]) - np.maximum(low[n, i], low[n, kept]), 0, None
            ).prod(-1)
            areas = (high[n] - low[n]).prod(-1)
            if (
                scores[n, c, i] > least
                and not (shared > overlap * (areas[i] + areas[kept] - shared)).any()
            ):
                kept.append(i)
        rows += [(n, c, i) for i in kept]
    return np.array(rows).reshape(-1, 3)


@case
def nms_overlap_equal_to_threshold() -> Case:
    """Overlaps of exactly 0 and 1/2 do not suppress at those thresholds."""
    g = Graph()
    boxes, scores = (
        floats(0, 0, 2, 2, 0, 0, 2, 1, 0, 2, 2, 4, 9, 9, 8, 8).reshape(1, 4, 4),
        floats(4, 3, 2, 1).reshape(1, 1, 4),
    )
    fed = g.feed(boxes), g.feed(scores)
    ys = [real(g, g.op("NonMaxSuppression", *fed, ints(9), floats(t))) for t in (0, 0.5)]
    return g.done(*ys, expected=[greedy(boxes, scores, t) for t in (0, 0.5)])


@case
def nms_batch_ties_flipped_negative() -> Case:
    """Two images, tied and negative scores, corners in any order, and no limit on the count."""
    g = Graph()
    boxes, scores = (
        g.rng.integers(0, 30, (2, 90, 4)).astype(F32),
        g.rng.integers(-4, 4, (2, 3, 90)).astype(F32),
    )
    fed = g.feed(boxes), g.feed(scores), ints(I64.max), floats(0.25)
    ys = [
        g.op("NonMaxSuppression", *fed),
        g.op("NonMaxSuppression", *fed, scalar(1)),
        g.op("NonMaxSuppression", *fed, scalar(9)),
    ]
    return g.done(
        *(real(g, y) for y in ys),
        expected=[greedy(boxes, scores, 0.25, t) for t in (-np.inf, 1, 9)],
    )


def passing(g: Graph, scores: str) -> str:
    """The indices of the scores above 5, as exporters spell a threshold."""
    return g.op("Squeeze", g.op("NonZero", g.op("Greater", scores, scalar(5))), ints(0))


@case
def topk_of_no_candidates() -> Case:
    """k = min(100, candidates) is 0 when nothing passes the threshold."""
    g = Graph()
    scores = g.input(50)
    left = g.op("Gather", scores, passing(g, scores))
    values, _ = several(g, 2, "TopK", left, g.op("Min", g.op("Shape", left), ints(100)))
    return g.done(values, expected=[np.zeros(0)])


@case
def no_detections_through_mask_head() -> Case:
    """No box survives, and RoiAlign, convolutions and a classifier see a batch of 0."""
    g = Graph(16)
    picks = passing(g, g.input(50))
    boxes = g.op("Gather", g.input(50, 4), picks)
    crops = g.op(
        "RoiAlign",
        g.input(1, 24, 15, 17),
        boxes,
        g.op("Mul", picks, ints(0)),
        output_height=7,
        output_width=7,
    )
    deep = g.op("Relu", g.conv(crops, 24, 24, 3, 3, pads=(1,) * 4))
    masks = g.op("Sigmoid", g.op("ConvTranspose", deep, g.weight(24, 3, 2, 2), strides=(2, 2)))
    big = g.resize(masks, "linear", "half_pixel", scales=(1, 1, 2, 2))
    classes = g.op(
        "Softmax", g.op("Gemm", g.op("Flatten", g.op("GlobalAveragePool", deep)), g.weight(24, 5))
    )
    best = real(g, g.op("ArgMax", classes, axis=1, keepdims=0))
    widest = g.op("ReduceMax", boxes, axes=(1,), keepdims=0)
    return g.done(
        big, classes, best, widest, expected=[np.zeros(s) for s in ((0, 3, 28, 28), (0, 5), 0, 0)]
    )


@case
def no_detections_reshaped() -> Case:
    """Reshape of [0, 12] with -1, then Split and Concat."""
    g = Graph(16)
    rows = g.op("Gather", g.input(50, 12), passing(g, g.input(50)))
    flat = g.op("Reshape", rows, ints(-1, 4))
    halves = several(g, 2, "Split", flat, axis=1)
    joined = g.op("Concat", g.op("Concat", *halves[::-1], axis=1), np.ones((1, 4), F32), axis=0)
    return g.done(
        flat,
        joined,
        g.op("ReduceSum", flat, ints(0)),
        expected=[np.zeros((0, 4)), np.ones((1, 4)), np.zeros((1, 4))],
    )


def roi_align(opset: int, shift: float, **attrs: Any) -> Case:
    g = Graph(opset)
    data, boxes = g.random(2, 3, 15, 17), floats(2.5, 3, 20, 21.5, 6, 2, 13, 9).reshape(2, 4)
    y = g.op(
        "RoiAlign",
        g.feed(data),
        g.feed(boxes),
        ints(1, 0),
        output_height=3,
        output_width=3,
        sampling_ratio=2,
        spatial_scale=0.5,
        **attrs,
    )
    steps, crops = (np.arange(6) + 0.5) / 6, []
    for image, (x0, y0, x1, y1) in zip((1, 0), boxes.astype(float) / 2 - shift, strict=True):
        samples = sample_linear(
            data[image : image + 1], y0 + steps * (y1 - y0), x0 + steps * (x1 - x0)
        )
        crops.append(samples.reshape(3, 3, 2, 3, 2).mean((2, 4)))
    return g.done(y, expected=[np.stack(crops)])


@case
def roi_align_half_pixel() -> Case:
    return roi_align(16, 0.5)


@case
def roi_align_output_half_pixel() -> Case:
    return roi_align(16, 0, coordinate_transformation_mode="output_half_pixel")


@case
def roi_align_opset10() -> Case:
    """Before opset 16 there is no attribute, and no shift by half a pixel."""
    return roi_align(10, 0)


def grid_sample(opset: int, mode: str, padding: str) -> Case:
    g = Graph(opset)
    data, grid = g.random(1, 2, 7, 9), g.rng.uniform(-1.4, 1.4, (1, 5, 6, 2)).astype(F32)
    y = g.op("GridSample", g.feed(data), g.feed(grid), mode=mode, padding_mode=padding)

    def taps(unit: np.ndarray, size: int) -> np.ndarray:
        spots = np.arange(-8, size + 8)
        d = np.abs(((unit.astype(float) + 1) * size - 1)[..., None] / 2 - spots)
        cubic = np.where(
            d <= 1,
            (1.25 * d - 2.25) * d * d + 1,
            np.where(d < 2, -0.75 * (((d - 5) * d + 8) * d - 4), 0),
        )
        weights = cubic if "cubic" in mode else np.clip(1 - d, 0, None)
        source = {
            "zeros": spots,
            "border": spots.clip(0, size - 1),
            "reflection": np.pad(np.arange(size), 8, "symmetric"),
        }[padding]
        return weights @ (source[:, None] == np.arange(size))

    return g.done(
        y,
        expected=[
            np.einsum("ncyx,nhwy,nhwx->nchw", data, taps(grid[..., 1], 7), taps(grid[..., 0], 9))
        ],
    )


@case
def grid_sample_linear_reflection() -> Case:
    return grid_sample(20, "linear", "reflection")


@case
def grid_sample_opset16_bilinear() -> Case:
    return grid_sample(16, "bilinear", "zeros")


@case
def scatter_nd_deep_negative_repeated() -> Case:
    """Index pairs in a list of rank 3, some negative; with add, repeats accumulate."""
    g = Graph()
    data, updates = g.random(5, 6, 3), g.random(2, 2, 3)
    once, twice = (
        ints(0, 1, -1, -2, 3, 0, 2, -6).reshape(2, 2, 2),
        ints(4, 1, -1, 1, 4, -5, 0, 0).reshape(2, 2, 2),
    )
    put, added = data.copy(), data.astype(float)
    put[once[..., 0], once[..., 1]] = updates
    np.add.at(added, (twice[..., 0], twice[..., 1]), updates)
    x = g.feed(data)
    return g.done(
        g.op("ScatterND", x, g.feed(once), updates),
        g.op("ScatterND", x, g.feed(twice), updates, reduction="add"),
        g.op("Neg", x),
        expected=[put, added, -data],
    )


def cumulative(axis: np.ndarray) -> Case:
    g = Graph()
    data = g.random(2, 5, 7)
    return g.done(g.op("CumSum", g.feed(data), axis), expected=[np.cumsum(data.astype(float), 1)])


@case
def cumsum_axis_scalar() -> Case:
    return cumulative(scalar(1, np.int64))


@case
def cumsum_axis_in_a_vector() -> Case:
    """Converters write the axis as [1]. The spec asks for a scalar, but engines accept both."""
    return cumulative(ints(1))
