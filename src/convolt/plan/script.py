"""A description in parts, which a `Recorder` can replay one by one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from convolt.plan.builder import PlanBuilder
from convolt.plan.plan import Ports

Part = Callable[[PlanBuilder, MutableMapping[Any, Any]], None]
"""Emits steps, and adds its results to some named values. It depends on nothing else."""

PORTS = "ports"
"""The name under which the last part leaves the `Ports`."""


class Script(NamedTuple):
    parts: Sequence[Part]
    weights: Mapping[Any, Any]
    sizes: Collection[Any]
    """The names of the static values that are always the same few integers in a row."""


@dataclass(frozen=True)
class Scripted:
    """Describes a plan by running a script on some inputs."""

    script: Script
    inputs: Mapping[Any, Any]

    def __call__(self, b: PlanBuilder) -> Ports:
        values = {**self.script.weights, **self.inputs}
        for part in self.script.parts:
            part(b, values)
        return cast("Ports", values[PORTS])
