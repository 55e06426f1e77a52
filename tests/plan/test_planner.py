"""Plans are data, and packing, compiling and linking come after them."""

import io
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

from convolt.codegen import current_target
from convolt.geometry import Window
from convolt.kernels.epilogue.mapped import Formula
from convolt.plan.builder import PlanBuilder
from convolt.plan.conv import Layer, convolve
from convolt.plan.plan import Plan, Ports
from convolt.plan.planner import Planner, Request
from convolt.plan.store import WeightStore
from convolt.runtime import Buffer, Setup, Tensor, kernel
from tests.support.graphs import Graph, dynamic_network

RUN_STORED_PLAN = """
import pickle, sys
from convolt.plan.linked import LinkedPlan
from convolt.runtime import Buffer, Workspace

weights, x = pickle.load(sys.stdin.buffer)
reader = pickle.Unpickler(sys.stdin.buffer)
reader.persistent_load = lambda name: Buffer(0, weights[name])
results = LinkedPlan(reader.load(), exact=None).run(Workspace(), [x])
assert "onnx" not in sys.modules
pickle.dump(results, sys.stdout.buffer)
"""


def plans_of(session):
    return [linked.plan for linked in session._engine._runner.stages[0].planner.plans.values()]


def weights_of(plan):
    return {buffer.name: buffer.array for _, buffer in plan.blueprint.constants if buffer.name}


def test_a_plan_runs_in_another_process_without_its_model():
    g = Graph()
    x = g.op("Relu", g.conv(g.input(1, 3, 200, 200), 32, 3, 3, 3))
    x = g.conv(g.conv(g.conv(x, 128, 32, 1, 1), 32, 128, 1, 1), 32, 32, 3, 3)
    session = g.session(x, threads=2)
    (expected,), (plan,) = session.run(None, g.feeds), plans_of(session)
    assert any(variant.kernel.name == "_chain" for _, variant in plan.blueprint.kernels)

    stream = io.BytesIO()
    pickle.dump((weights_of(plan), g.feeds["x0"]), stream)
    start, writer = stream.tell(), pickle.Pickler(stream)
    writer.persistent_id = lambda item: item.name if isinstance(item, Buffer) else None
    writer.dump(plan._replace(steps=[]))
    assert stream.tell() - start < sum(x.nbytes for x in weights_of(plan).values())
    done = subprocess.run(
        [sys.executable, "-c", RUN_STORED_PLAN], input=stream.getvalue(), capture_output=True
    )
    assert not done.returncode, done.stderr.decode()
    np.testing.assert_array_equal(pickle.loads(done.stdout)[0], expected)


def test_plans_share_their_packed_weights_under_the_same_names():
    g, y = dynamic_network()
    first, second = g.session(y), g.session(y)
    for session, side in ((first, 40), (first, 44), (second, 40)):
        session.run(None, {"x0": g.random(1, 3, side, side)})
    small, large, other = map(weights_of, (*plans_of(first), *plans_of(second)))
    assert small.keys() == large.keys() == other.keys()
    assert all(small[name] is large[name] for name in small)


def convolution(b, filters):
    x, y = b.new_image((1, 64, 20, 20)), Tensor.empty((1, 64, 18, 18), order=(0, 2, 3, 1))
    convolve(b, Layer(x, filters, Window.checked((3, 3)), (0, 0), Formula().over(y)))
    return Ports([x], [y])


@pytest.fixture
def filters(rng):
    return Tensor.wrap(rng.standard_normal((1, 64, 64, 3, 3), np.float32), "filters")


def test_making_a_plan_neither_compiles_nor_packs(filters, monkeypatch):
    monkeypatch.delattr(kernel.Variant, "address")
    setup = Setup(current_target())
    b = PlanBuilder(setup, WeightStore(setup), frozenset())
    plan = Plan.of(b, convolution(b, filters), threads=2, chains=True)
    packed = [array for name, array in weights_of(plan).items() if name != "filters"]
    assert packed
    assert all(array is None for array in packed)


def test_one_planner_does_not_wait_for_another(filters):
    has_begun, may_finish = threading.Event(), threading.Event()

    def slowly(b):
        has_begun.set()
        may_finish.wait(60)
        return convolution(b, filters)

    request = Request(slowly, Setup(current_target()), 1, frozenset())
    slow = threading.Thread(target=Planner(1).make, args=("key", request))
    slow.start()
    has_begun.wait()
    Planner(1).make("key", request._replace(describe=lambda b: convolution(b, filters)))
    assert slow.is_alive()
    may_finish.set()
    slow.join()


@pytest.mark.parametrize(
    ("keys", "kept"),
    [([*range(20)], 2), ([0, 1, 2, 3] * 4, 4), ([*range(6)] * 3 + [*range(8)] * 3, 6)],
    ids=["never again", "recurring", "too many"],
)
def test_room_grows_only_for_plans_that_are_needed_again(filters, keys, kept):
    planner = Planner(2, most_recurring=6)
    request = Request(lambda b: convolution(b, filters), Setup(current_target()), 1, frozenset())
    for key in keys:
        planner.make(key, request)
    assert list(planner.plans) == keys[-kept:]
