"""One small function per operator. Importing them registers them."""

from convolt.lower.operators import (
    conv,
    einsum,
    indexing,
    matmul,
    movement,
    normalization,
    padding,
    pool,
    ranges,
    recurrent,
    reduce,
    resize,
    running,
    sampling,
    selection,
)

__all__ = [
    "conv",
    "einsum",
    "indexing",
    "matmul",
    "movement",
    "normalization",
    "padding",
    "pool",
    "ranges",
    "recurrent",
    "reduce",
    "resize",
    "running",
    "sampling",
    "selection",
]
