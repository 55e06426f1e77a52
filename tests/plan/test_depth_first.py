"""Chains give the bits of the same calls run one after the other, however they are divided."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import convolt
from convolt.plan import depth_first
from convolt.testing import floats, ints, networks
from tests.support.graphs import Graph
from tests.support.quantized import network


def assert_same_bits(program, outputs, bands, threads):
    """Chain all that can be, in some number of bands. Return the lengths of the chains."""
    model, lengths = program.model(*outputs).SerializeToString(), []
    plain = convolt.InferenceSession(model, disabled_optimizers=["depth_first"])
    choose = depth_first.choose_runs

    def noting(*arguments):
        runs = choose(*arguments)
        lengths.extend(run.stop - run.start for run in runs)
        return runs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(depth_first, "_SMALLEST_SHARE", 0)
        patch.setattr(depth_first, "_weigh", lambda _, links, *rest: (bands, len(links) ** 2))
        patch.setattr("convolt.plan.plan.choose_runs", noting)
        patch.setattr("convolt.runtime.blueprint._WORTH_WAKING_CYCLES", 0)
        chained = convolt.InferenceSession(model, threads=threads)
        for sign in (1, -1, 1):  # so that what an earlier run left behind is wrong
            feeds = {name: sign * x for name, x in program.feeds.items()}
            for actual, expected in zip(
                chained.run(None, feeds), plain.run(None, feeds), strict=True
            ):
                np.testing.assert_array_equal(actual, expected)
    return lengths


def test_random_networks():
    is_chained = []

    @given(networks(), st.sampled_from([3, 1, 7, 40]), st.sampled_from([3, 1]))
    def check(program, bands, threads):
        is_chained.append(bool(assert_same_bits(program, program.outputs, bands, threads)))

    check()
    assert np.mean(is_chained) > 0.25


@pytest.mark.parametrize(("bands", "threads"), [(1, 1), (5, 1), (6, 2), (23, 4), (200, 3)])
def test_every_kind_of_kernel_in_one_chain(target, bands, threads):
    g, same = Graph(), {"pads": (1,) * 4}
    x = g.op("Relu", g.conv(g.input(2, 3, 75, 53), 32, 3, 3, 3, strides=(2, 2), **same))
    y = g.conv(g.conv(x, 40, 32, 1, 1), 40, 1, 5, 5, group=40, pads=(2,) * 4)
    x = g.op("Add", g.conv(y, 32, 40, 3, 3, **same), x)
    x = g.op("MaxPool", g.batch_norm(x, 32), kernel_shape=(3, 3), strides=(2, 2))
    x = g.op("Resize", x, "", floats(1, 1, 1.5, 2), mode="linear")
    x = g.op("ConvTranspose", g.conv(x, 20, 32, 2, 2), g.weight(20, 8, 2, 2), strides=(2, 2))
    assert max(assert_same_bits(g, [x], bands, threads)) >= 9


def test_a_factor_that_is_read_whole_is_not_windowed():
    g = Graph()
    x = g.op("Relu", g.input(96, 96))
    y = g.op("Softplus", g.op("MatMul", x, x))
    # The last two products form a chain, which the Relu must stay out of.
    assert assert_same_bits(g, [g.op("MatMul", y, g.weight(96, 8))], bands=5, threads=1) == [2]


@pytest.mark.parametrize(("rows", "bad"), [((30, 60, 1), 3), ((0, 30, 1), 56), ((0, 60, 29), 14)])
def test_nan_in_rows_that_nothing_reads_changes_the_same_bits(rows, bad):
    g = Graph()
    x = g.input(1, 32, 60, 100)
    y = g.op("Relu", g.conv(g.conv(x, 32, 32, 1, 1), 32, 32, 3, 3, pads=(1,) * 4))
    y = g.conv(g.op("Slice", y, ints(rows[0]), ints(rows[1]), ints(2), ints(rows[2])), 8, 32, 1, 1)
    g.feeds[x][0, 0, bad, 50] = np.nan
    assert assert_same_bits(g, [y], bands=3, threads=3)


def expanding_block(side):
    g = Graph()
    wide = g.op("Relu", g.conv(g.input(1, 3, side, side), 64, 3, 3, 3))
    return g, g.conv(g.conv(wide, 64, 1, 3, 3, group=64), 4, 64, 1, 1)


def test_large_activations_never_exist_whole():
    g, y = expanding_block(160)
    g.check(y)
    trace = g.session(y).trace(g.feeds)
    assert trace.arena_bytes < 4 * 64 * 150**2 / 4
    assert all(step.seconds > 0 for step in trace.steps)


@pytest.mark.parametrize(("others", "runs"), [(0, 8), (16, 256)], ids=["alone", "in a stream"])
def test_a_later_size_is_chained_once_it_recurs(others, runs):
    g, y = expanding_block(8)
    for axis in (2, 3):
        g.inputs[0].type.tensor_type.shape.dim[axis].dim_param = f"d{axis}"
    session, (name,) = g.session(y), g.feeds
    session.run(None, g.feeds)
    for width in range(20, 20 + others):
        session.run(None, {name: g.random(1, 3, 20, width)})
    feeds = {name: g.random(1, 3, 160, 160)}
    draft = session.trace(feeds).arena_bytes
    (first,) = session.run(None, feeds)
    for _ in range(runs - 3):
        session.run(None, feeds)
    assert session.trace(feeds).arena_bytes == draft
    np.testing.assert_array_equal(session.run(None, feeds)[0], first)
    assert session.trace(feeds).arena_bytes < draft / 10


def test_a_doubt_inside_a_chain_keeps_nan_local():
    g = Graph()
    x = g.conv(g.conv(g.input(1, 3, 200, 120), 16, 3, 3, 3), 16, 16, 3, 3)
    y = g.conv(g.op("Relu", x), 2, 16, 1, 1)
    next(iter(g.feeds.values()))[0, 0, 100, 60] = np.nan
    assert max(assert_same_bits(g, [y], bands=4, threads=2)) == 3
    assert np.isnan(g.session(y).run(None, g.feeds)[0]).sum() == 2 * 5 * 5


@pytest.mark.parametrize(("bands", "threads"), [(3, 1), (7, 3)])
def test_layers_on_bytes(bands, threads):
    assert max(assert_same_bits(network(np.uint8, 30), [], bands, threads)) >= 3
