"""From a rewritten graph and input shapes to steps, layouts, algorithms and buffers."""

from convolt.plan.trace import StepReport, Trace

__all__ = ["StepReport", "Trace"]
