"""Hold a recorder's plans against those that are described afresh. Neither is compiled or run."""

import re
from collections import Counter

import numpy as np
import onnx
import pytest

import convolt
from convolt.errors import ConvoltError
from convolt.execute.native import NativeStage
from convolt.lower.stage import InputSpec
from convolt.plan.builder import PlanBuilder
from convolt.plan.plan import Plan
from convolt.plan.replay import Recorder
from convolt.plan.script import Scripted
from convolt.plan.store import WeightStore
from convolt.runtime import Setup


def with_any_sizes(model: onnx.ModelProto, axes=None) -> bytes:
    """Return the model without the sizes of its inputs, on some axes or on all."""
    for number, info in enumerate(model.graph.input):
        for axis, size in enumerate(info.type.tensor_type.shape.dim):
            if axes is None or axis in axes:
                size.dim_param = f"size{number}_{axis}"
    return model.SerializeToString()


class Comparison:
    """For one stage. `lowered` counts the parts that the last size has had to lower again."""

    def __init__(self, stage: NativeStage, threads: int = 2) -> None:
        self._lowering, settings, self._threads = stage._lowering, stage._settings, threads
        self._setup = Setup(
            settings.target, fits_tiles=False, threads=threads, is_fast=settings.is_fast
        )
        self._store, self.lowered = WeightStore(self._setup), Counter()
        script = self._lowering.script
        counting = script._replace(parts=[self._counting(part) for part in script.parts])
        self._recorder = Recorder(counting, self._setup, self._store, frozenset())

    @staticmethod
    def of(model: bytes, threads: int = 2, **options) -> "Comparison":
        (stage,) = convolt.InferenceSession(model, **options)._engine._runner.stages
        return Comparison(stage, threads)

    def check_shapes(self, *shapes, dtype=np.float32) -> bool:
        return self.check([InputSpec(tuple(shape), np.dtype(dtype), None) for shape in shapes])

    def check(self, specs) -> bool:
        """Assert that both ways give the same plan or error. Return whether one was replayed."""
        self.lowered.clear()
        try:
            fresh = self._described(specs)
        except ConvoltError as error:
            with pytest.raises(type(error), match=f"^{re.escape(str(error))}$"):
                self._replayed(specs) or self._described(specs)
            return False
        if (replayed := self._replayed(specs)) is not None:
            assert _facts(replayed.plan) == _facts(fresh), specs
        return replayed is not None

    def _counting(self, part):
        def counted(b, values):
            self.lowered[part] += 1
            part(b, values)

        return counted

    def _replayed(self, specs):
        return self._recorder.plan(self._lowering.inputs(specs), self._threads, ())

    def _described(self, specs) -> Plan:
        describe = Scripted(self._lowering.script, self._lowering.inputs(specs))
        while True:
            b = PlanBuilder(self._setup, self._store, frozenset())
            ports = describe(b)
            if self._store.pack():
                return Plan.of(b, ports, self._threads, chains=False)


def _facts(plan: Plan) -> dict:
    blueprint = plan.blueprint
    return {
        **blueprint._asdict(),
        "table": blueprint.table.tolist(),
        "constants": {at: x.name or _array(x.contents()) for at, x in blueprint.constants},
        "outputs": [(*y[:3], y.known is None or _array(y.known)) for y in plan.outputs],
        "checks": [check._replace(found=check.found[1:]) for check in plan.index_checks],
        "edges": (plan.step_edges, plan.call_edges),
    }


def _array(x: np.ndarray) -> tuple:
    return x.dtype, x.shape, x.tobytes()
