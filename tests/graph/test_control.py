"""Types and shapes across the edges of If, Loop and Scan."""

import pytest

from convolt.errors import ModelError
from tests.support.rewrites import Trial


def inferred(inputs, nodes, opset=19):
    """Return the shape of y, with None for the sizes that are not fixed."""
    graph, _ = Trial(f"({inputs}) => (y) {{ {nodes} }}", opset).rewritten()
    shape = graph.outputs[0].shape
    return shape and [size if isinstance(size, int) else None for size in shape]


BRANCHES = """y = If(go) <
    then_branch = a () => (p) { p = Neg(first) },
    else_branch = b () => (q) { q = Neg(second) }>"""


@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [("2, 3", "2, 4", [2, None]), ("2, 3", "2", None), ("", "2", None), ("2", "", None)],
)
def test_branches_give_what_they_agree_on(first, second, shape):
    assert inferred(f"bool go, float[{first}] first, float[{second}] second", BRANCHES) == shape


@pytest.mark.parametrize(("declared", "shape"), [("", [None]), ("[1]", [None, 1])])
def test_the_step_is_a_vector_if_the_body_declares_one(declared, shape):
    loop = f'y = Loop(n, "") <body = b (int64{declared} i, bool go) => (go, z) {{ z = Neg(i) }}>'
    assert inferred("int64 n", loop) == shape


@pytest.mark.parametrize(("sizes", "shape"), [("n, 3", [None, None, 3]), ("", None)])
def test_a_scan_output_has_the_fixed_sizes_of_its_rows(sizes, shape):
    loop = 'y = Loop(count, "") <body = b (i, go) => (go, z) { z = Neg(x) }>'
    assert inferred(f"int64 count, float[{sizes}] x", loop) == shape


def test_a_loop_keeps_sizes_through_a_branch():
    body = BRANCHES.replace("y =", "z =")
    loop = f'y = Loop(n, "", x) <body = b (i, go, first) => (go, z) {{ {body} }}>'
    assert inferred("int64 n, float[2, 3] x, float[2, 3] second", loop) == [2, 3]


SCAN = """{} = Scan(s, x) <
    num_scan_inputs = {}, body = b (a, row) => ({}) {{ p = Neg(a) q = Neg(row) }}>"""


@pytest.mark.parametrize(
    ("outputs", "x", "shape"),
    [("y, rows", "5, 3", [2]), ("last, y", "5, 3", [5, 3]), ("last, y", "", None)],
)
def test_a_scan_keeps_its_states_and_stacks_its_rows(outputs, x, shape):
    assert inferred(f"float[2] s, float[{x}] x", SCAN.format(outputs, 1, "p, q")) == shape


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (SCAN.format("y", 0, "p, q"), "num_scan_inputs must be from 1 to 2"),
        (SCAN.format("y", 3, "p, q"), "num_scan_inputs must be from 1 to 2"),
        (SCAN.format("y", 1.0, "p, q"), "num_scan_inputs must be from 1 to 2"),
        (SCAN.format("last, y", 1, "p"), "2 output"),
        (SCAN.format("y", 1, "p, q").replace("(s, x)", '("", x)'), "expected 2 input"),
    ],
)
def test_invalid_scans(nodes, message):
    with pytest.raises(ModelError, match=message):
        inferred("float[2] s, float[5, 3] x", nodes)


def test_a_scan_need_not_take_all_that_its_body_gives():
    assert inferred("float[2] s, float[5, 3] x", SCAN.format("y", 1, "p, q")) == [2]
