"""GridSample, RoiAlign and MaxRoiPool."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from convolt.codegen import INT64
from convolt.errors import ShapeError
from convolt.geometry.grid import GridSampling, region_shape, sampled_shape
from convolt.graph.nodes import attributes
from convolt.kernels.detection.grid_sample import grid_sample
from convolt.kernels.detection.roi_align import RoiPooling, find_bad_box, roi_align
from convolt.kernels.detection.roi_pool import max_roi_pool
from convolt.kernels.epilogue.mapped import Formula, Mapped
from convolt.limits import LARGEST_WINDOW, check_limit
from convolt.lower.registry import Condition, has_one_output, lowering
from convolt.plan.builder import IndexCheck, PlanBuilder
from convolt.plan.values import Planned, Unwritten, last_channels
from convolt.runtime import Call, Tensor

_HIGHEST_RANK = 5  # the taps are unrolled
_BOX_COMPLAINTS = "a batch index must be in [0, {highest}], got {index}", "rois must be finite"


def _chooses_among(**choices: tuple[str, ...]) -> Condition:
    """Leave any other value to the host operator, which refuses it at load."""
    return lambda node: (
        has_one_output(node)
        and all(
            value in choices[name] for name, value in attributes(node).items() if name in choices
        )
    )


_has_grid_modes = _chooses_among(
    mode=("linear", "nearest", "cubic", "bilinear", "bicubic"),
    padding_mode=("zeros", "border", "reflection"),
)
_has_roi_modes = _chooses_among(
    mode=("avg", "max"), coordinate_transformation_mode=("half_pixel", "output_half_pixel")
)


def _suits_grid_kernel(node: ir.Node) -> bool:
    ranks = [len(x.shape) for x in node.inputs if x is not None and x.shape is not None]
    is_double = any(x is not None and x.dtype == ir.DataType.DOUBLE for x in node.inputs)
    return _has_grid_modes(node) and not is_double and max(ranks, default=0) <= _HIGHEST_RANK


@lowering("GridSample", condition=_suits_grid_kernel)
def grid_sample_(
    b: PlanBuilder,
    x: Planned,
    grid: Planned,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Unwritten:
    batch, channels, *sizes = shape = sampled_shape(x.shape, grid.shape)
    check_limit("the rank", len(shape), _HIGHEST_RANK)
    sampling, count = GridSampling.of(mode, padding_mode, align_corners), math.prod(sizes)

    def write(out: Mapped) -> Tensor:
        if not out.tensor.size:
            return out.tensor
        image = last_channels(b.floats(x, adjacent=1))
        places = b.reshape(b.floats(grid), (batch, count, len(sizes)))
        rows = out.viewed(lambda t: b.reshape(last_channels(t), (batch, count, channels)))
        call = grid_sample(b.setup, sampling, image, places, rows)
        flops = 2 * out.tensor.size * len(sampling.steps) ** len(sizes)
        return b.emit("grid sample", [x, grid], out, call, flops=flops)

    return Unwritten(b.new_image(shape), write)


@lowering("RoiAlign", since=16, condition=_has_roi_modes)
def roi_align_(
    b: PlanBuilder,
    x: Planned,
    boxes: Planned,
    images: Planned,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Unwritten:
    shape = region_shape(x.shape, boxes.shape, images.shape, (output_height, output_width))
    is_centred = coordinate_transformation_mode == "half_pixel"
    pooling = RoiPooling(mode == "max", is_centred, max(0, sampling_ratio))
    check_limit("the number of samples in a bin", pooling.ratio**2, LARGEST_WINDOW)

    def write(out: Mapped) -> Tensor:
        if not shape[0]:
            return out.tensor
        image, corners, numbers = b.floats(x, adjacent=1), b.floats(boxes), b.tensor(images)
        pooled, scale = out.viewed(last_channels), b.scalar(spatial_scale)
        calls = [
            _box_check(b, corners, numbers, x.shape[0]),
            roi_align(b.setup, pooling, last_channels(image), corners, numbers, scale, pooled),
        ]
        flops = 8 * out.tensor.size * (pooling.ratio or 1) ** 2
        return b.emit("roi align", [x, boxes], out, *calls, flops=flops)

    return Unwritten(b.new_image(shape), write)


@lowering("RoiAlign", before=16, condition=_has_roi_modes)
def roi_align_unshifted(
    b: PlanBuilder,
    *inputs: Planned,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Unwritten:
    return roi_align_(
        b,
        *inputs,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@lowering("MaxRoiPool")
def max_roi_pool_(
    b: PlanBuilder,
    x: Planned,
    regions: Planned,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    if len(regions.shape) != 2 or regions.shape[1] != 5:
        raise ShapeError(
            f"rois must have shape {[*regions.shape[:1], 5]}, got {list(regions.shape)}"
        )
    count, table = regions.shape[0], b.floats(regions)
    out = b.new_image(region_shape(x.shape, (count, 4), (count,), pooled_shape))
    if not count:
        return out
    image, corners = last_channels(b.floats(x, adjacent=1)), table.slice(1, 1, 4)
    numbers = b.copy(table.view((count,), table.strides[:1]), Tensor.empty((count,), INT64))
    calls = [
        _box_check(b, corners, numbers, x.shape[0]),
        max_roi_pool(b.setup, image, corners, numbers, b.scalar(spatial_scale), last_channels(out)),
    ]
    return b.emit("max roi pool", [x, regions], Formula().over(out), *calls)


def _box_check(b: PlanBuilder, boxes: Tensor, images: Tensor, batch: int) -> Call:
    found = Tensor.empty((2,), INT64), Tensor.empty((2,), INT64)
    b.index_checks += [
        IndexCheck(b.origin, batch, finding, complaint)
        for finding, complaint in zip(found, _BOX_COMPLAINTS, strict=True)
    ]
    return find_bad_box(b.setup, boxes, images, batch, found)
