"""The engines on which a scan runs its programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from convolt.bench.model_engines import Feeds, is_installed, open_onnxruntime, open_reference
from convolt.execute import REWRITES
from convolt.inference import InferenceSession


@dataclass(frozen=True)
class Engine:
    """A name, and a function from a serialised model and feeds to outputs."""

    name: str
    run: Callable[[bytes, Feeds], Sequence[Any]]


def on_convolt(*, threads: int = 1, target: str | None = None, rewrites: bool = False) -> Engine:
    """Return convolt, by default without rewrites, so that only the scanned pass is at work."""

    def run(model: bytes, feeds: Feeds) -> Sequence[Any]:
        disabled = () if rewrites else REWRITES
        return InferenceSession(
            model, threads=threads, target=target, disabled_optimizers=disabled
        ).run(None, feeds)

    return Engine(f"convolt({threads=}, {target=}, {rewrites=})", run)


def on_onnxruntime() -> Engine:
    """Return ONNX Runtime with its optimisations off."""
    return Engine(
        "onnxruntime", lambda model, feeds: open_onnxruntime(model, feeds, 1, optimise=False)(feeds)
    )


def on_reference() -> Engine:
    return Engine("onnx.reference", lambda model, feeds: open_reference(model, feeds, 1)(feeds))


def default_engine() -> Engine:
    return on_onnxruntime() if is_installed("onnxruntime") else on_reference()
