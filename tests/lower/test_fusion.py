"""What the planner fuses and folds away, and the near misses that it must not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convolt.testing import floats
from tests.support.graphs import Graph


def test_a_chain_with_a_residual_is_one_step():
    g = Graph()
    x = g.last(g.input(2, 24, 9, 9))
    y = g.op("Add", g.batch_norm(g.conv(x, 24, 24, 1, 1), 24), x)
    gate = g.op("Clip", g.op("Add", y, floats(3)), floats(0).reshape(()), floats(6).reshape(()))
    assert g.check(g.op("Div", g.op("Mul", y, gate), floats(6))) == [
        "copy",
        "max pool",
        "pointwise",
        "copy",
    ]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["Add", "Mul", "Sub", "Max", "Relu", "Tanh"]),
            st.integers(0, 99),
            st.integers(0, 99),
        ),
        min_size=1,
        max_size=6,
    ),
    st.data(),
)
def test_any_web_of_element_wise_nodes(web, data):
    g = Graph()
    shapes = [(), (6,), (6, 1), (6, 1, 1), (2, 6, 1, 1), (2, 6, 6, 6), (3, 1, 1, 1, 1)]
    values = [g.conv(g.input(2, 5, 6, 6), 6, 5, 1, 1), g.input(*data.draw(st.sampled_from(shapes)))]
    values.append(g.const(np.asarray(g.random(*data.draw(st.sampled_from(shapes))))))
    for kind, first, second in web:
        operands = [values[-1 - first % len(values)], values[second % len(values)]]
        values.append(g.op(kind, *operands[: 1 if kind in ("Relu", "Tanh") else 2]))
    g.check(*dict.fromkeys([values[-1], data.draw(st.sampled_from(values))]))


def shuffle_unit(g, x, channels, side):
    kept, worked = g.ops("Split", 2, x, axis=1, num_outputs=2)
    half = channels // 2
    worked = g.conv(g.conv(worked, half, half, 1, 1), half, 1, 3, 3, group=half, pads=(1,) * 4)
    joined = g.op("Concat", kept, worked, axis=1)
    return g.regroup(joined, (0, 2, half, side, side), (0, 2, 1, 3, 4), (0, -1, side, side))


def test_split_concat_and_shuffle_move_nothing(target):
    g = Graph()
    x = g.conv(g.input(2, 3, 9, 9), 28, 3, 3, 3)
    for _ in range(4):
        x = shuffle_unit(g, x, 28, 7)
    y = g.op("GlobalAveragePool", g.conv(g.conv(x, 28, 1, 3, 3, group=28), 10, 28, 3, 3))
    assert not {"copy", "concat", "shuffle"} & set(g.check(y))
    assert [made.reason for made in g.session(y).decisions if "shuffle" in made.rule] == [None] * 4


@pytest.mark.parametrize("reader", ["output", "pool", "groups", "scaled depthwise", "transposed"])
def test_other_readers_see_shuffled_channels_in_order(reader):
    g = Graph()
    x = shuffle_unit(g, g.last(g.input(1, 28, 7, 7)), 28, 7)
    readers = {
        "output": lambda: x,
        "pool": lambda: g.op("MaxPool", x, kernel_shape=(2, 2)),
        "groups": lambda: g.conv(x, 28, 7, 1, 1, group=4),
        "scaled depthwise": lambda: g.op(
            "Mul", g.conv(x, 28, 1, 3, 3, group=28), g.random(28, 1, 1)
        ),
        "transposed": lambda: g.op("ConvTranspose", x, g.weight(28, 8, 2, 2), strides=(2, 2)),
    }
    g.check(readers[reader]())


def test_identity_keeps_the_names_and_gives_separate_arrays():
    g = Graph()
    x = g.input(4)
    y = g.op("Relu", x)
    outputs = y, g.op("Identity", y), g.op("Identity", x), x, g.op("Identity", floats(1, 2))
    g.check(*outputs)
    session = g.session(*outputs)
    results = [*session.run(None, g.feeds), *session.run(None, g.feeds), g.feeds[x]]
    assert [port.name for port in session.get_outputs()] == list(outputs)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(results) for b in results[:i])


def refusals(g, y):
    g.check(y)
    decisions = g.session(y).decisions
    return {made.node.split()[0]: made.reason for made in decisions if made.reason}


HEADS = {
    "Conv": lambda g: g.conv(g.input(1, 8, 6, 6), 8, 8, 1, 1),
    "Resize": lambda g: g.op("Resize", g.input(1, 8, 3, 3), "", floats(1, 1, 2, 2)),
    "MatMul": lambda g: g.op("MatMul", g.input(1, 8, 6, 6), g.weight(6, 6)),
}


@pytest.mark.parametrize(
    ("first", "second", "loser"),
    [("Conv", "Resize", "Resize"), ("Conv", "MatMul", "Conv"), ("MatMul", "Resize", "MatMul")],
)
def test_the_later_of_two_heads_takes_the_epilogue_but_a_resize_gives_way(first, second, loser):
    g = Graph()
    found = refusals(g, g.op("Add", HEADS[first](g), HEADS[second](g)))
    assert list(found) == [loser]
    assert "already the epilogue" in found[loser]


def test_an_operand_joins_a_group_that_has_a_head():
    g = Graph()
    operand = g.op("Tanh", g.input(1, 8, 6, 6))
    assert not refusals(g, g.op("Add", operand, HEADS["Conv"](g)))


@pytest.mark.parametrize(("length", "refused"), [(24, []), (25, ["Neg"])])
def test_an_epilogue_has_at_most_24_nodes(length, refused):
    g = Graph()
    y = HEADS["Conv"](g)
    for _ in range(length):
        y = g.op("Neg", y)
    assert list(refusals(g, y)) == refused


def test_what_is_broadcast_later_is_computed_once():
    g = Graph()
    y = g.op("Mul", g.op("Sigmoid", g.input(1, 8, 1, 1)), g.input(1, 8, 6, 6))
    assert "broadcast later" in refusals(g, y)["Sigmoid"]
