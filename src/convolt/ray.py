"""A model as a callable for Ray Data's `map_batches`. It needs the `ray` extra."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from convolt.errors import InputError
from convolt.graph import Source
from convolt.inference import InferenceSession


class Predictor:
    """Give Ray the class, so that each worker compiles for its own CPU.

    `dataset.map_batches(Predictor, fn_constructor_args=[model], num_cpus=2)`
    """

    def __init__(
        self,
        model: Source,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        threads: int | None = None,
    ) -> None:
        """Inputs maps the model's input names to columns; by default, the names are the same."""
        self.session = InferenceSession(
            model, threads=_assigned_cpus() if threads is None else threads
        )
        names = [port.name for port in self.session.get_inputs()]
        self._columns = {name: name for name in names} | dict(inputs or {})
        self._outputs = list(outputs or (port.name for port in self.session.get_outputs()))

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Return the outputs, and the columns that were not fed, such as ids."""
        if missing := [column for column in self._columns.values() if column not in batch]:
            raise InputError(
                f"the batch has no column {missing[0]!r}, only {list(batch)}; map the inputs"
            )
        kept = {
            name: column for name, column in batch.items() if name not in self._columns.values()
        }
        if clashes := [name for name in self._outputs if name in kept]:
            raise InputError(
                f"the output {clashes[0]!r} would overwrite a column; rename that column"
            )
        feeds = {name: batch[column] for name, column in self._columns.items()}
        parts = [self.session.run(self._outputs, part) for part in self._divided(feeds)]
        return kept | {
            name: np.concatenate(results)
            for name, *results in zip(self._outputs, *parts, strict=True)
        }

    def _divided(self, feeds: Mapping[str, NDArray[Any]]) -> list[Mapping[str, NDArray[Any]]]:
        """Feed row by row if the model's batch is fixed at 1, or the rows differ in shape."""
        is_single = any(port.shape[:1] == [1] for port in self.session.get_inputs())
        if not is_single and all(feed.dtype != object for feed in feeds.values()):
            return [feeds]
        rows = zip(*feeds.values(), strict=True)
        return [{name: x[None] for name, x in zip(feeds, row, strict=True)} for row in rows]


def _assigned_cpus() -> int | None:
    """Return the CPUs that Ray gave this worker, or None outside one."""
    if not ray.is_initialized() or ray.get_runtime_context().get_task_id() is None:
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
