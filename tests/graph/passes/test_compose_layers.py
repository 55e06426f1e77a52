import numpy as np
import pytest

from tests.support.rewrites import Trial, normal

RULE = "compose_layers"
WEIGHTS = {
    "first": normal(12, 2, 3, 1) / 4,
    "narrow": normal(1, 2, 3, 1),
    "second": normal(5, 12, 1, 1),
    "widening": normal(5, 1, 1, 1),
    "m": normal(3, 12) / 4,
    "b": normal(12),
    "c": normal(5),
}
FIRST = "p = Conv<strides = [2, 1], pads = [1, 0, 1, 0]>(x, first, b)"
TOKENS = "s = MatMul(t, m) p = Add(b, s) q = Transpose<perm = [0, 2, 1]>(p) r = Reshape(q, shape)"


def trial(nodes, shape=(0, 12, 4, 6)):
    text = f"(float[n, 2, 7, 8] x, float[2, 24, 3] t) => (float[] y) {{ {nodes} }}"
    return Trial(text, shape=np.array(shape), **WEIGHTS)


def test_two_convolutions_become_one():
    trial(f"{FIRST} y = Conv(p, second, c)").assert_becomes(RULE, ["Conv"])


@pytest.mark.parametrize("shape", [(0, 12, 4, 6), (2, -1, 4, 6), (-1, 0, 4, 6)])
def test_a_linear_layer_on_tokens_joins_the_convolution(shape):
    after = ["Slice", "Slice", "Transpose", "Concat", "Reshape", "Conv"]
    trial(f"{TOKENS} y = Conv(r, second, c)", shape).assert_becomes(RULE, after)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("p = Conv(x, narrow) y = Conv(p, widening)", "save arithmetic"),
        (f"{FIRST} q = Conv(p, second) y = Concat<axis = 1>(p, q)", "other readers"),
        (f"{FIRST} y = Conv<pads = [1, 1, 1, 1]>(p, second)", None),
        (f"{FIRST} q = Conv(p, second) y = Floor(q)", None),
    ],
)
def test_other_layers_stay(nodes, reason):
    trial(nodes).assert_left(RULE, reason)


def test_a_reshape_that_mixes_images_and_channels_stays():
    trial(f"{TOKENS} y = Conv(r, second)", (1, 12, 8, 6)).assert_left(RULE)
