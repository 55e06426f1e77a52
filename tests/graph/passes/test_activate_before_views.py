import numpy as np
import pytest

from tests.support.rewrites import Trial, normal

RULE = "activate_before_views"
VIEWS = "q = Reshape(p, shape) r = Transpose<perm = [0, 2, 1]>(q)"


def trial(nodes):
    text = f"(float[n, 2, 3, 4] x) => (float[] y) {{ {nodes} }}"
    return Trial(text, w=normal(5, 2, 1, 1), shape=np.array([0, 0, -1]))


def test_it_moves_past_all_views():
    nodes = f"p = Conv(x, w) {VIEWS} y = LeakyRelu<alpha = 0.3>(r)"
    trial(nodes).assert_becomes(RULE, ["Conv", "LeakyRelu", "Reshape", "Transpose"])


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (f"p = Conv(x, w) {VIEWS} s = Relu(r) y = MatMul(s, q)", "other readers"),
        (f"p = Conv(x, w) {VIEWS} y = Softmax(r)", None),
        (f"p = Identity(x) {VIEWS} y = Relu(r)", None),
    ],
)
def test_it_stays_where_it_would_not_be_an_epilogue(nodes, reason):
    trial(nodes).assert_left(RULE, reason)
