"""How a sliding window multiplies bytes: a channel's inputs from a few rows share one word.

One dot product then takes several taps, and a word serves all the rows of a tile that read it. In
a small group, the members of the group fill the word first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.geometry import Window
from convolt.kernels.conv.groups import Groups
from convolt.kernels.products.dots import Dot
from convolt.kernels.products.packing import pack_words
from convolt.runtime import Setup, Tensor


class Slot(NamedTuple):
    down: int
    """The input row, counted from the tile's first."""
    member: int


class Stacks(NamedTuple):
    """The words that one column of a tile's inputs makes."""

    dot: Dot
    words: tuple[tuple[Slot, ...], ...]
    """The last may repeat a slot, whose weight is then zero."""
    uses: tuple[tuple[int, int, tuple[int | None, ...]], ...]
    """A word, a row of the tile that reads it, and the tap that each slot is for that row."""

    @staticmethod
    def of(dot: Dot, downs: dict[int, list[tuple[int, int]]], group_size: int) -> Stacks:
        """Downs has, for each input row, the pairs of output row and tap that read it."""
        slots = list(itertools.starmap(Slot, itertools.product(downs, range(group_size))))
        words, uses = list[tuple[Slot, ...]](), []
        for start in range(0, len(slots), dot.value):
            word = slots[start : start + dot.value]
            spare = dot.value - len(word)
            for row in sorted({row for slot in word for row, _ in downs[slot.down]}):
                taps = [dict(downs[slot.down]).get(row) for slot in word]
                uses.append((len(words), row, (*taps, *[None] * spare)))
            words.append((*word, *word[-1:] * spare))
        return Stacks(dot, tuple(words), tuple(uses))


def pack_stacks(
    setup: Setup,
    filters: Tensor,
    groups: Groups,
    stacks: Stacks,
    window: Window,
    unrolled: Sequence[int],
) -> Tensor:
    """Turn [channels, group size, *kernel] into [1, vectors, words in order of use, width]."""
    channels, group_size = filters.shape[:2]
    (depth, height, width), (down, across) = window.kernel, unrolled
    looped = depth, height // down, width // across

    def make() -> NDArray[np.int32]:
        split = channels, group_size, *looped[:2], down, looped[2], across
        by_tap = filters.contents().reshape(split).transpose(1, 4, 2, 3, 5, 6, 0)
        slots = np.zeros((*looped, len(stacks.uses), across, channels, stacks.dot.value), np.int16)
        for use, (word, _, taps) in enumerate(stacks.uses):
            for place, (slot, tap) in enumerate(zip(stacks.words[word], taps, strict=True)):
                if tap is not None:
                    slots[..., use, :, :, place] = by_tap[slot.member, tap]
        return stacks.dot.words(slots, -1).reshape(1, -1, channels)

    shape = 1, math.prod(looped) * len(stacks.uses) * across, channels
    return pack_words(setup, groups.panels(setup.lanes()), shape, make)
