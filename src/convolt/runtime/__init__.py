"""Tensors, kernel calls, and the workers and arena that run them."""

from convolt.runtime.chain import chain
from convolt.runtime.executable import Executable, Workspace
from convolt.runtime.kernel import Call, Composite, Kernel, KernelBuilder, Work
from convolt.runtime.results import new_result
from convolt.runtime.setup import Schedule, Setup
from convolt.runtime.sweep import Integers, Point, Reach, Sweep
from convolt.runtime.tensor import (
    Buffer,
    Shape,
    Tensor,
    address_of,
    aligned_empty,
    aligned_zeros,
    coalesce,
)
from convolt.runtime.workers import thread_count

__all__ = [
    "Buffer",
    "Call",
    "Composite",
    "Executable",
    "Integers",
    "Kernel",
    "KernelBuilder",
    "Point",
    "Reach",
    "Schedule",
    "Setup",
    "Shape",
    "Sweep",
    "Tensor",
    "Work",
    "Workspace",
    "address_of",
    "aligned_empty",
    "aligned_zeros",
    "chain",
    "coalesce",
    "new_result",
    "thread_count",
]
