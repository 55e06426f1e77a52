"""One small function per operator. Importing them registers them."""

from convolt.plan.lowerings import (
    conv,
    conv_transpose,
    indexing,
    matmul,
    movement,
    normalization,
    pool,
    recurrent,
    reduce,
    resize,
)

__all__ = [
    "conv",
    "conv_transpose",
    "indexing",
    "matmul",
    "movement",
    "normalization",
    "pool",
    "recurrent",
    "reduce",
    "resize",
]
