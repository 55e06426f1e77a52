"""A model's inputs and outputs as callers see them, and the checks on what is fed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from convolt.errors import InputError
from convolt.inference.values import OrtValue, contents_of

if TYPE_CHECKING:
    import onnx_ir as ir

Dimension = int | str | None


@dataclass(frozen=True)
class NodeArg:
    """An input or output, described as ONNX Runtime does."""

    name: str
    type: str
    shape: list[Dimension]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def of(model: ir.Model) -> ModelMetadata:
        texts = (
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
        )
        producer, name, domain, description, graph_description = (text or "" for text in texts)
        version, custom = model.model_version or 0, dict(model.metadata_props)
        return ModelMetadata(
            producer, name, domain, description, graph_description, version, custom
        )


class Port:
    """What a model declares about an input or output."""

    def __init__(self, value: ir.Value) -> None:
        self.name, self._type = str(value.name), _type_name(value.type)
        self.shape = None if value.shape is None else [_dimension(size) for size in value.shape]
        is_tensor = self._type.startswith("tensor")
        self.dtype = value.dtype.numpy() if is_tensor and value.dtype is not None else None
        self.is_optional = self._type.startswith("optional")
        self._accepted: tuple[int, ...] | None = None  # the last shape that passed

    def learn(self, inferred: ir.Value) -> None:
        """Take over the sizes that inference fixed, which outrank what the file declares."""
        self._type = _type_name(inferred.type) if inferred.type else self._type
        if inferred.shape is not None:
            is_comparable = self.shape is not None and len(self.shape) == len(inferred.shape)
            declared = self.shape if self.shape and is_comparable else [None] * len(inferred.shape)
            self.shape = [
                new if isinstance(new, int) else old
                for old, new in zip(declared, inferred.shape, strict=True)
            ]

    def describe(self) -> NodeArg:
        return NodeArg(self.name, self._type, list(self.shape or ()))

    def checked(self, feed: Any) -> Any:
        """Return a feed as the engine takes it, or raise an error that says what is wrong."""
        is_plain = type(feed) is np.ndarray and feed.dtype is self.dtype
        if is_plain and feed.shape == self._accepted:
            return feed
        if isinstance(feed, OrtValue):
            feed = contents_of(feed)
        if self.dtype is None:
            return feed  # only host operators take sequences, and they check them
        array = feed if is_plain else self._as_array(feed)
        if self.shape is None or (not self.shape and array.shape == (1,)):
            return array if self.shape is None else array.reshape(())
        if array.ndim != len(self.shape):
            raise self._error(
                f"rank {len(self.shape)}, as in {self.shape}", f"shape {list(array.shape)}"
            )
        for axis, (wanted, size) in enumerate(zip(self.shape, array.shape, strict=True)):
            if isinstance(wanted, int) and wanted != size:
                raise self._error(
                    f"shape {self.shape}", f"{list(array.shape)}, which differs on axis {axis}"
                )
        self._accepted = array.shape
        return array

    def _as_array(self, feed: object) -> np.ndarray[Any, Any]:
        if isinstance(feed, list):
            try:
                return np.array(feed, self.dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise self._error(f"a regular list of {self.dtype}", str(error)) from error
        if not isinstance(feed, np.ndarray):
            raise self._error("a NumPy array or a list", type(feed).__name__)
        is_text = feed.dtype.kind in "US" and self.dtype == object
        if feed.dtype != self.dtype and feed.dtype.newbyteorder() != self.dtype and not is_text:
            raise self._error(f"dtype {self.dtype}", str(feed.dtype))
        return np.asarray(feed, self.dtype)

    def _error(self, expected: str, got: str) -> InputError:
        return InputError(f"input {self.name!r}: expected {expected}, got {got}")


def _dimension(size: int | ir.SymbolicDim) -> Dimension:
    if isinstance(size, int):
        return size if size >= 0 else None
    return size.value or None


def _type_name(kind: Any) -> str:
    import onnx_ir as ir  # slow to import, and a stored model does without it

    if isinstance(kind, ir.SequenceType):
        return f"seq({_type_name(kind.elem_type)})"
    if isinstance(kind, ir.OptionalType):
        return f"optional({_type_name(kind.elem_type)})"
    return "undefined" if kind is None else f"tensor({kind.dtype.name.lower()})"
