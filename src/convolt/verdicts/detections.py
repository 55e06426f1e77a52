"""Judge the outputs that depend on a choice of rows, where a near tie may fall either way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from convolt.accuracy import compare
from convolt.verdicts.rows import Array, Matcher, Table
from convolt.verdicts.spread import MARGIN

Run = Sequence[Array]

_MOST_STRAYS = 0.25  # of the rows, however unsteady the peer is


def problem_with_rows(actual: Run, peers: Sequence[Run], share: float, batch: int) -> str | None:
    """Say why the rows are not the peer's, if they are not. Its first run is the reference.

    A row may be in any of the peer's runs, and be absent if one of them lacks it. Beyond those,
    rows may stray in proportion to how many do when one of those runs is judged by the others.
    """
    for found, expected in zip(actual, peers[0], strict=True):
        if (found.dtype, found.ndim) != (expected.dtype, expected.ndim):
            return compare(found, expected).problem
    runs = [actual, *peers]
    images = [runs]
    if _is_batched(runs, batch):
        images = [[[x[image] for x in run] for run in runs] for image in range(batch)]
    return next(filter(None, (_problem_in_image(image, share) for image in images)), None)


def _is_batched(runs: Sequence[Run], batch: int) -> bool:
    """Return whether the first axis counts images. For boxes beside a vector, it counts rows."""
    ranks = [x.ndim for x in runs[0]]
    is_one_box = ranks.count(2) == 1 and set(ranks) == {1, 2}
    return not is_one_box and all(x.shape[:1] == (batch,) for run in runs for x in run)


def _problem_in_image(runs: Sequence[Run], share: float) -> str | None:
    groups = defaultdict(list)
    for outputs in zip(*runs, strict=True):
        groups[tuple(x.shape[:1] for x in outputs)].append(outputs)
    counts = [np.ravel(lengths) for lengths in groups if lengths[0]]
    for members in groups.values():
        kept = [outputs for outputs in members if not _is_count(outputs, counts)]
        # Masks jump where a box's edge is rounded, which must not excuse wrong boxes.
        narrow = [outputs for outputs in kept if outputs[0].ndim <= 2]
        for columns in [narrow, kept] if len(narrow) < len(kept) else [kept]:
            tables = [[np.atleast_1d(x) for x in table] for table in zip(*columns, strict=True)]
            if tables and (problem := next(_problems(tables[0], tables[1:], share), None)):
                return problem
    return None


def _is_count(outputs: Sequence[Array], counts: Sequence[Array]) -> bool:
    """Return whether an output is, in every run, the number of rows of another."""
    numbers = np.concatenate([x.ravel()[:2] for x in outputs])
    return any(np.array_equal(numbers, lengths) for lengths in counts)


def _problems(table: Table, peers: Sequence[Table], share: float) -> Iterator[str]:
    reference = peers[0]
    for found, expected in zip(table, reference, strict=True):
        if found.shape[1:] != expected.shape[1:]:
            yield f"got {list(found.shape)}, expected {list(expected.shape)}"
    peers = [run for run in peers if [x.shape[1:] for x in run] == [x.shape[1:] for x in table]]
    matcher = Matcher([np.concatenate(columns) for columns in zip(*peers, strict=True)], share)
    count, expected_count = len(table[0]), len(reference[0])
    extra, missing = _strays(matcher, table, peers)
    own = [
        max(_strays(matcher, run, [*peers[:index], *peers[index + 1 :]]))
        for index, run in enumerate(peers)
        if len(peers) > 1 and (extra or missing)
    ]
    allowed = min(MARGIN * max(own, default=0), int(_MOST_STRAYS * expected_count))
    if extra > allowed:
        yield f"{extra} of {count} rows match none of the peer's"
    if missing > allowed:
        yield f"{missing} of {expected_count} rows are missing"
    if not matcher.keeps_order(table, peers):
        yield "the rows are not in the order of their scores"


def _strays(matcher: Matcher, table: Table, runs: Sequence[Table]) -> tuple[int, int]:
    """Count a table's rows that no run has, and the rows that it lacks although all have them."""
    first = runs[0]
    ours = [matcher.pairs(table, run) for run in runs]
    steady = set(range(len(first[0]))).intersection(*(matcher.pairs(first, x) for x in runs[1:]))
    shortfall = min(len(run[0]) for run in runs) - len(table[0])
    extra = len(table[0]) - len(set().union(*ours))
    return extra, max(len(steady - set(ours[0].values())), shortfall)
