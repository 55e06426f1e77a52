"""Place buffers in one block of memory, reusing the space of those that are dead."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence

from convolt.codegen import CACHE_LINE
from convolt.runtime.tensor import Buffer


def place(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset and the arena's size, given the buffers of each call in order.

    The lowest gap that fits is taken, which keeps the working set small and in cache.
    """
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    dying: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    live: list[tuple[int, int]] = []
    offsets: dict[Buffer, int] = {}
    size = 0
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in offsets:
                continue
            nbytes = -(-buffer.nbytes // CACHE_LINE) * CACHE_LINE
            start = _first_gap(live, nbytes)
            offsets[buffer] = start
            bisect.insort(live, (start, start + nbytes))
            dying[last_use[buffer]].append((start, start + nbytes))
            size = max(size, start + nbytes)
        for span in dying.pop(index, ()):
            live.remove(span)
    return offsets, size


def _first_gap(live: Sequence[tuple[int, int]], nbytes: int) -> int:
    position = 0
    for start, stop in live:
        if start - position >= nbytes:
            break
        position = stop
    return position
