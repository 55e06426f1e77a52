"""Measure one operator case on a GPU, by device events, beside PyTorch and a plain copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convolt import gpu
from convolt.accuracy import Errors, judge
from convolt.bench.config import Case
from convolt.bench.operator_engines import UnsupportedError, needed
from convolt.bench.operators import define
from convolt.bench.records import Record, records_of
from convolt.bench.timing import Timing, race
from convolt.errors import InputError
from convolt.runtime import Shape

DEVICE = "cuda"

_SWEPT_BYTES = 2**30


class DeviceStopwatch:
    """Times the work that a call queues, with none of its data in the cache."""

    def __init__(self) -> None:
        self._swept = torch.zeros(_SWEPT_BYTES // 4, device=DEVICE)

    def __call__(self, run: Callable[[int], object], count: int) -> float:
        event: Any = torch.cuda.Event
        start, stop = event(enable_timing=True), event(enable_timing=True)
        # Reading this evicts the cache, and keeps the GPU busy while Python queues the call.
        self._swept.sum()
        start.record()
        run(count)
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3


def measure(
    case: Case, *, backward: bool, rounds: int, seconds: float, on_skip: Callable[[str, str], None]
) -> list[Record]:
    """Return records for PyTorch, if it can run the case, for convolt and for the copy."""
    try:
        return _measure(case, backward, rounds, seconds, on_skip)
    except torch.OutOfMemoryError as error:
        raise MemoryError("field 'x': the case does not fit in the GPU's memory") from error


def _measure(
    case: Case, backward: bool, rounds: int, seconds: float, on_skip: Callable[[str, str], None]
) -> list[Record]:
    problem, dtype = define(case), getattr(torch, case.dtype)
    ours = problem.call_of("gpu")
    if ours is None:
        raise InputError(f"convolt.gpu has no {case.op} with these options")
    generator = torch.Generator(DEVICE).manual_seed(0)

    def random(shape: Shape) -> Tensor:
        is_last = problem.channels_last and len(shape) == len(problem.inputs[0])
        stored = problem.stored(shape) if is_last else shape
        numbers = torch.rand(stored, generator=generator, dtype=dtype, device=DEVICE).sub_(0.5)
        return numbers.movedim(-1, 1) if is_last else numbers

    x, dy = random(problem.inputs[0]), random(problem.output) if backward else None
    runners = {"convolt": _runner(functools.partial(ours, gpu), x, dy)}
    problems: dict[str, str | None] = {"convolt": None}
    try:
        theirs = functools.partial(needed(problem.call_of("torch")), torch.nn.functional)
        # PyTorch may sum narrow gradients in their own type, so the reference is widened.
        wide = torch.promote_types(dtype, torch.float32)
        expected = _runner(theirs, x.to(wide), None if dy is None else dy.to(wide))(0)
    except (UnsupportedError, RuntimeError) as error:
        on_skip("torch", str(error))
    else:
        runners = {"torch": _runner(theirs, x, dy)} | runners
        problems = {name: _problem(run(0), expected, case.atol) for name, run in runners.items()}
        del expected

    flops, nbytes = problem.counts(dtype.itemsize, backward=backward)
    source = torch.randint(256, (nbytes // 2,), dtype=torch.uint8, device=DEVICE)
    target = torch.empty_like(source)
    timings = race(
        {**runners, "copy": lambda _: target.copy_(source)},
        rounds=rounds,
        seconds=seconds,
        stopwatch=DeviceStopwatch(),
    )
    copy = timings.pop("copy")
    return [
        *records_of(timings, problems, flops, nbytes, copy.ms / 1e3),
        _copy_record(copy, nbytes),
    ]


def _runner(
    operator: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor | None
) -> Callable[[int], Sequence[Tensor]]:
    leaf = x.detach().requires_grad_(dy is not None)

    def run(_: int) -> Sequence[Tensor]:
        y = operator(leaf)
        return [y] if dy is None else [y.detach(), *torch.autograd.grad(y, leaf, dy)]

    return run


def _copy_record(timing: Timing, nbytes: int) -> Record:
    return records_of({"copy": timing}, {"copy": None}, 0, nbytes, timing.ms / 1e3)[0]


def _problem(
    results: Sequence[Tensor], expected: Sequence[Tensor], atol: float | None
) -> str | None:
    """Say why a result is neither within atol nor within the accuracy contract, if one is not."""
    for result, reference in zip(results, expected, strict=True):
        if result.shape != reference.shape:
            return f"got shape {list(result.shape)}, expected {list(reference.shape)}"
        errors = Errors(*_sizes(result - reference), *_sizes(reference), reference.numel())
        if not math.isfinite(errors.largest):
            return "NaN or infinity stands in the result"
        problem = judge(errors, str(result.dtype).removeprefix("torch.")).problem
        if problem and errors.largest > (atol or 0):
            return problem
    return None


def _sizes(values: Tensor) -> tuple[float, float]:
    """Return the largest magnitude, and the norm."""
    largest, norm = (float(torch.linalg.vector_norm(values, order)) for order in (math.inf, 2))
    return largest, norm
