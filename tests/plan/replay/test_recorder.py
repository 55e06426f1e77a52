"""A replayed plan is the one that describing would give, word for word, whatever came before."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convolt
from convolt.accuracy import compare
from convolt.errors import InputError
from convolt.lower.stage import InputSpec
from convolt.plan.replay import recorder
from convolt.testing import floats, ints, networks, on_onnxruntime
from tests.support import quantized
from tests.support.graphs import Graph, dynamic_network
from tests.support.replay import Comparison, with_any_sizes


@given(networks(), st.integers(0, 2**16))
def test_random_networks_on_random_sizes(program, seed):
    """HYPOTHESIS_PROFILE=long makes this a long scan."""
    dice, (batch, channels, *sides) = random.Random(seed), program.feeds["x0"].shape
    comparison = Comparison.of(
        with_any_sizes(program.model(), (0, 2, 3)),
        threads=dice.randint(1, 3),
        precision=dice.choice(["float32", "float32", "fast"]),
    )
    for _ in range(10):
        drawn = [dice.choice([n, dice.randint(1, 8), dice.randint(1, 99)]) for n in sides]
        comparison.check_shapes((dice.choice([batch] * 4 + [0, 3]), channels, *drawn))


def reader():
    """Return a text recogniser: convolutions, a gate, pooling, and attention along the line."""
    g = Graph(opset=21)
    x = g.conv(g.input(1, 3, 8, 40, dynamic=[3]), 32, 3, 3, 3, pads=(1,) * 4, strides=(2, 2))
    x = g.op("Concat", x, g.conv(g.op("Relu", x), 32, 32, 3, 3, pads=(1,) * 4), axis=1)
    x = g.conv(x, 64, 1, 3, 3, pads=(1,) * 4, group=64)
    x = g.op("Mul", x, g.op("Sigmoid", g.conv(g.op("GlobalAveragePool", x), 64, 64, 1, 1)))
    x = g.op("AveragePool", g.conv(x, 32, 64, 1, 1), kernel_shape=(4, 2), strides=(4, 2))
    length = g.op("Slice", g.op("Shape", x), ints(3), ints(4))
    rows = g.op("Transpose", g.op("Squeeze", x, ints(2)), perm=(0, 2, 1))
    heads = g.op("Reshape", rows, g.op("Concat", ints(1), length, ints(2, 16), axis=0))
    q, k = (g.op("Transpose", heads, perm=perm) for perm in ((0, 2, 1, 3), (0, 2, 3, 1)))
    y = g.op("MatMul", g.op("Softmax", g.op("MatMul", q, k)), q)
    y = g.op("Slice", y, ints(1), g.op("Sub", length, ints(1)), ints(2))
    return g, g.op("Softmax", g.op("MatMul", y, g.weight(16, 50)))


def test_a_stream_of_widths_soon_lowers_nothing():
    g, y = reader()
    comparison, lowered = Comparison.of(g.model(y).SerializeToString()), []
    for width in random.Random(0).sample(range(16, 400), 120):
        assert comparison.check_shapes((1, 3, 8, width))
        lowered.append(comparison.lowered.total())
    assert sum(lowered[60:]) < lowered[0]
    assert np.median(lowered[10:]) == 0


def test_a_part_that_cannot_be_recorded_is_the_only_one_lowered():
    g, y = dynamic_network()
    model = g.model(g.conv(y, 16, 16, 1, 1)).SerializeToString()
    comparison = Comparison.of(model, threads=1)
    for sides in ((40, 44), (48, 60), (52, 64), (52, 66), (52, 68)):
        assert comparison.check_shapes((1, 3, *sides))
    assert [part.args[0].first.op_type for part in comparison.lowered] == ["Resize"]


def test_such_a_part_adds_nothing_to_the_record():
    g = Graph()
    x = g.conv(g.input(1, 16, 9, 9, dynamic=[3]), 16, 16, 1, 1)
    ramp = g.op("Range", np.array(0), g.op("Gather", g.op("Shape", x), np.array(3)), np.array(1))
    y = g.op("Add", g.op("Add", g.conv(x, 16, 16, 1, 1), x), g.op("Cast", ramp, to=1))
    comparison, slots = Comparison.of(g.model(y).SerializeToString()), []
    for width in range(30, 50):
        assert comparison.check_shapes((1, 16, 9, width))
        slots.append(len(comparison._recorder._tape.numbers))
    assert slots[5] == slots[-1]


def arithmetic(g, x):
    shape = g.op("Shape", x)
    height, width = (g.op("Gather", shape, ints(axis)) for axis in (2, 3))
    half = g.op("Div", g.op("Sub", width, ints(9)), ints(2))  # truncated, and not floored
    rest = g.op("Cast", g.op("Cast", g.op("Mod", height, ints(3)), to=6), to=7)
    stop = g.op("Where", g.op("Less", height, ints(7)), g.op("Neg", rest), g.op("Max", half, rest))
    return g.op("Slice", x, g.op("Min", half, rest), stop, ints(3)), g.op("Mul", shape, width)


def masked_twice(g, x):
    mask, keys = g.op("MatMul", x, g.op("Transpose", x, perm=(0, 1, 3, 2))), x
    for _ in range(2):
        scores = g.op("MatMul", x, g.op("Transpose", keys, perm=(0, 1, 3, 2)))
        keys = g.op("MatMul", g.op("Softmax", g.op("Add", scores, mask)), x)
    return [keys]


def positions(g, x):
    width = g.op("Gather", g.op("Shape", x), np.array(3))
    ramp = g.op("Cast", g.op("Range", np.array(0), width, np.array(1)), to=1)
    return g.op("Add", x, g.op("Expand", ramp, g.op("Shape", x))), ramp


def gathered_twice(g, x):
    shuffled = g.regroup(g.op("Concat", x, x, axis=1), (1, 2, 24, -1), (0, 2, 1, 3), (1, 48, -1))
    both = g.op("Concat", x, g.op("Relu", x), axis=1)
    return shuffled, g.op("Softmax", both, axis=1), g.op("Transpose", both)


CASES = {
    "arithmetic on shapes": arithmetic,
    "a mask that two steps share": masked_twice,
    "arrays that follow the size": positions,
    "a bundle that two steps gather": gathered_twice,
    "indices": lambda g, x: [g.op("Gather", x, g.op("ArgMax", x, axis=3), axis=2)],
    "padded average": lambda g, x: [g.op("AveragePool", x, kernel_shape=(3, 3), pads=(1,) * 4)],
    "normalisation": lambda g, x: [g.op("InstanceNormalization", x, g.random(24), g.random(24))],
    "split": lambda g, x: g.ops("Split", 3, x, axis=3, num_outputs=3),
    "cropping pad": lambda g, x: [g.op("Pad", x, ints(0, 0, -2, 1, 0, 0, 1, -3), floats(2))],
}


@pytest.mark.parametrize("name", CASES)
def test_what_images_alone_do_not_reach(name):
    g, dice = Graph(opset=21), random.Random(0)
    outputs = CASES[name](g, g.last(g.input(1, 24, 6, 10, dynamic=(2, 3))))
    comparison = Comparison.of(g.model(*outputs).SerializeToString())
    shapes = [(1, 24, dice.randint(1, 20), dice.randint(1, 40)) for _ in range(30)]
    assert sum(map(comparison.check_shapes, shapes)) >= 20


def test_a_quantised_network():
    g = quantized.network(np.uint8, 20)
    comparison, dice = Comparison.of(with_any_sizes(g.model(), (2, 3))), random.Random(0)
    batch, channels, *_ = g.feeds["x0"].shape
    for _ in range(20):
        assert comparison.check_shapes((batch, channels, dice.randint(8, 70), dice.randint(8, 70)))


def test_inputs_whose_contents_shape_the_plan():
    g = Graph()
    y = g.op("Relu", g.op("Tile", g.input(3, 5), g.feed(ints(2, 2))))
    comparison, x = Comparison.of(g.model(y).SerializeToString()), g.feeds["x0"]
    for counts in ((2, 2), (3, 4), (5, 1), (-1, 2), (4, 7), (6, 9)):
        comparison.check(
            [InputSpec(x.shape, x.dtype, None), InputSpec((2,), np.dtype("i8"), ints(*counts))]
        )
    assert not comparison.lowered


def test_a_full_recorder_stops_growing_and_stays_right(monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_RECORDS_PER_PART", 2)
    g, y = reader()
    comparison, slots = Comparison.of(g.model(y).SerializeToString()), []
    for width in (100, 200, 300, 16, 9, 250, 33, 64, 399, 17):
        comparison.check_shapes((1, 3, 8, width))
        slots.append(len(comparison._recorder._tape.numbers))
    assert slots[2] == slots[-1]


def test_results_do_not_depend_on_the_sizes_before():
    g, y = reader()
    model, streaming = g.model(y).SerializeToString(), g.session(y, threads=2)
    for width in (90, 130, 70, 110):
        streaming.run(None, {"x0": g.random(1, 3, 8, width)})
    for width in (101, 206):
        feeds, fresh = {"x0": g.random(1, 3, 8, width)}, convolt.InferenceSession(model, threads=1)
        (result,) = streaming.run(None, feeds)
        assert compare(result, on_onnxruntime().run(model, feeds)[0]).problem is None
        np.testing.assert_array_equal(result, fresh.run(None, feeds)[0])
        ours, theirs = (
            [(step.nodes, step.shape, step.flops) for step in session.trace(feeds).steps]
            for session in (streaming, fresh)
        )
        assert ours == theirs


def test_a_replayed_plan_names_the_size_of_its_own_axis():
    g = Graph()
    session = g.session(g.op("Gather", g.input(5, 4, dynamic=[0]), g.feed(ints(0, 1))))
    for rows in (5, 6, 7, 8):
        session.run(None, {"x0": g.random(rows, 4), "x1": ints(0, 1)})
    with pytest.raises(InputError, match=r"\[-9, 8\], got 9"):
        session.run(None, {"x0": g.random(9, 4), "x1": ints(0, 9)})
