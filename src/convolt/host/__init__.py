"""Operators in NumPy: for what has no kernel, for other types, and for constants.

There is one small function per operator and opset, in a file per family. Importing them registers
them.
"""

from convolt.host import (  # noqa: F401
    activations,
    arithmetic,
    casting,
    classical,
    composites,
    conv,
    creation,
    detection,
    indexing,
    matmul,
    movement,
    normalization,
    packing,
    pool,
    quantized,
    random,
    recurrent,
    reduce,
    resize,
    sampling,
    selection,
    sequences,
    signal,
    support_vectors,
    suppression,
    text,
    trees,
)
from convolt.host.registry import HOST_OPERATORS, HostOperator, find_host_operator

__all__ = ["HOST_OPERATORS", "HostOperator", "find_host_operator"]
