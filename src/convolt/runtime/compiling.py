"""Compile the kernels of many calls on several threads. LLVM runs without the GIL."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable

from convolt.runtime.kernel import Call, Variant

_MOST_THREADS = 8  # more would queue for the GIL, under which the IR is written


def compile_beside(prepare: Callable[[], bool], calls: Iterable[Call], threads: int) -> bool:
    """Return what `prepare` does: whether the calls are still wanted. If so, they are compiled.

    Other threads start on them meanwhile, and none outlives this call. What fails to compile is
    left for linking to raise.
    """
    new = [call for call in calls if call.kernel.key not in call.kernel.kernel.addresses]
    new.sort(key=lambda call: -call.work.cycles)  # small kernels at the end even the threads out
    pending = deque(dict.fromkeys(call.kernel for call in new))
    helpers: list[threading.Thread] = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, as at the process's exit
            for _ in range(min(threads, _MOST_THREADS, len(pending)) - 1):
                # Not a daemon: LLVM must not be running when the process unloads it.
                helper = threading.Thread(target=_help, args=[pending], name="llvm", daemon=False)
                helper.start()
                helpers.append(helper)
        if are_wanted := prepare():
            _compile(pending)
        return are_wanted
    finally:
        pending.clear()
        for helper in helpers:
            helper.join()


def _help(pending: deque[Variant]) -> None:
    with contextlib.suppress(Exception):
        _compile(pending)


def _compile(pending: deque[Variant]) -> None:
    while True:
        try:
            variant = pending.popleft()
        except IndexError:
            return
        variant.address()
