"""Further runs of the peer, which show how far rounding alone moves its results."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from convolt.verdicts.kinds import QUANTISED, Arithmetic

Feeds = Mapping[str, Any]
Outputs = Sequence[Any]
Runner = Callable[[Feeds], Outputs]
OpenNudging = Callable[[frozenset[str], float], Runner]
"""Opens the peer on `with_nudged_quantizers`, given the inputs that are nudged and the share."""

_NUDGED_RUNS = 4
_FEWEST_NUDGED = 16


class Witnesses:
    """The peer with its optimisations off, and as it was on nudged inputs.

    The first alone would not do: a file that is optimised already runs the same either way.
    """

    def __init__(
        self,
        peer: Runner,
        open_plain: Callable[[], Runner] | None = None,
        open_nudging: OpenNudging | None = None,
    ) -> None:
        self._peer, self._open_plain = peer, open_plain
        self._open_nudging = open_nudging and functools.cache(open_nudging)

    def plain(self, feeds: Feeds) -> list[Outputs]:
        """Return the unoptimised run, if there is one."""
        try:
            return [] if self._plain is None else [self._plain(feeds)]
        except Exception:  # some nodes run only once they are fused or folded
            self._plain = None
            return []

    def nudged(self, feeds: Feeds, arithmetic: Arithmetic) -> list[Outputs]:
        rng, peer, share = np.random.default_rng(0), self._peer, arithmetic.nudge
        names = frozenset(name for name, x in feeds.items() if _can_be_nudged(x))
        if arithmetic == QUANTISED and self._open_nudging and len(names) < len(feeds):
            with contextlib.suppress(Exception):  # the peer as it was is the stricter witness
                peer = self._open_nudging(names, share)
        runs = []
        for _ in range(_NUDGED_RUNS):
            nudged = {n: _nudged(x, share, rng) if n in names else x for n, x in feeds.items()}
            with contextlib.suppress(Exception):  # fewer witnesses only make the bounds tighter
                runs.append(peer(nudged))
        return runs

    @functools.cached_property
    def _plain(self) -> Runner | None:
        return None if self._open_plain is None else self._open_plain()


def _can_be_nudged(feed: Any) -> bool:
    """Images and features can. Sizes, thresholds and indices are short or integers, and stay."""
    if not isinstance(feed, np.ndarray) or feed.size < _FEWEST_NUDGED:
        return False
    return feed.dtype.kind == "f" or bool(feed.dtype == np.uint8 and feed.max() > 1)


def _nudged(feed: Any, share: float, rng: np.random.Generator) -> Any:
    if feed.dtype == np.uint8:
        return feed ^ (rng.random(feed.shape) < share)
    return (feed * (1 + share * rng.uniform(-1, 1, feed.shape))).astype(feed.dtype)
