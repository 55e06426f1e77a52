"""Engines that run one operator. All take the same arrays, and allocate their results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from convolt.bench.model_engines import Opener, open_onnxruntime, open_openvino
from convolt.bench.problem import Problem
from convolt.graph.program import Program
from convolt.runtime import Schedule

Arrays = Sequence[np.ndarray[Any, Any]]


class UnsupportedError(Exception):
    """An engine has no way to run a case."""


@dataclass(frozen=True)
class Job:
    """A problem and its data. Images are in the case's own layout."""

    problem: Problem
    inputs: Arrays
    dy: np.ndarray[Any, Any] | None
    threads: int

    def as_first(self, image: Any) -> Any:
        return np.moveaxis(image, -1, 1) if self.problem.channels_last else image

    def as_given(self, image: Any) -> Any:
        return np.moveaxis(image, 1, -1) if self.problem.channels_last else image


class Prepared(NamedTuple):
    run: Callable[[], Sequence[Any]]
    """Returns the result, and then any gradients, in the engine's own types."""
    as_arrays: Callable[[Sequence[Any]], Arrays] = list


def on_convolt(job: Job, schedule: Schedule | None = None) -> Prepared:
    how = {"threads": job.threads, "schedule": schedule}
    if job.dy is None and job.problem.fixing_weights is not None:
        layer = job.problem.fixing_weights(*job.inputs[1:])
        return Prepared(lambda: [layer(job.inputs[0], **how)])
    gradients = () if job.dy is None else job.problem.gradients
    return Prepared(
        lambda: [
            job.problem.convolt(*job.inputs, **how),
            *(grad(job.dy, *job.inputs, **how) for grad in gradients),
        ]
    )


def on_torch(job: Job) -> Prepared:
    import torch

    torch.set_num_threads(job.threads)
    operator, (image, *others) = needed(job.problem.torch), job.inputs
    leaves = [
        torch.from_numpy(x).requires_grad_(job.dy is not None)
        for x in (job.as_first(image), *others)
    ]
    dy = None if job.dy is None else torch.from_numpy(job.as_first(job.dy))

    def run() -> Sequence[Any]:
        y = operator(torch.nn.functional, *leaves)
        return [y] if dy is None else [y, *torch.autograd.grad(y, leaves, dy)]

    def as_arrays(results: Sequence[Any]) -> Arrays:
        arrays = [result.numpy(force=True) for result in results]
        return [*map(job.as_given, arrays[:2]), *arrays[2:]]

    return Prepared(run, as_arrays)


def on_paddle(job: Job) -> Prepared:
    import paddle

    paddle.base.core.set_num_threads(job.threads)
    operator = needed(job.problem.paddle)
    leaves = [paddle.to_tensor(x, stop_gradient=job.dy is None) for x in job.inputs]
    dy = None if job.dy is None else paddle.to_tensor(job.dy)

    def run() -> Sequence[Any]:
        y = operator(paddle.nn.functional, *leaves)
        return [y] if dy is None else [y, *paddle.grad(y, leaves, dy)]

    return Prepared(run, lambda results: [result.numpy() for result in results])


def on_opencv(job: Job) -> Prepared:
    import cv2

    cv2.setNumThreads(job.threads)
    operator, (x,) = needed(job.problem.opencv, job), job.inputs
    shape = job.as_given(np.broadcast_to(0, job.problem.output)).shape
    lead = x.shape[:1] if job.problem.channels_last else x.shape[:2]

    def run() -> Sequence[Any]:
        y = np.empty(shape, x.dtype)
        for index in np.ndindex(lead):
            operator(cv2, x[index], y[index])
        return [y]

    return Prepared(run)


def _on_onnx_engine(opener: Opener, job: Job) -> Prepared:
    """Weights are constants of the model, which the engine may prepare beforehand."""
    add_nodes, (image, *weights) = needed(job.problem.onnx, job), job.inputs
    program = Program(opset=19)
    x, axes = program.feed(image), range(image.ndim)
    if job.problem.channels_last:
        x = program.op("Transpose", x, perm=[0, axes[-1], *axes[1:-1]])
    y = add_nodes(program, x, *weights)
    if job.problem.channels_last:
        program.op("Transpose", y, perm=[0, *axes[2:], 1])
    model = onnx.shape_inference.infer_shapes(program.model())
    return Prepared(
        functools.partial(
            opener(model.SerializeToString(), program.feeds, job.threads), program.feeds
        )
    )


def needed(
    operator: Callable[..., Any] | None, forward_only: Job | None = None
) -> Callable[..., Any]:
    if operator is None:
        raise UnsupportedError("it lacks this operator or these options")
    if forward_only is not None and forward_only.dy is not None:
        raise UnsupportedError("it has no backward pass")
    return operator


ENGINES: dict[str, tuple[str, Callable[[Job], Prepared]]] = {
    "torch": ("torch", on_torch),
    "onnxruntime": ("onnxruntime", functools.partial(_on_onnx_engine, open_onnxruntime)),
    "paddle": ("paddle", on_paddle),
    "openvino": ("openvino", functools.partial(_on_onnx_engine, open_openvino)),
    "opencv": ("cv2", on_opencv),
    "convolt": ("convolt", on_convolt),
}
"""Each engine's module and opener. The first that can run a case is its reference."""
