"""A Hypothesis harness for ONNX-to-ONNX passes. It needs the `testing` extra."""

from convolt.graph.program import Program, floats, ints
from convolt.testing.engines import Engine, on_convolt, on_onnxruntime, on_reference
from convolt.testing.networks import networks
from convolt.testing.scanner import ScanError, ScanReport, scan

__all__ = [
    "Engine",
    "Program",
    "ScanError",
    "ScanReport",
    "floats",
    "ints",
    "networks",
    "on_convolt",
    "on_onnxruntime",
    "on_reference",
    "scan",
]
