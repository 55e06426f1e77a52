"""What the metadata of a YOLO export says about its input and output."""

from __future__ import annotations

import re
from collections.abc import Mapping

Metadata = Mapping[str, str]


def is_export(metadata: Metadata) -> bool:
    """These two keys are there since YOLOv5."""
    return "stride" in metadata and "names" in metadata


def is_detector(metadata: Metadata) -> bool:
    return is_export(metadata) and metadata.get("task", "detect") in ("detect", "segment", "pose")


def has_rotated_boxes(metadata: Metadata) -> bool:
    return is_export(metadata) and metadata.get("task") == "obb"


def is_detr(metadata: Metadata) -> bool:
    text = metadata.get("head") or metadata.get("description", "")
    return "rtdetr" in text.lower().replace("-", "")


def is_letterboxed(metadata: Metadata) -> bool:
    return has_rotated_boxes(metadata) or (is_detector(metadata) and not is_detr(metadata))


def image_size(metadata: Metadata) -> tuple[int, int] | None:
    sizes = re.fullmatch(r"\[(\d{1,5}), (\d{1,5})\]", metadata.get("imgsz", ""))
    return (int(sizes[1]), int(sizes[2])) if sizes else None
