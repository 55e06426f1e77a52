"""Limits far above real use. Past one, convolt refuses at once."""

from __future__ import annotations

import os
from collections.abc import Callable

from convolt import system
from convolt.errors import InputError, LimitError

MOST_NODES = 100_000
"""In a model, with its subgraphs, and with its functions inlined."""
DEEPEST_NESTING = 32
"""Of subgraphs and function calls."""
HIGHEST_RANK = 16
LARGEST_WINDOW = 2**20
"""For each kernel size, stride, dilation and padding, and for a window's taps."""
MOST_PHASES = 2**16
"""The product of a transposed convolution's strides."""
MOST_FOLDED_BYTES = 2**32
"""Of all the constants that folding makes in one model."""

_PHYSICAL_MEMORY = system.physical_memory()


def check_limit(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise LimitError(f"{what} is {amount:,}, above the limit of {limit:,}")


def check_memory(what: str | Callable[[], str], nbytes: int) -> None:
    """Refuse more than CONVOLT_MAX_MEMORY, which defaults to half of the machine's memory."""
    setting = os.environ.get("CONVOLT_MAX_MEMORY", "").strip()
    if setting and not setting.isdecimal():
        raise InputError(f"CONVOLT_MAX_MEMORY must be a number of bytes, got {setting!r}")
    limit = int(setting) if setting else _PHYSICAL_MEMORY // 2
    if nbytes > limit:
        raise LimitError(
            f"{what() if callable(what) else what} needs {nbytes:,} bytes, above the memory limit "
            f"of {limit:,} (CONVOLT_MAX_MEMORY)"
        )
