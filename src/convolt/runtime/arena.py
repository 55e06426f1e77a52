"""Place buffers in one block of memory, reusing the space of those that are dead."""

from __future__ import annotations

from collections.abc import Sequence

from convolt.codegen import CACHE_LINE
from convolt.runtime.tensor import Buffer


def place(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset and the arena's size, given the buffers of each call in order."""
    lives = lifetimes(uses)
    offsets, size = lay_out([buffer.nbytes for buffer in lives], list(lives.values()))
    return dict(zip(lives, offsets, strict=True)), size


def homes(
    uses: Sequence[Sequence[Buffer]], overwritable: Sequence[Sequence[Buffer]]
) -> dict[Buffer, Buffer]:
    """Return whose memory each buffer has: its own, or that of an operand which it outlives."""
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    found: dict[Buffer, Buffer] = {}
    for index, (buffers, pair) in enumerate(zip(uses, overwritable, strict=True)):
        if pair and all(buffers.count(buffer) == 1 for buffer in pair):
            result, operand = pair
            if result not in found and operand in found and last_use[operand] == index:
                found[result] = found[operand]
        found |= {buffer: buffer for buffer in buffers if buffer not in found}
    return found


def lifetimes(uses: Sequence[Sequence[Buffer]]) -> dict[Buffer, list[int]]:
    """Given the buffers of each call, return them in the order of their first use.

    With each come the numbers of those that have died since the one before it.
    """
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    dying: list[list[int]] = [[] for _ in uses]
    born: dict[Buffer, list[int]] = {}
    dead: list[int] = []
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in born:
                dying[last_use[buffer]].append(len(born))
                born[buffer], dead = dead, []
        dead += dying[index]
    return born


def lay_out(sizes: Sequence[int], deaths: Sequence[Sequence[int]]) -> tuple[list[int], int]:
    """Return the offsets and the arena's size, for buffers with some `lifetimes`.

    The lowest gap that fits is taken, which keeps the working set small and in cache.
    """
    live: list[tuple[int, int]] = []
    spans: list[tuple[int, int]] = []
    for size, dead in zip(sizes, deaths, strict=True):
        for number in dead:
            live.remove(spans[number])
        nbytes, position, index = size + -size % CACHE_LINE, 0, 0
        for start, stop in live:
            if start - position >= nbytes:
                break
            position, index = stop, index + 1
        spans.append(span := (position, position + nbytes))
        live.insert(index, span)
    return [start for start, _ in spans], max([stop for _, stop in spans], default=0)
