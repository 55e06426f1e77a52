"""Run an operator on arrays: plan it once per shape and options, and then only launch it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from convolt.codegen import compiling, current_target
from convolt.errors import InputError
from convolt.ops.options import exact_key, plain
from convolt.plan.builder import Origin, PlanBuilder
from convolt.runtime import (
    Buffer,
    Executable,
    Schedule,
    Setup,
    Shape,
    Tensor,
    Workspace,
    new_result,
    thread_count,
)

Array = NDArray[Any]
ArrayLike = Any
"""A NumPy array, or any array on the CPU that has `__dlpack__`."""
Planner = Callable[..., Tensor]
"""`planner(builder, *tensors, *options)` checks its arguments, and returns a new dense tensor."""

FLOATS = tuple(map(np.dtype, ("float16", "float32", "float64")))

_MOST_PLANS = 256
_local = threading.local()


class Team(NamedTuple):
    """Threads borrowed from OpenMP."""

    threads: int
    address: int
    """That of `GOMP_parallel`, or 0 to use convolt's own workers."""


Threads = int | Team | None
_USUAL_THREADS = frozenset({int, Team, type(None)})


class _Prepared(NamedTuple):
    program: Executable
    result: Tensor
    stored_shape: Shape
    axes: Sequence[int] | None
    """How to turn an array of the stored shape into the result."""
    exact: Callable[[], _Prepared]


class Launcher:
    """The plans of some operators, and what they derive from constant weights."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, _Prepared] = {}
        self._derived: dict[Hashable, dict[Hashable, Any]] = {}

    def __call__(
        self,
        planner: Planner,
        inputs: Sequence[ArrayLike],
        options: tuple[Any, ...],
        out: ArrayLike | None = None,
        threads: Threads = None,
        schedule: Schedule | None = None,
    ) -> Array:
        arrays = [
            x if type(x) is np.ndarray and x.flags.aligned and x.dtype.isnative else as_array(x)
            for x in inputs
        ]
        specs = [(x.shape, x.strides, x.dtype) for x in arrays]
        if type(threads) not in _USUAL_THREADS:
            threads = thread_count(cast(int, threads))
        if schedule is not None and not isinstance(schedule, Schedule):
            raise TypeError(f"schedule must be a Schedule, got {schedule!r}")
        call = (planner, threads, schedule, *specs)
        prepared = self._plans.get((exact_key(options), call))
        if prepared is None:
            options = plain(options)
            key = exact_key(options)
            prepared = self._plans.get((key, call))
        if prepared is None:
            with compiling:
                tensors = [_like(x) for x in arrays]
                prepared = self._prepare(planner, tensors, options, threads, schedule)
                if key is not None:
                    if len(self._plans) >= _MOST_PLANS:
                        del self._plans[next(iter(self._plans))]
                    self._plans[key, call] = prepared
        if out is None:
            return _run(prepared, arrays, _allocate(prepared))
        given = _checked_out(out, prepared.result)
        is_usable = _like(given).is_dense(prepared.result.order) and not any(
            np.may_share_memory(given, x) for x in arrays
        )
        if is_usable:
            return _run(prepared, arrays, given)
        np.copyto(given, _run(prepared, arrays, _allocate(prepared)))
        return given

    def _prepare(
        self,
        planner: Planner,
        tensors: Sequence[Tensor],
        options: tuple[Any, ...],
        threads: Threads,
        schedule: Schedule | None,
        *,
        is_exact: bool = False,
    ) -> _Prepared:
        dtype = np.dtype(np.float64 if tensors[0].dtype == np.float64 else np.float32)
        setup = Setup(current_target(), dtype, schedule or Schedule())
        b = PlanBuilder(setup, {}, is_exact=is_exact)
        b.origin = Origin((), (), self._derived.setdefault(setup, {}) if self is not launch else {})
        result = planner(b, *tensors, *options)
        count, team = threads if isinstance(threads, Team) else (thread_count(threads), 0)
        calls = [call for step in b.steps for call in step.calls]
        program = Executable(
            calls,
            [t.buffer for t in (*tensors, result)],
            count,
            team=team,
            claims=setup.schedule.claims,
        )
        order = result.order
        axes = None if result.is_contiguous else np.argsort(order).tolist()
        stored = result.shape if axes is None else result.permute(order).shape
        exact = functools.partial(
            self._prepare, planner, tensors, options, threads, schedule, is_exact=True
        )
        return _Prepared(program, result, stored, axes, functools.cache(exact))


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


def _run(prepared: _Prepared, arrays: Sequence[Array], result: Array) -> Array:
    try:
        workspace = _local.workspace
    except AttributeError:
        workspace = _local.workspace = Workspace()
    ports = (*arrays, result)
    if not prepared.program.run(workspace, ports):
        prepared.exact().program.run(workspace, ports)
    return result


def _allocate(prepared: _Prepared) -> Array:
    stored = new_result(prepared.stored_shape, prepared.result.dtype)
    return stored if prepared.axes is None else stored.transpose(prepared.axes)


def _checked_out(out: ArrayLike, result: Tensor) -> Array:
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
