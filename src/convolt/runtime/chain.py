"""Calls that take turns, a band at a time, so that what they pass to each other stays in cache.

A buffer that only the chain uses never exists whole. Each thread has a window on it, which slides
along. A thread that starts in the middle first computes again what its band needs from earlier
ones. The calls' own code and tasks are unchanged, and so are the bits of their results.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from convolt.codegen import CACHE_LINE, FLOAT32, Array, Int, Pointer, Table, ceil_div
from convolt.runtime.kernel import Call, Kernel, KernelBuilder, Work
from convolt.runtime.setup import Setup
from convolt.runtime.sweep import Integers, Reach, Sweep
from convolt.runtime.tensor import Buffer, Tensor

_NEVER = 2**62


class _Turns(NamedTuple):
    """When the parts of a call run."""

    edges: Integers
    """Band b has the parts from edges[b] up to edges[b + 1]."""
    oldest: Integers
    """The first part that band b, or a later one, depends on."""


class _Window(NamedTuple):
    starts: Integers
    """Where in the buffer it begins, during each band."""
    kept: Integers
    """The bytes that it keeps from the band before."""
    size: int


def chain(
    setup: Setup,
    calls: Sequence[Call],
    sweeps: Sequence[Sweep],
    inner: Collection[Buffer],
    bands: int,
    timing: tuple[Tensor, Tensor],
) -> Call:
    """Join calls, of which none reads what another writes, except through the inner buffers.

    Timing is a switch, and a clock for each call, to which its nanoseconds are then added.
    """
    turns = _take_turns(sweeps, inner, bands)
    windows = [_window(buffer, sweeps, turns) for buffer in inner]
    used = dict.fromkeys(buffer for call in calls for _, buffer in call.buffers)
    outer = [buffer for buffer in used if buffer not in inner]
    numbers = {buffer: number for number, buffer in enumerate([*inner, *outer])}
    *places, own_scratch = itertools.accumulate(
        (window.size for window in windows),
        initial=ceil_div(8 * len(numbers), CACHE_LINE) * CACHE_LINE,
    )

    def link(call: Call, sweep: Sweep, own: _Turns) -> tuple[object, ...]:
        words = np.array(call.words, np.int64)
        for index, buffer in call.buffers:
            words[index] = numbers[buffer]
        tasks = (np.minimum(parts * sweep.part_tasks, call.work.tasks) for parts in own)
        return call.kernel, Tensor.wrap(words), *map(Tensor.wrap, tasks)

    lead_ins = np.min([np.searchsorted(t.edges[1:], t.oldest, "right") for t in turns], axis=0)
    work = Work(
        bands,
        sum(call.work.cycles for call in calls),
        own_scratch + CACHE_LINE + max(call.work.scratch_bytes for call in calls),
        claims=1,
    )
    return _chain.call(
        setup,
        work,
        dtype=FLOAT32,
        links=list(map(link, calls, sweeps, turns)),
        windows=[
            (place, Tensor.wrap(window.starts), Tensor.wrap(window.kept))
            for place, window in zip(places, windows, strict=True)
        ],
        outer=[Tensor(buffer, FLOAT32, (), ()) for buffer in outer],
        lead_ins=Tensor.wrap(np.minimum(lead_ins, np.arange(bands))),
        own_scratch=own_scratch,
        timing=timing,
    )


def _take_turns(sweeps: Sequence[Sweep], inner: Collection[Buffer], bands: int) -> list[_Turns]:
    """Divide the calls that end the chain evenly, and the others as their readers need."""
    turns: list[_Turns] = []
    needs = {buffer: (np.full(bands, _NEVER), np.zeros(bands + 1, np.int64)) for buffer in inner}
    for sweep in reversed(sweeps):
        buffer, starts, stops = sweep.written
        if buffer in needs:
            low, high = needs[buffer]
            # Parts that nothing reads run too: what one reports must not depend on the bands.
            edges = np.append(np.searchsorted(starts, high[:-1]), sweep.parts)
            own = _Turns(edges, np.minimum(np.searchsorted(stops, low, "right"), edges[:-1]))
        else:
            edges = np.arange(bands + 1) * sweep.parts // bands
            own = _Turns(edges, edges[:-1])
        turns.insert(0, own)
        for reach in sweep.read:
            if reach.buffer in needs:
                low, high = needs[reach.buffer]
                np.minimum(low, _start_from(reach, own.oldest), out=low)
                np.maximum(high, _stop_before(reach, own.edges), out=high)
    return turns


def _window(buffer: Buffer, sweeps: Sequence[Sweep], turns: Sequence[_Turns]) -> _Window:
    uses = [
        (reach, own.edges)
        for sweep, own in zip(sweeps, turns, strict=True)
        for reach in (sweep.written, *sweep.read)
        if reach.buffer is buffer
    ]
    stops = np.max([_stop_before(reach, edges) for reach, edges in uses], axis=0)
    starts = np.min([stops[1:], *(_start_from(reach, edges[:-1]) for reach, edges in uses)], axis=0)
    starts -= starts % CACHE_LINE
    stops += -stops % CACHE_LINE
    return _Window(starts, np.maximum(stops[:-1] - starts, 0), int((stops[1:] - starts).max()))


def _start_from(reach: Reach, parts: Integers) -> Integers:
    """Return the first byte that these parts, or later ones, touch."""
    return np.append(reach.starts, _NEVER)[parts]


def _stop_before(reach: Reach, parts: Integers) -> Integers:
    """Return the end of what the parts before these touch."""
    return np.append(0, reach.stops)[parts]


@Kernel
def _chain(
    k: KernelBuilder,
    /,
    *,
    links: Table[tuple[Int, Array, Array, Array]],
    windows: Table[tuple[Int, Array, Array]],
    outer: Table[Array],
    lead_ins: Array,
    own_scratch: Int,
    timing: tuple[Array, Array],
) -> None:
    memory = k.scratch.viewed_as("uint8")
    bases, scratch = memory.viewed_as("int64"), (memory + own_scratch).viewed_as("int64")
    is_timed, clocks = timing[0].pointer.read() > 0, timing[1]
    for number in k.range(outer.count):
        (bases + windows.count + number).write(outer.row(number).pointer.address())
    goes_on = k.memo.read().equals(k.first)
    k.memo.write(k.last)
    for band in k.range(goes_on.select(k.first, lead_ins.at(k.first).read()), k.last):
        for number in k.range(windows.count):
            place, starts, kept = windows.row(number)
            start, before = (starts.at(at).read() for at in (band, (band - 1).at_least(0)))
            _move(k, memory + (place + start - before), memory + place, kept.at(band).read())
            (bases + number).write((memory + place).address() - start)
        for number in k.range(links.count):
            address, words, edges, oldest = links.row(number)
            first = edges.at(band).read().at_least(oldest.at(k.first).read())
            last = edges.at(band + 1).read()
            with k.when(first < last):
                with k.when(is_timed):
                    clocks.at(number).fetch_add(0 - k.clock())
                scratch.write(-1)
                pointers = (pointer.address() for pointer in (words.pointer, bases, scratch))
                k.status.set(k.call_address(address, [*pointers, first, last]) | k.status.get())
                with k.when(is_timed):
                    clocks.at(number).fetch_add(k.clock())


def _move(k: KernelBuilder, source: Pointer, target: Pointer, nbytes: Int) -> None:
    """Copy whole cache lines to a lower address."""
    for offset in k.range(0, nbytes, k.target.vector_bytes):
        (target + offset).viewed_as(FLOAT32).store((source + offset).viewed_as(FLOAT32).load())
