"""The threads that `run_async` runs on. They start when needed, and finish before Python exits."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Executor

from convolt import system

Callback = Callable[[list[Any], Any, str], object]


def run_later(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    """Call back with the results and "", or with no results and what went wrong."""
    _pool().submit(_run_and_call_back, run, callback, user_data)


def _run_and_call_back(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    try:
        results, message = run(), ""
    except Exception as error:
        results, message = [], str(error) or repr(error)
    try:
        callback(results, user_data, message)
    except Exception as error:  # which the future would keep to itself
        sys.excepthook(type(error), error, error.__traceback__)


@functools.cache
def _pool() -> Executor:
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    return ThreadPoolExecutor(thread_name_prefix="convolt-async")


system.around_fork(after_in_child=_pool.cache_clear)
