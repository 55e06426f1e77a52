"""What `replace_onnxruntime` found and was told. Before that call, nothing is known or allowed."""

from __future__ import annotations

from types import SimpleNamespace

is_replaced = False

original: SimpleNamespace | None = None
"""The names of the installed ONNX Runtime as they were before the swap."""

fallback: SimpleNamespace | None = None
"""The same, if it may be given what convolt cannot serve."""
