"""The ways to say how large a resized axis is."""

from __future__ import annotations

from collections.abc import Sequence

from convolt.errors import ShapeError
from convolt.geometry.resize import Stretch

ROUNDINGS = ("even_down", "even_up", "odd_down", "odd_up")


def resized_sizes(
    sizes: Sequence[int | None],
    *,
    scale: Sequence[float] | None = None,
    keep_odd: bool = False,
    round_to: str | None = None,
) -> tuple[int | None, ...]:
    """Scale sizes, and then round them to even or odd. None and -1 pass through.

    With keep_odd, an odd size n gives `scaled(n - 1) + 1`, so that corners stay on pixels.
    """
    if round_to not in (None, *ROUNDINGS):
        raise ShapeError(f"round_to must be one of {', '.join(ROUNDINGS)}, got {round_to!r}")
    if scale is not None and len(scale) != len(sizes):
        raise ShapeError(f"scale must have {len(sizes)} values, got {list(scale)}")
    results = list(sizes)
    for axis, size in enumerate(sizes):
        if size is None or size == -1:
            continue
        spare = size % 2 if keep_odd else 0
        result = (
            size if scale is None else Stretch.by_scale(size - spare, scale[axis]).after + spare
        )
        if round_to is not None and result % 2 != round_to.startswith("odd"):
            result += 1 if round_to.endswith("up") else -1
        if result < 1:
            raise ShapeError(f"a size of {size} would become {result}; use a larger scale or input")
        results[axis] = result
    return tuple(results)
