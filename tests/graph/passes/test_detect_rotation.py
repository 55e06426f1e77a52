import numpy as np
import pytest

from tests.support.graphs import Graph
from tests.support.rewrites import Trial

RULE = "detect_rotation"
NUMBERS = {"zero": 0, "one": 1, "two": 2, "half": 3, "end": 2**62, "last": -1}
HALVES = "a = Slice(x, zero, half, last) b = Slice(x, half, end, two) m = Neg(b)"
PAIRS = (
    "a = Slice(x, zero, end, last, two) b = Slice(x, one, end, last, two) m = Neg(b)"
    " p = Unsqueeze(m, {0}) q = Unsqueeze(a, {0}) s = Concat<axis = -1>(p, q) y = Reshape(s, shape)"
)


def trial(nodes, shape=(0, 0, 6)):
    numbers = {name: np.array([number]) for name, number in NUMBERS.items()}
    text = f"(float[n, 6, 6] x, float[n, 6, 6] z) => (float[] y) {{ {nodes} }}"
    return Trial(text, shape=np.array(shape), **numbers)


@pytest.mark.parametrize("nodes", [f"{HALVES} y = Concat<axis = 2>(m, a)", PAIRS.format("last")])
def test_both_spellings(nodes):
    trial(nodes).assert_becomes(RULE, ["Gather", "Mul"])


@pytest.mark.parametrize(
    "nodes",
    [
        f"{HALVES} y = Concat<axis = 1>(m, a)",
        f"{HALVES.replace('b = Slice(x', 'b = Slice(z')} y = Concat<axis = 2>(m, a)",
        "a = Slice(x, zero, half, one) b = Slice(x, half, end, one) m = Neg(b)"
        " y = Concat<axis = 2>(m, a)",
        PAIRS.format("two"),
    ],
)
def test_near_misses(nodes):
    trial(nodes).assert_left(RULE)


def test_a_reshape_that_merges_more_stays():
    trial(PAIRS.format("last"), (0, 36)).assert_left(RULE)


def test_a_rotary_embedding_is_one_step():
    g = Graph()
    x = g.input(2, 5, 40)
    low, high = (g.op("Slice", x, *np.array([[at], [at + 20], [2]])) for at in (0, 20))
    turned = g.op("Mul", g.op("Concat", g.op("Neg", high), low, axis=2), g.random(5, 40))
    assert len(g.check(g.op("Add", g.op("Mul", x, g.random(5, 40)), turned))) == 1
