"""Operators that detectors end in, which `onnx.reference` runs as Python loops over elements.

A class's name says which operator it replaces.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_scatternd

from convolt.codegen import current_target
from convolt.errors import ShapeError
from convolt.kernels.suppression import suppress
from convolt.runtime import Program, Tensor, Workspace


class GatherND(OpRun):
    def _run(self, data: Any, indices: Any, batch_dims: int = 0) -> tuple[Any, ...]:
        *places, depth = indices.shape
        if data.shape[:batch_dims] != indices.shape[:batch_dims]:
            raise ShapeError(f"the batches of {data.shape} and {indices.shape} differ")
        batches = np.indices(places, sparse=True)[:batch_dims]
        picked = data[(*batches, *np.moveaxis(indices, -1, 0))]
        shape = (*places, *data.shape[batch_dims + depth :])
        return (np.broadcast_to(np.asarray(picked, data.dtype), shape).copy(),)


class ScatterND(op_scatternd.ScatterND):
    def _run(self, data: Any, indices: Any, updates: Any, reduction: str | None = None) -> Any:
        wanted = (*indices.shape[:-1], *data.shape[indices.shape[-1] :])
        if updates.shape != wanted:
            raise ShapeError(f"the updates must have shape {wanted}, got {updates.shape}")
        if reduction not in (None, "none"):
            return super()._run(data, indices, updates, reduction)  # type: ignore[no-untyped-call]
        result = data.copy()
        result[(*np.moveaxis(indices, -1, 0), ...)] = updates
        return (result,)


class NonMaxSuppression(OpRun):
    def _run(
        self, boxes: Any, scores: Any, *limits: Any, center_point_box: int = 0
    ) -> tuple[Any, ...]:
        if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
            raise ShapeError(f"boxes of shape {boxes.shape} do not fit scores of {scores.shape}")
        most, overlap, least = (
            default if given is None or not given.size else given.flat[0]
            for given, default in zip((*limits, None, None, None), (0, 0, None), strict=False)
        )
        if not 0 <= (overlap or 0) <= 1:
            raise ShapeError(f"iou_threshold must be from 0 to 1, got {overlap}")
        is_candidate = np.ones(scores.shape, bool) if least is None else scores > least
        lists, numbers = np.divmod(np.flatnonzero(is_candidate), max(1, scores.shape[2]))
        order = np.lexsort((-scores[is_candidate], lists))
        images, classes = np.divmod(lists[order], max(1, scores.shape[1]))
        candidates = np.stack([images, classes, numbers[order]], axis=1)

        edges = np.searchsorted(lists, np.arange(len(scores) * scores.shape[1] + 1))
        rows = _corners_and_areas(boxes[images, numbers[order]], bool(center_point_box))
        is_kept, most = np.zeros(len(order), np.int8), min(max(int(most or 0), 0), len(order))
        table, ends, limit, out = map(
            Tensor.wrap, (rows, edges, np.array([overlap], np.float32), is_kept)
        )
        call = suppress(current_target(), table, ends, limit, most, out)
        Program([call], [], threads=1).run(Workspace(), [])
        return (candidates[is_kept > 0],)


def _corners_and_areas(boxes: Any, is_centred: bool) -> Any:
    first, second = boxes[:, :2], boxes[:, 2:]
    if is_centred:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    sides = high - low
    return np.concatenate([low, high, sides[:, :1] * sides[:, 1:]], axis=1, dtype=np.float32)


SPEEDUPS: list[type[OpRun]] = [GatherND, NonMaxSuppression, ScatterND]
