"""Keep what a signal handler raises, such as a timeout or Ctrl-C, from getting lost.

Python raises it wherever the main thread happens to be. That may be a finalizer, which drops it, or
a block that takes it for a failure of its own: a `TimeoutError` is an `OSError`, like a full disk.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType

from convolt import system

_Handler = Callable[[int, FrameType | None], object]

_NUMBERS = signal.valid_signals()


@dataclass
class _Watched:
    """A handler that notes what it raises."""

    handler: _Handler
    raised: list[BaseException]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            self.raised.append(error)
            raise


@contextmanager
def interruptible() -> Iterator[None]:
    """End the block with what a handler raised in it, whatever became of that meanwhile."""
    raised: list[BaseException] = []
    try:
        with ExitStack() as restoring:
            if threading.current_thread() is threading.main_thread():  # no other runs handlers
                for number in _NUMBERS:
                    if callable(handler := signal.getsignal(number)):
                        watched = _Watched(handler, raised)
                        restoring.callback(_swap, number, watched, handler)
                        _swap(number, handler, watched)
            yield
    finally:
        if raised:
            raise raised[0]


def _swap(number: int, old: _Handler, new: _Handler) -> None:
    """Change Python's handler only, and not the system's."""
    if signal.getsignal(number) is old:  # a handler may have installed another
        with system.keeping_signal_action(number):
            signal.signal(number, new)
