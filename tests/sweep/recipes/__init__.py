"""A recipe fills in a draw with inputs and attributes that the specification allows."""

from tests.sweep.recipes import (  # noqa: F401
    attention,
    classical,
    control,
    elementwise,
    indexing,
    layers,
    movement,
    quantised,
    random,
    reductions,
    sampling,
    sequences,
    signal,
    text,
    windows,
)
