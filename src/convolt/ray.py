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
        if self._takes_whole(feeds):
            return kept | dict(
                zip(self._outputs, self.session.run(self._outputs, feeds), strict=True)
            )
        rows = [
            self.session.run(self._outputs, dict(zip(feeds, map(_as_batch, row), strict=True)))
            for row in zip(*feeds.values(), strict=True)
        ]
        return kept | {
            name: _column(results) for name, *results in zip(self._outputs, *rows, strict=True)
        }

    def _takes_whole(self, feeds: Mapping[str, NDArray[Any]]) -> bool:
        """Feed row by row if the model's batch is fixed at 1, or the rows differ in shape."""
        is_single = any(port.shape[:1] == [1] for port in self.session.get_inputs())
        return not is_single and all(feed.dtype != object for feed in feeds.values())


def _as_batch(row: Any) -> Any:
    return np.expand_dims(row, 0) if isinstance(row, np.ndarray | np.generic) else [row]


def _column(results: Sequence[Any]) -> NDArray[Any]:
    """Return one entry per row. As in Ray, entries of different shapes are held as objects."""
    shapes = {result.shape if isinstance(result, np.ndarray) else None for result in results}
    if all(shape and shape[0] == 1 for shape in shapes):
        results = [result[0] for result in results]  # that axis is the batch
    if len(shapes) == 1 and None not in shapes:
        return np.stack(results)
    return np.fromiter(results, object, len(results))


def _assigned_cpus() -> int | None:
    """Return the CPUs that Ray gave this worker, or None outside one."""
    if not ray.is_initialized() or ray.get_runtime_context().get_task_id() is None:
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
