"""Run an operator on arrays: plan it once per shape and options, and then only launch it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import FLOAT32, FLOAT64, current_target
from convolt.errors import InputError
from convolt.ops.options import exact_key, plain
from convolt.plan.depth_first import DEPTH_FIRST
from convolt.plan.linked import LinkedPlan
from convolt.plan.plan import Ports
from convolt.plan.planner import Planner, Request
from convolt.runtime import (
    Buffer,
    Output,
    Schedule,
    Setup,
    Tensor,
    Workspace,
    thread_count,
)

Array = NDArray[Any]
ArrayLike = Any
"""A NumPy array, or any array on the CPU that has `__dlpack__`."""
Describe = Callable[..., Tensor]
"""`describe(builder, *tensors, *options)` checks its arguments, and returns a new dense tensor."""

FLOATS = tuple(map(np.dtype, ("float16", "float32", "float64")))

_MOST_PLANS = 256


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.workspace = Workspace()
        self.recorded: list[LinkedPlan] | None = None


per_thread = _PerThread()


@contextmanager
def recording() -> Iterator[list[LinkedPlan]]:
    """Collect the plans that this thread launches."""
    plans: list[LinkedPlan] = []
    per_thread.recorded = plans
    try:
        yield plans
    finally:
        per_thread.recorded = None


class Team(NamedTuple):
    """Threads borrowed from OpenMP."""

    threads: int
    address: int
    """That of a list of the `TEAM_FUNCTIONS`, or 0 to use convolt's own workers."""


Threads = int | Team | None
_USUAL_THREADS = frozenset({int, Team, type(None)})


class Launcher:
    """The plans of some operators."""

    def __init__(self, *, is_fast: bool = False) -> None:
        self.planner, self._is_fast = Planner(_MOST_PLANS), is_fast

    def __call__(
        self,
        describe: Describe,
        inputs: Sequence[ArrayLike],
        options: tuple[Any, ...],
        out: ArrayLike | None = None,
        threads: Threads = None,
        schedule: Schedule | None = None,
    ) -> Array:
        # A tiny operator spends most of its time here, so this builds no more than it must.
        if type(threads) not in _USUAL_THREADS:
            threads = thread_count(cast(int, threads))
        if schedule is not None and not isinstance(schedule, Schedule):
            raise TypeError(f"schedule must be a Schedule, got {schedule!r}")
        arrays = inputs
        facts: list[Any] = [describe, threads, schedule, exact_key(options)]
        for x in inputs:
            facts += (x.shape, x.strides, x.dtype) if type(x) is np.ndarray else (None,)
        # Kernels need no alignment, so all arrays like those of a plan can be read where they lie.
        linked = self.planner.find(tuple(facts))
        if linked is None:
            arrays = list(map(as_array, inputs))
            linked = self._plan(describe, arrays, plain(options), threads, schedule)
        workspace = per_thread.workspace
        if per_thread.recorded is not None:
            per_thread.recorded.append(linked)
        if out is None:
            return linked.run(workspace, arrays)[0]
        (wanted,) = linked.plan.outputs
        given = _checked_out(out, wanted)
        if _like(given).is_dense(wanted.order) and not any(
            np.may_share_memory(given, x) for x in arrays
        ):
            linked.run(workspace, arrays, outputs=[given])
        else:
            np.copyto(given, linked.run(workspace, arrays)[0])
        return given

    def _plan(
        self,
        describe: Describe,
        arrays: Sequence[Array],
        options: tuple[Any, ...],
        threads: Threads,
        schedule: Schedule | None,
    ) -> LinkedPlan:
        layouts = [fact for x in arrays for fact in (x.shape, x.strides, x.dtype)]
        key = describe, threads, schedule, (exact := exact_key(options)), *layouts
        if (linked := self.planner.find(key)) is not None:
            return linked
        tensors = list(map(_like, arrays))
        request = _request(describe, tensors, options, threads, schedule, self._is_fast)
        return self.planner.make(None if exact is None else key, request)


def _request(
    describe: Describe,
    tensors: Sequence[Tensor],
    options: tuple[Any, ...],
    threads: Threads,
    schedule: Schedule | None,
    is_fast: bool,
) -> Request:
    dtype = FLOAT64 if tensors[0].dtype == FLOAT64 else FLOAT32
    count, team = threads if isinstance(threads, Team) else (thread_count(threads), 0)
    return Request(
        lambda b: Ports(tensors, [describe(b, *tensors, *options)]),
        Setup(current_target(), dtype, schedule or Schedule(), is_fast=is_fast),
        count,
        disabled=frozenset({DEPTH_FIRST}),
        team=team,
    )


launch = Launcher()


def as_array(x: ArrayLike) -> Array:
    """Return x as a NumPy array, copying only if kernels could not read it."""
    if not isinstance(x, np.ndarray):
        if not hasattr(x, "__dlpack__"):
            raise TypeError(f"expected a NumPy or DLPack array, got {type(x).__name__}")
        try:
            x = np.from_dlpack(x)
        except (BufferError, RuntimeError) as error:
            raise InputError(f"cannot read this array through DLPack: {error}") from error
    return np.require(np.asarray(x), x.dtype.newbyteorder("="), ["A"])


def check_types(allowed: Sequence[np.dtype[Any]] | None = FLOATS, **tensors: Tensor | None) -> None:
    """Check that tensors share one type: an allowed one or, without a list, any plain number."""
    (name, first), *others = [(name, x) for name, x in tensors.items() if x is not None]
    is_number = first.dtype.kind in "fiub" and first.dtype.itemsize <= 8
    if not (is_number if allowed is None else first.dtype in allowed):
        wanted = "real numbers" if allowed is None else " or ".join(map(str, allowed))
        raise TypeError(f"{name} must be {wanted}, got {first.dtype}")
    for other, x in others:
        if x.dtype != first.dtype:
            raise TypeError(f"{other} must be {first.dtype} like {name}, got {x.dtype}")


def _checked_out(out: ArrayLike, result: Output) -> Array:
    given = out if isinstance(out, np.ndarray) else as_array(out)
    if given.shape != result.shape or given.dtype != result.dtype:
        raise InputError(
            f"out must be {result.dtype}{list(result.shape)}, got {given.dtype}{list(given.shape)}"
        )
    if not given.flags.writeable:
        raise InputError("out must be writeable")
    return given


def _like(array: Array) -> Tensor:
    """Return a tensor with an array's layout, whose memory each run supplies."""
    return Tensor.wrap(array)._replace(buffer=Buffer(0))
