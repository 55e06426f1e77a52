"""Kernels for indices, selection and Einsum agree with the host operators, on awkward data too."""

import numpy as np
import pytest

import convolt
from convolt.testing import ints
from tests.support.graphs import Graph
from tests.support.nodes import Node, assert_same, each, normal, whole

_rng = np.random.default_rng(0)
_SPECIAL = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -1e-42, 1, 1, -1])
_LONG = np.iinfo(np.int64)


def awkward(*shape):
    return _rng.choice(_SPECIAL, shape)


def truths(*shape):
    return whole(0, 2, *shape, dtype=bool)


def natively(node, threads=2):
    session = convolt.InferenceSession(node.model(), threads=threads)
    assert all(step.native for step in session.trace(node.feeds).steps)
    return session.run(None, node.feeds)


@each(
    *(
        Node("TopK", x, ints(k), outputs=2, largest=largest, axis=1)
        for largest in (0, 1)
        for k in (3, 400)
        for x in (awkward(2, 1000, 2), _rng.choice([_LONG.min, _LONG.max, -1, 0, 1], (2, 1000)))
    ),
    Node("TopK", whole(-9, 9, 3, 999, dtype=np.int32), ints(50), outputs=2),
    Node("TopK", awkward(3, 999).astype(np.float64), ints(500), outputs=2),
    Node("TopK", normal(3, 5), ints(0), outputs=2),
    Node("Gather", truths(5, 130), whole(-5, 5, 2, 3, dtype=np.int32)),
    Node("GatherElements", truths(4, 5, 6), whole(-5, 5, 3, 9, 4), axis=1),
    Node("GatherElements", whole(0, 2**60, 4, 5000), whole(-5000, 5000, 4, 9000), axis=1),
    Node("GatherND", normal(3, 4, 5, 6), whole(-4, 4, 3, 7, 2), batch_dims=1),
    Node("GatherND", normal(3, 4), whole(0, 1, 2, 0)),
    Node("ScatterElements", truths(4, 5), whole(-4, 4, 9, 3), truths(9, 3)),
    Node("ScatterElements", normal(40, 5), whole(-5, 5, 40, 5000), normal(40, 5000), axis=1),
    Node("ScatterND", normal(3, 4, 5000), whole(-3, 3, 50, 2), normal(50, 5000)),
    Node("ScatterND", normal(3, 4), whole(0, 1, 2, 0), normal(2, 3, 4)),
    *(
        Node("ScatterND", make(9, 40), whole(-9, 9, 12, 1), make(12, 40), reduction=reduction)
        for reduction in ("add", "mul", "max", "min")
        for make in (
            lambda *shape: _rng.choice(_SPECIAL[:6], shape),
            lambda *shape: whole(-(2**31), 2**31, *shape, dtype=np.int32),
        )
    ),
    Node("CumSum", whole(-(2**62), 2**62, 3, 50), np.array(1), exclusive=1, reverse=1),
    Node("CumSum", normal(3, 50, 700), np.array(-2), reverse=1),
)
def test_the_same_bits_as_on_the_host(node):
    for threads in (1, 2):
        assert_same(natively(node, threads), node.on_host(), tolerance=0)


def test_long_sums_do_not_drift():
    terms, wanted = np.full(10**6, 0.1, np.float32), 10**6 * float(np.float32(0.1))
    zeros = np.zeros(10**6, np.int64)
    scatter = Node("ScatterElements", np.float32([0]), zeros, terms, reduction="add")
    for node in (scatter, Node("CumSum", terms, np.array(0))):
        assert natively(node)[0][-1] == np.float32(wanted)


@each(
    Node("Gather", normal(0, 3), ints(1, -4, 9), axis=1),
    Node("GatherElements", normal(2, 3), ints(1, 0, -4, 9).reshape(2, 2), axis=1),
    Node("GatherND", normal(5, 3), ints(4, 1, 4, -4, 0, 9).reshape(3, 2)),
    Node("ScatterElements", normal(3), ints(1, -4, 9), normal(3)),
    Node("ScatterND", normal(3, 0), ints(1, -4, 9)[:, None], normal(3, 0)),
)
def test_the_first_bad_index_is_named(node):
    message = rf"^{node.op_type} node 'y0': indices must be in \[-3, 2\], got -4$"
    for run in (node.on_host, node.in_session):
        with pytest.raises(convolt.InputError, match=message):
            run()


def test_rows_are_scattered_from_and_gathered_out_of_any_layout():
    g = Graph()
    indices = g.op("Expand", g.feed(ints(3, 0).reshape(2, 1, 1, 1)), ints(2, 20, 3, 3))
    x, updates = g.last(g.input(5, 20, 3, 3)), g.last(g.input(2, 20, 3, 3))
    picked = [g.op("GatherElements", x, indices), g.op("Gather", x, g.feed(ints(2, 0)), axis=2)]
    g.check(g.op("ScatterElements", x, indices, updates), *(g.op("Neg", y) for y in picked))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqc,bchw->bqhw", [(2, 5, 7), (2, 7, 3, 4)]),
        ("bmchw,bnmc->bmhwn", [(2, 3, 4, 5, 6), (2, 7, 3, 4)]),
        ("...ij,...jk", [(3, 1, 4, 5), (1, 2, 5, 6)]),
        ("ij,ij->i", [(4, 1), (4, 5)]),
        ("ij,ij->", [(4, 5), (4, 5)]),
        ("i,j->ji", [(4,), (5,)]),
        ("iij,jkl->ki", [(3, 3, 4), (4, 5, 2)]),
        ("ab,cd,bc->da", [(3, 4), (5, 6), (4, 5)]),
        ("ij,jk->ik", [(3, 0), (0, 2)]),
        ("ii", [(4, 4)]),
        (",ij->ji", [(), (2, 3)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [normal(*shape) for shape in shapes]
    expected = np.einsum(equation, *(x.astype(np.float64) for x in operands))
    node = Node("Einsum", *operands, equation=equation)
    assert_same(natively(node), [np.asarray(expected, np.float32)])


def test_max_unpool_refuses_an_index_from_the_end():
    node = Node("MaxUnpool", normal(1, 1, 2), ints(0, -1).reshape(1, 1, 2), kernel_shape=[2])
    for run in (node.on_host, node.in_session):
        with pytest.raises(convolt.InputError, match=r"indices must be in \[0, 2\], got -1$"):
            run()


def test_non_zero_of_a_large_view():
    x = awkward(40, 3, 130).transpose(1, 2, 0)
    assert_same(Node("NonZero", x).on_host(), Node("NonZero", x.copy()).on_onnxruntime())
