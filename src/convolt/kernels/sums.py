"""Sums too long for one running total, whose rounding errors can all lean the same way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from convolt.codegen import FLOAT64, Builder, Index, Variable, Vec

RUN = 256
"""About how many terms a long sum adds up in the vectors' type before it carries them."""


class LongSums:
    """Keeps running sums short, by carrying them into float64 totals."""

    def __init__(self, k: Builder, sums: Sequence[Variable[Vec]]) -> None:
        self._k, self._sums = k, sums
        self._totals = [Variable(k.constant(0, FLOAT64)) for _ in sums]
        self._pending = Variable(k.integer(0))

    def runs(self, terms: Index) -> Iterator[tuple[Index, Index]]:
        """Loop over some terms in runs, giving the start and the length of each."""
        for start in self._k.range(0, terms, RUN):
            length = (terms - start).at_most(RUN)
            yield start, length
            self.count(length)

    def count(self, terms: Index = 1) -> None:
        """Note that each sum has taken more terms, and carry once they make a run.

        Count skipped terms too: which are skipped may depend on the tile, but the bits must not.
        """
        self._pending.set(self._pending.get() + terms)
        with self._k.when(self._pending.get() >= RUN):
            for running, total in zip(self._sums, self._totals, strict=True):
                total.set(total.get() + running.get().cast(FLOAT64))
                running.set(self._k.constant(0))
            self._pending.set(self._k.integer(0))

    def finish(self) -> None:
        """Leave the whole of each sum in its own variable."""
        for running, total in zip(self._sums, self._totals, strict=True):
            running.set((total.get() + running.get().cast(FLOAT64)).cast(self._k.dtype))


class PlainSums(LongSums):
    """For sums that are short enough as they are. It emits no code."""

    def __init__(self) -> None: ...

    def runs(self, terms: Index) -> Iterator[tuple[Index, Index]]:
        yield 0, terms

    def count(self, terms: Index = 1) -> None: ...

    def finish(self) -> None: ...


def guard_sums(k: Builder, sums: Sequence[Variable[Vec]], *, is_long: bool) -> LongSums:
    return LongSums(k, sums) if is_long else PlainSums()
