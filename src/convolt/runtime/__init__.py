"""Tensors, kernel calls, and the workers and arena that run them."""

from convolt.runtime.apart import Course, apart
from convolt.runtime.blueprint import Blueprint, Stencil
from convolt.runtime.chain import chain
from convolt.runtime.executable import Executable, Workspace, run_once
from convolt.runtime.filling import Filling, filled_by
from convolt.runtime.kernel import Call, Composite, Kernel, KernelBuilder, Work
from convolt.runtime.results import Output, new_result
from convolt.runtime.routine import Routine
from convolt.runtime.setup import Schedule, Setup
from convolt.runtime.status import Status
from convolt.runtime.sweep import Integers, Point, Reach, Sweep
from convolt.runtime.tensor import (
    Buffer,
    Shape,
    Tensor,
    Varying,
    address_of,
    aligned_empty,
    aligned_zeros,
    coalesce,
    dense,
)
from convolt.runtime.workers import thread_count

__all__ = [
    "Blueprint",
    "Buffer",
    "Call",
    "Composite",
    "Course",
    "Executable",
    "Filling",
    "Integers",
    "Kernel",
    "KernelBuilder",
    "Output",
    "Point",
    "Reach",
    "Routine",
    "Schedule",
    "Setup",
    "Shape",
    "Status",
    "Stencil",
    "Sweep",
    "Tensor",
    "Varying",
    "Work",
    "Workspace",
    "address_of",
    "aligned_empty",
    "aligned_zeros",
    "apart",
    "chain",
    "coalesce",
    "dense",
    "filled_by",
    "new_result",
    "run_once",
    "thread_count",
]
