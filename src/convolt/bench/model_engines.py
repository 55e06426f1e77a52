"""Engines that run a whole model, each set up as fast as it goes in float32."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from convolt.inference import InferenceSession
from convolt.precision import FULL
from convolt.verdicts import Witnesses
from convolt.verdicts.quantizers import with_nudged_quantizers

Feeds = Mapping[str, Any]
Runner = Callable[[Feeds], Sequence[Any]]
Model = Path | bytes
Opener = Callable[[Model, Feeds, int], Runner]
"""Takes the model, feeds of the shapes to come, and a number of threads."""


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def open_convolt(model: Model, feeds: Feeds, threads: int, *, precision: str = FULL) -> Runner:
    session = InferenceSession(model, threads=threads, precision=precision)
    return lambda feeds: session.run(None, feeds)


def open_onnxruntime(model: Model, feeds: Feeds, threads: int, *, optimise: bool = True) -> Runner:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feeds: list(session.run(None, dict(feeds)))


def open_openvino(
    model: Model, feeds: Feeds, threads: int, *, precision: str | None = "f32"
) -> Runner:
    """Without a precision, OpenVINO picks bfloat16 where the CPU has it."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it then reports nothing
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(feed.shape) for name, feed in feeds.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": str(threads)}
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(dict(feeds), share_inputs=True).to_tuple()


def open_reference(model: Model, feeds: Feeds, threads: int) -> Runner:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(onnx.load(model) if isinstance(model, Path) else model)
    return lambda feeds: list(evaluator.run(None, dict(feeds)))


def witnesses_of(opener: Opener, peer: Runner, model: Model, threads: int) -> Witnesses:
    """Take an open peer. Only ONNX Runtime can also run with its optimisations off."""
    plain = functools.partial(open_onnxruntime, model, {}, threads, optimise=False)

    def nudging(nudged_inputs: frozenset[str], share: float) -> Runner:
        altered = with_nudged_quantizers(model, nudged_inputs, share)
        return peer if altered is None else opener(altered, {}, threads)

    return Witnesses(peer, plain if opener is open_onnxruntime else None, nudging)


PEERS: dict[str, Opener] = {"onnxruntime": open_onnxruntime, "openvino": open_openvino}
