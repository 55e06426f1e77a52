"""An account of one run, for people: what each step did and how long it took."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from convolt.plan.builder import Step
from convolt.plan.values import is_channels_last
from convolt.runtime import Shape


@dataclass(frozen=True)
class StepReport:
    algorithm: str
    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    input_shapes: tuple[Shape, ...]
    shape: Shape
    layout: str
    flops: int
    """Those of the operator's definition, whatever the algorithm saves."""
    bytes: int
    """The traffic that cannot be avoided: inputs, weights and result, once each."""
    native: bool
    seconds: float
    precision: str = ""
    """The type in which a kernel's operator multiplies."""

    @staticmethod
    def of(step: Step, seconds: float) -> StepReport:
        origin, result = step.origin, step.result
        layout = (
            "channels-last"
            if is_channels_last(result)
            else "plain"
            if result.is_contiguous
            else "strided"
        )
        inputs = tuple(value.shape for value in step.inputs)
        traffic = sum(
            math.prod(value.shape) * value.dtype.itemsize for value in (*step.inputs, result)
        )
        return StepReport(
            step.algorithm,
            origin.names,
            origin.operators,
            inputs,
            result.shape,
            layout,
            step.flops,
            traffic,
            True,
            seconds,
            step.precision,
        )


@dataclass
class Trace:
    steps: list[StepReport] = field(default_factory=list)
    arena_bytes: int = 0
    is_outline: bool = False
    """Whether only the steps are wanted, so that work may be skipped and results be wrong."""
