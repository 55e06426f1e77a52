"""The draws in which convolt need not give what ONNX Runtime gives. No fault of ours belongs here.

Such a draw must still give the same in every placement.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.sweep.draw import Draw


@dataclass(frozen=True)
class Known:
    operators: str
    reason: str
    applies: Callable[[Draw], bool]
    is_refusal: bool = False
    """Whether convolt raises. Otherwise an entry excuses only a different result."""


def reason(d: Draw, is_refusal: bool) -> str | None:
    for entry in KNOWN:
        if d.op in entry.operators.split() and entry.is_refusal == is_refusal and entry.applies(d):
            return entry.reason
    return None


def _steps_back_to_int_max(d: Draw) -> bool:
    if d["steps"] is None:
        return False
    return np.any((d["steps"] < 0) & (d["ends"] == np.iinfo(d["ends"].dtype).max))


def _crops_to_same_size(d: Draw) -> bool:
    if d["coordinate_transformation_mode"] != "tf_crop_and_resize":
        return False
    starts, ends = d["roi"].reshape(2, -1)
    return np.any(np.equal(*_resized_sizes(d)) & ((starts != 0) | (ends != 1)))


def _resized_sizes(d: Draw) -> tuple[np.ndarray, np.ndarray]:
    """Return the sizes before and after, along the axes that the node lists."""
    before = np.take(d.x.shape, d["axes"] or range(d.x.ndim))
    if d["sizes"] is None:
        return before, np.floor(before.astype(np.float32) * np.float32(d["scales"]))
    choose = {"not_larger": np.min, "not_smaller": np.max}.get(d["keep_aspect_ratio_policy"])
    return before, np.floor(before * choose(d["sizes"] / before) + 0.5) if choose else d["sizes"]


def _masks_scores(d: Draw) -> bool:
    has_window = {d["left_window_size"], d["right_window_size"]} - {None, -1}
    has_flags = d["attn_mask"] is not None and d["attn_mask"].dtype.kind == "b"
    return has_window or has_flags or d["is_causal"] or d["nonpad_kv_seqlen"] is not None


def _transform_is_skipped(d: Draw) -> bool:
    if set(d["class_ids"]) != {0} or d["post_transform"] == "NONE":
        return False
    weights = d["class_weights"] or d["class_weights_as_tensor"]
    return d["post_transform"] != "LOGISTIC" or min(weights) >= 0


KNOWN = [
    # Differences that docs/models.md documents
    Known(
        "Constant",
        "sparse tensors are refused",
        lambda d: "sparse_value" in d.attributes,
        is_refusal=True,
    ),
    Known("CastMap DictVectorizer", "maps are refused as inputs", lambda d: True, is_refusal=True),
    Known(
        "ReduceLogSumExp",
        "NaN passes through reductions, where ONNX Runtime may skip it",
        lambda d: np.any(d.x != d.x),
    ),
    # Results that the specification leaves undefined
    Known("ReduceMean", "the mean of nothing is undefined", lambda d: not d.x.size),
    Known(
        "Dropout",
        "before opset 12 the mask is undefined in inference; ONNX Runtime's says all were dropped",
        lambda d: d.version < 12 and d.outputs[1],
    ),
    # Faults of ONNX Runtime
    Known(
        "Slice",
        "ONNX Runtime takes an end of INT_MAX for the front when stepping back; it must be clamped",
        _steps_back_to_int_max,
    ),
    Known(
        "Resize",
        "ONNX Runtime ignores the region along an axis that keeps its size",
        _crops_to_same_size,
    ),
    Known(
        "Gather",
        "of each slice of strings ONNX Runtime copies only the first",
        lambda d: d.x.dtype.kind == "O" and math.prod(d.x.shape[d["axis"] :][1:]) > 1,
    ),
    Known(
        "MatMulInteger QLinearMatMul",
        "ONNX Runtime leaves a sum of no products uninitialised",
        lambda d: not d.x.shape[-1],
    ),
    Known(
        "Attention",
        "ONNX Runtime reports masked scores as the lowest number, not as minus infinity",
        lambda d: d.outputs[3] and d["qk_matmul_output_mode"] == 2 and _masks_scores(d),
    ),
    Known(
        "TreeEnsembleClassifier",
        "with two classes ONNX Runtime decides by one score, even if both classes have weights",
        lambda d: set(d["class_ids"]) == {0, 1},
    ),
    Known(
        "TreeEnsembleClassifier",
        "for a single score ONNX Runtime skips softmax and, if no weight is negative, logistic",
        _transform_is_skipped,
    ),
    Known(
        "SplitToSequence",
        "ONNX Runtime heeds keepdims though a split is given, when it must be ignored",
        lambda d: not d["keepdims"] and d["split"] is not None and not d["split"].ndim,
    ),
]
