"""`enable_profiling`: a session's steps as Chrome trace events, with ONNX Runtime's fields."""

from __future__ import annotations

import json
import math
import os
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convolt.files import writing
from convolt.inference.environment import CPU_PROVIDER
from convolt.inference.warning import warn_caller

if TYPE_CHECKING:
    from convolt.plan import Trace

MOST_EVENTS = 1_000_000


class Profile:
    """Times are in microseconds from its start."""

    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin, self._process = (
            time.time_ns(),
            time.perf_counter(),
            os.getpid(),
        )
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self._path = Path(f"{prefix}_{stamp}.json").absolute()
        self._events: list[dict[str, Any]] = []

    def now(self) -> float:
        return 1e6 * (time.perf_counter() - self._origin)

    def add_phase(self, name: str, start: float) -> None:
        """Record something that began at start, and has just ended."""
        self._add("Session", name, start, self.now() - start, {})

    def add_run(self, trace: Trace, start: float) -> None:
        """Steps are drawn end to end: a trace has their lengths, but not the gaps between them."""
        end, position = self.now(), start
        for index, step in enumerate(trace.steps):
            details = {
                "op_name": "+".join(step.operators) or step.algorithm,
                "provider": CPU_PROVIDER,
                "node_index": str(index),
                "nodes": step.nodes,
                "algorithm": step.algorithm,
                "input_shapes": step.input_shapes,
                "output_shape": step.shape,
                "flops": step.flops,
                "bytes": step.bytes,
            }
            name = f"{step.nodes[0] if step.nodes else step.algorithm}_kernel_time"
            self._add("Node", name, position, 1e6 * step.seconds, details)
            position += 1e6 * step.seconds
        self._add("Session", "model_run", start, end - start, {})

    def save(self) -> str:
        """Write the file, and return its path."""
        if len(self._events) >= MOST_EVENTS:
            warn_caller(f"{self._path} has only the first {MOST_EVENTS} events")
        lines = ",\n".join(json.dumps(event, default=int) for event in self._events[:])
        with writing(self._path) as file:
            file.write(f"[\n{lines}\n]\n".encode())
        return str(self._path)

    def save_if_owner(self) -> None:
        """A forked child must not replace its parent's file as it exits."""
        if os.getpid() == self._process:
            self.save()

    def _add(
        self, category: str, name: str, start: float, length: float, details: dict[str, Any]
    ) -> None:
        if len(self._events) < MOST_EVENTS:
            where = {"cat": category, "pid": os.getpid(), "tid": threading.get_native_id()}
            when = {"ph": "X", "ts": math.floor(start), "dur": round(length)}
            self._events.append({"name": name, **where, **when, "args": details})
