"""Run a region on the engine, with a session for each set of weights that it is called with."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convolt.dynamo.admission import Leftover, Report, value_of
from convolt.dynamo.region import Region
from convolt.dynamo.translation import inverse, memory_order, translate
from convolt.dynamo.watch import Watch
from convolt.errors import ModelError, ShapeError
from convolt.inference import InferenceSession, SessionOptions
from convolt.runtime.workers import lending
from convolt.torch.bridge import team

_CALLS_THAT_REPAY_PACKING = 32
_LARGEST_MODEL = 2**31 - 2**26  # protobuf's limit, less room for the nodes
_ERRORS_ONLY = 3
_address = Tensor.const_data_ptr  # type: ignore[attr-defined]


@dataclass
class _Packed:
    """What is known of one set of weights, since they last changed."""

    watch: Watch
    owners: list[weakref.ref[torch.UntypedStorage]]
    """When one of these is freed, so is the session."""
    calls: int = 0
    session: InferenceSession | None = None


class RegionRunner:
    """Modules of one class share a graph, so the weights may differ from call to call.

    Packing costs as much as dozens of calls. Each time that weights change before it has paid off,
    as a teacher's do in training, the next wait twice as long for it, and run in PyTorch meanwhile.
    """

    def __init__(self, region: Region, options: Mapping[str, Any], report: Report) -> None:
        self._region, self._options, self._report = region, options, report
        self._weight_count = len(region.fold.graph.find_nodes(op="placeholder"))
        constants: Any = region.fold.graph.output_node().args[0]
        inputs = region.body.graph.find_nodes(op="placeholder")[len(constants) :]
        results: Any = region.body.graph.output_node().args[0]
        self._input_orders = list(map(memory_order, inputs))
        self._result_axes = [order and inverse(order) for order in map(memory_order, results)]
        self._gives_size = [not isinstance(value_of(node), Tensor) for node in results]
        self._packed: dict[tuple[int, ...], _Packed] = {}
        self._names: list[str] = []
        self._patience = 0
        self._is_refused = False

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        weights, inputs = arguments[: self._weight_count], arguments[self._weight_count :]
        if not self._is_refused:
            threads, address = team(torch.get_num_threads())
            try:
                with lending(address):
                    if (session := self._session(weights, threads)) is not None:
                        return self._run(session, inputs)
            except (ModelError, ShapeError) as error:
                self._is_refused = True
                self._packed.clear()
                self._report(Leftover("a region", "all", str(error)))
        results: Sequence[Any] = self._region.body(*self._region.fold(*weights), *inputs)
        return results

    def _run(self, session: InferenceSession, inputs: Sequence[Any]) -> list[Any]:
        feeds = {
            name: _as_array(x if order is None else x.permute(order))
            for name, x, order in zip(self._names, inputs, self._input_orders, strict=True)
        }
        described = zip(session.run(None, feeds), self._result_axes, self._gives_size, strict=True)
        return [
            int(y) if is_size else torch.from_numpy(y if axes is None else y.transpose(axes))
            for y, axes, is_size in described
        ]

    def _session(self, weights: Sequence[Tensor], threads: int) -> InferenceSession | None:
        place = tuple(map(_address, weights))
        packed = self._packed.get(place)
        if packed is None:
            owners = [
                weakref.ref(w.untyped_storage(), lambda _: self._drop(place)) for w in weights
            ]
            packed = self._packed[place] = _Packed(Watch(weights), owners)
        elif packed.watch.has_changed(weights):
            self._drop(place)
            packed = self._packed[place] = _Packed(packed.watch, packed.owners)
        packed.calls += 1
        if packed.session is None and packed.calls > self._patience:
            packed.session = self._load(weights, threads)
        return packed.session

    def _drop(self, place: tuple[int, ...]) -> None:
        packed = self._packed.pop(place, None)
        if packed is not None and packed.session is not None:
            has_paid = packed.calls - self._patience >= _CALLS_THAT_REPAY_PACKING
            self._patience = 0 if has_paid else 2 * self._patience + 1

    def _load(self, weights: Sequence[Tensor], threads: int) -> InferenceSession:
        constants = self._region.fold(*weights)
        if sum(constant.nbytes for constant in constants) > _LARGEST_MODEL:
            raise ModelError("the weights do not fit in an ONNX model, of 2 GiB")
        options = SessionOptions()
        options.log_severity_level = _ERRORS_ONLY  # its warnings name nodes that no user wrote
        model = translate(self._region.body, constants)
        session = InferenceSession(model, options, threads=threads, **self._options)
        self._names = [port.name for port in session.get_inputs()]
        return session


def _as_array(x: Tensor | int) -> np.ndarray[Any, Any]:
    """Unlike `Tensor.numpy`, this leaves the tensor free to be resized."""
    if isinstance(x, Tensor):
        return np.from_dlpack(x.detach().resolve_neg())
    return np.array(x, np.int64)
