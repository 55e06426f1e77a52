"""One small function per operator. Importing them registers them."""

from convolt.lower.operators import (
    conv,
    indexing,
    matmul,
    movement,
    normalization,
    pool,
    recurrent,
    reduce,
    resize,
    sampling,
)

__all__ = [
    "conv",
    "indexing",
    "matmul",
    "movement",
    "normalization",
    "pool",
    "recurrent",
    "reduce",
    "resize",
    "sampling",
]
