"""Tiny ONNX models that provoke the kinds of fault reported against inference engines.

``CASES`` maps a name to a function returning ``(model, feeds, expected)``. Compare with
``rtol=atol=1e-4`` and NaN equal to NaN. Feeds are deterministic; pass them on untouched,
because some are deliberately strided.

Outside ``reported_faults``, every expected value is computed in NumPy from the specification.
Integer results are cast to float32 in the graph, as ``Graph.done`` requires.
"""

from tests.cases import (
    control_flow,
    converters,
    detectors,
    indices_and_types,
    normalisation,
    quantised,
    recurrent,
    reported_faults,
    rounding,
)
from tests.cases.building import CASES, within_if

__all__ = [
    "CASES",
    "IN_KERNELS",
    "control_flow",
    "converters",
    "detectors",
    "indices_and_types",
    "normalisation",
    "quantised",
    "recurrent",
    "reported_faults",
    "rounding",
    "within_if",
]

IN_KERNELS = [
    name
    for name, build in CASES.items()
    if build.__module__ in (reported_faults.__name__, recurrent.__name__)
]
