import numpy as np
import pytest

from tests.support.rewrites import Trial, normal

RULE = "merge_branches"
WEIGHTS = {
    "w": normal(4, 4, 3, 3),
    "v": normal(4, 4, 1, 1),
    "u": normal(4, 4, 1, 3),
    "d": normal(4, 1, 3, 3),
    "g": normal(4, 2, 3, 3),
    "one": normal(1, 4, 3, 3),
    "b": normal(4),
    "s": 1 + abs(normal(4)),
    "k": np.float32(0.5),
}
CONV = "p = Conv<pads = [1, 1, 1, 1]>(x, w, b)"
NORM = "BatchNormalization(x, b, s, b, s)"


def trial(nodes, outputs="float[] y"):
    return Trial(
        f"(float[n, 4, 7, 8] x, float[n, 4, 7, 8] z) => ({outputs}) {{ {nodes} }}", **WEIGHTS
    )


@pytest.mark.parametrize(
    "nodes",
    [
        f"{CONV} q = Conv(x, v) y = Sub(q, p)",
        f"{CONV} q = Conv<pads = [0, 1, 0, 1]>(x, u, b) y = Sub(p, q)",
        f"{CONV} q = {NORM} r = Add(q, k) t = Conv(x, v) o = Add(r, t) y = Add(o, p)",
        f"p = Conv<pads = [1, 1, 1, 1], group = 2>(x, g) q = {NORM} y = Sub(p, q)",
        "p = Conv<pads = [0, 2, 2, 0], group = 4>(x, d) y = Sub(x, p)",
        "p = Conv<pads = [2, 0, 2, 4], dilations = [2, 2], strides = [2, 3]>(x, w)"
        " q = Conv<strides = [2, 3]>(x, v) y = Add(p, q)",
    ],
)
def test_branches_become_one_layer(nodes):
    trial(nodes).assert_becomes(RULE, ["Conv"])


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (f"{CONV} y = Add(p, x)", None),
        (f"{CONV} q = Conv(z, v) y = Add(p, q)", None),
        (f"{CONV} q = Conv(x, v) y = Mul(p, q)", None),
        (f"{CONV} q = Conv(x, v) r = Add(p, q) y = Mul(r, q)", "other readers"),
        (f"{CONV} q = Conv(x, v) r = Add(p, q) y = Round(r)", "could tell"),
        (f"{CONV} q = Conv<pads = [1, 1, 1, 1]>(x, one) y = Add(p, q)", "neither"),
        (f"{CONV} q = Conv<pads = [1, 1, 1, 1], group = 4>(x, d) y = Add(p, q)", "neither"),
        (f"{CONV} q = Conv<pads = [0, 0, 0, 2]>(x, u) y = Add(p, q)", "neither"),
        (
            f"{CONV} q = Conv<pads = [0, 2, 0, 2], dilations = [1, 2]>(x, u) y = Add(p, q)",
            "neither",
        ),
        (f'p = Conv<auto_pad = "SAME_UPPER">(x, w) q = {NORM} y = Add(p, q)', "neither"),
        (
            "p = Conv<pads = [1, 1, 3, 3], dilations = [2, 2]>(x, w) q = Conv(x, v) y = Add(p, q)",
            "neither",
        ),
    ],
)
def test_other_sums_stay(nodes, reason):
    trial(nodes).assert_left(RULE, reason)
