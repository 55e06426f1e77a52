"""Load, check, infer and rewrite ONNX graphs."""

from convolt.graph.load import Source, freeze_defaults, load
from convolt.graph.rewrite import Decision, rewrite

__all__ = ["Decision", "Source", "freeze_defaults", "load", "rewrite"]
