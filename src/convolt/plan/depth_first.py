"""Choose the runs of calls that go depth first, as chains, and how many bands each gets."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from convolt.codegen import ceil_div
from convolt.runtime import Buffer, Call, Setup, Sweep

DEPTH_FIRST = "depth_first"
"""The name under which this is switched off, like a rewrite."""

_LONGEST = 12  # calls
_SHARE_OF_L2 = 0.9  # that a band may fill
_SMALLEST_SHARE = 0.25  # a smaller buffer stays in L2 anyway
_SPILL_CYCLES_PER_BYTE = 0.08  # for a trip beyond L2 and back
_MOVE_CYCLES_PER_BYTE = 0.04  # for sliding a window
_TURN_CYCLES = 500


class Run(NamedTuple):
    """The calls from start up to stop, as one chain."""

    start: int
    stop: int
    sweeps: list[Sweep]
    inner: list[Buffer]
    bands: int
    gain: float
    """The cycles that it is expected to save."""


class _Link(NamedTuple):
    sweep: Sweep
    cycles: float
    whole: set[Buffer]
    """What any part may read all of, such as weights."""
    resident_bytes: int
    """Those, and its scratch."""
    part_bytes: dict[Buffer, int]
    """The most that one part spans, of each buffer that it moves through."""


def may_chain(setup: Setup, result_bytes: Sequence[int]) -> bool:
    """Return whether steps with such results are worth a search for chains."""
    return max(result_bytes, default=0) >= _SMALLEST_SHARE * setup.target.l2_bytes


def choose_runs(setup: Setup, calls: Sequence[Call], ports: Collection[Buffer]) -> list[Run]:
    """Return runs that do not overlap, and together save the most."""
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for index, call in enumerate(calls):
        for _, buffer in call.buffers:
            if not buffer.is_constant and buffer not in ports:
                first_use.setdefault(buffer, index)
                last_use[buffer] = index
    worth = _SMALLEST_SHARE * setup.target.l2_bytes
    link_at = functools.cache(lambda index: _link(calls[index]))

    def runs_until(stop: int) -> Iterator[Run]:
        links: list[_Link] = []
        read: dict[Buffer, None] = {}
        inner: dict[Buffer, None] = {}
        for start in range(stop - 1, max(0, stop - _LONGEST) - 1, -1):
            is_large = any([b.nbytes >= worth and b in last_use for _, b in calls[start].buffers])
            link = link_at(start) if is_large else None
            if link is None:
                return
            links.insert(0, link)
            read.update(dict.fromkeys(reach.buffer for reach in link.sweep.read))
            written = link.sweep.written.buffer
            if any([written in later.whole for later in links]):
                return
            if written in read:
                if last_use.get(written, stop) >= stop:
                    return
                inner[written] = None
            if inner and all(first_use[buffer] >= start for buffer in inner):
                bands, gain = _weigh(setup, links, inner)
                yield Run(start, stop, [link.sweep for link in links], list(inner), bands, gain)

    best: list[tuple[float, list[Run]]] = [(0, [])]
    for stop in range(1, len(calls) + 1):
        options = [(best[r.start][0] + r.gain, [*best[r.start][1], r]) for r in runs_until(stop)]
        best.append(max([best[-1], *options], key=lambda option: option[0]))
    return best[-1][1]


def _link(call: Call) -> _Link | None:
    if call.work.sweep is None or not call.work.tasks:
        return None
    sweep = call.work.sweep()
    if any(reach.buffer is sweep.written.buffer for reach in sweep.read):
        return None
    # Counting matters: a matrix times itself is swept as one factor, and read whole as the other.
    swept = Counter([reach.buffer for reach in (sweep.written, *sweep.read)])
    whole = set(Counter([buffer for _, buffer in call.buffers]) - swept)
    return _Link(
        sweep,
        call.work.cycles,
        whole,
        call.work.scratch_bytes + sum(buffer.nbytes for buffer in whole),
        {r.buffer: int((r.stops - r.starts).max()) for r in (sweep.written, *sweep.read)},
    )


def _weigh(setup: Setup, links: Sequence[_Link], inner: Collection[Buffer]) -> tuple[int, float]:
    """Return the fewest bands whose memory fits the cache, and the cycles saved."""
    halos, threads = dict.fromkeys(inner, 0), setup.threads
    for link in links:
        for buffer, size in link.part_bytes.items():
            if buffer in halos:
                halos[buffer] += size // 2
    halo = sum(halos.values())
    room = _SHARE_OF_L2 * setup.target.l2_bytes - halo - sum(link.resident_bytes for link in links)
    if room < halo / 2:
        return 0, 0
    streamed = {buffer for link in links for buffer in link.part_bytes}
    bands = threads * ceil_div(sum(buffer.nbytes for buffer in streamed), int(room) * threads + 1)
    if bands > links[-1].sweep.parts:
        return 0, 0
    # A thread that starts in the middle repeats each call as far back as its readers lag.
    lag, repeated = 0.0, 0.0
    for link in reversed(links):
        buffer = link.sweep.written.buffer
        lag += halos.get(buffer, 0) / max(1, buffer.nbytes)
        repeated += lag * link.cycles
    saved = _SPILL_CYCLES_PER_BYTE * sum(buffer.nbytes for buffer in inner)
    turns = bands * (halo * _MOVE_CYCLES_PER_BYTE + len(links) * _TURN_CYCLES)
    return bands, saved - turns - (threads - 1) * repeated
