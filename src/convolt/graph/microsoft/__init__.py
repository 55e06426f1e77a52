"""The operators that ONNX Runtime's tools write, expanded into standard ones. A file per family."""

from convolt.graph.microsoft import (  # noqa: F401 (they fill the registry)
    activations,
    attention,
    dynamic,
    embedding,
    fused,
    normalization,
    qlinear,
)
from convolt.graph.microsoft.expand import expand_microsoft, infer_expansion
from convolt.graph.microsoft.registry import EXPANSIONS, advice_on, is_microsoft

__all__ = ["EXPANSIONS", "advice_on", "expand_microsoft", "infer_expansion", "is_microsoft"]
