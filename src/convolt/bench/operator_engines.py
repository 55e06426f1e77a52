"""Engines that run one operator. All take the same arrays, and allocate their results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from convolt.bench.model_engines import Opener, open_onnxruntime, open_openvino
from convolt.bench.problem import Problem, as_first, as_given
from convolt.graph.program import Program
from convolt.runtime import Schedule

Arrays = Sequence[np.ndarray[Any, Any]]


class UnsupportedError(Exception):
    """An engine has no way to run a case."""


@dataclass(frozen=True)
class Trial:
    """A problem and its data. Images are in the case's own layout."""

    problem: Problem
    inputs: Arrays
    dy: np.ndarray[Any, Any] | None
    threads: int


class Prepared(NamedTuple):
    run: Callable[[], Sequence[Any]]
    """Returns the result, and then any gradients, in the engine's own types."""
    as_arrays: Callable[[Sequence[Any]], Arrays] = list


def on_convolt(trial: Trial, schedule: Schedule | None = None) -> Prepared:
    how = {"threads": trial.threads, "schedule": schedule}
    if trial.dy is None and trial.problem.fixing_weights is not None:
        layer = trial.problem.fixing_weights(*trial.inputs[1:])
        return Prepared(lambda: [layer(trial.inputs[0], **how)])
    operator, gradients = trial.problem.convolt, trial.problem.gradients
    if trial.dy is None:
        return Prepared(lambda: [operator(*trial.inputs, **how)])
    return Prepared(
        lambda: [
            operator(*trial.inputs, **how),
            *(grad(trial.dy, *trial.inputs, **how) for grad in gradients),
        ]
    )


def on_torch(trial: Trial) -> Prepared:
    import torch

    torch.set_num_threads(trial.threads)
    operator, (image, *others) = needed(trial.problem.call_of("torch")), trial.inputs
    is_last = trial.problem.channels_last
    leaves = [
        torch.from_numpy(x).requires_grad_(trial.dy is not None)
        for x in (as_first(image, is_last), *others)
    ]
    dy = None if trial.dy is None else torch.from_numpy(as_first(trial.dy, is_last))

    def run() -> Sequence[Any]:
        y = operator(torch.nn.functional, *leaves)
        return [y] if dy is None else [y, *torch.autograd.grad(y, leaves, dy)]

    def as_arrays(results: Sequence[Any]) -> Arrays:
        arrays = [result.numpy(force=True) for result in results]
        return [*(as_given(x, is_last) for x in arrays[:2]), *arrays[2:]]

    return Prepared(run, as_arrays)


def on_paddle(trial: Trial) -> Prepared:
    import paddle

    paddle.base.core.set_num_threads(trial.threads)
    operator = needed(trial.problem.paddle)
    leaves = [paddle.to_tensor(x, stop_gradient=trial.dy is None) for x in trial.inputs]
    dy = None if trial.dy is None else paddle.to_tensor(trial.dy)

    def run() -> Sequence[Any]:
        y = operator(paddle.nn.functional, *leaves)
        return [y] if dy is None else [y, *paddle.grad(y, leaves, dy)]

    return Prepared(run, lambda results: [result.numpy() for result in results])


def on_opencv(trial: Trial) -> Prepared:
    import cv2

    cv2.setNumThreads(trial.threads)
    operator, (x,) = needed(trial.problem.opencv, trial), trial.inputs
    shape = trial.problem.stored(trial.problem.output)
    lead = x.shape[:1] if trial.problem.channels_last else x.shape[:2]

    def run() -> Sequence[Any]:
        y = np.empty(shape, x.dtype)
        for index in np.ndindex(lead):
            operator(cv2, x[index], y[index])
        return [y]

    return Prepared(run)


def _on_onnx_engine(opener: Opener, trial: Trial) -> Prepared:
    """Weights are constants of the model, which the engine may prepare beforehand."""
    add_nodes, (image, *weights) = needed(trial.problem.onnx, trial), trial.inputs
    program = Program(opset=19)
    x, axes = program.feed(image), range(image.ndim)
    if trial.problem.channels_last:
        x = program.op("Transpose", x, perm=[0, axes[-1], *axes[1:-1]])
    y = add_nodes(program, x, *weights)
    if trial.problem.channels_last:
        program.op("Transpose", y, perm=[0, *axes[2:], 1])
    model = onnx.shape_inference.infer_shapes(program.model())
    run = opener(model.SerializeToString(), program.feeds, trial.threads)
    return Prepared(functools.partial(run, program.feeds))


def needed(
    operator: Callable[..., Any] | None, forward_only: Trial | None = None
) -> Callable[..., Any]:
    if operator is None:
        raise UnsupportedError("it lacks this operator or these options")
    if forward_only is not None and forward_only.dy is not None:
        raise UnsupportedError("it has no backward pass")
    return operator


ENGINES: dict[str, tuple[str, Callable[[Trial], Prepared]]] = {
    "torch": ("torch", on_torch),
    "onnxruntime": ("onnxruntime", functools.partial(_on_onnx_engine, open_onnxruntime)),
    "paddle": ("paddle", on_paddle),
    "openvino": ("openvino", functools.partial(_on_onnx_engine, open_openvino)),
    "opencv": ("cv2", on_opencv),
    "convolt": ("convolt", on_convolt),
}
"""Each engine's module and opener. The first that can run a case is its reference."""
