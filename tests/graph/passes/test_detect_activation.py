import numpy as np
import pytest
from hypothesis import strategies as st

from convolt.testing import floats
from tests.support.graphs import Graph
from tests.support.rewrites import SIDES, Trial, expecting, or_missing, scan_rule

RULE = "detect_activation"


@st.composite
def activations(draw, miss):
    g, name = Graph(), draw(st.sampled_from(["HardSwish", "Gelu", "Swish"]))
    x, other = (
        g.input(draw(SIDES), 1, generate=lambda r, s: r.normal(0, 3, s).astype("f")),
        g.input(1),
    )

    def number(value, spoiler):
        return floats(value + 0.01 * (miss == spoiler)).reshape(())

    def commuted(operator, *operands):
        return g.op(operator, *draw(st.permutations(operands)))

    def divided(value, divisor):
        if miss == "more axes":
            divisor = divisor.reshape(1, 1, 1)
        is_spelled = draw(st.booleans())
        return (
            g.op("Div", value, divisor)
            if is_spelled
            else commuted("Mul", value, np.asarray(1 / divisor))
        )

    if name == "Swish":
        gate = g.op("Sigmoid", other if miss and miss != "reader" else x)
        g.outputs = [commuted("Mul", x, gate), *[gate] * (miss == "reader")]
        return expecting(g, None if miss else [name])
    if name == "HardSwish":
        shifted = commuted("Add", x, number(3, "offset"))
        gate, divisor = g.op("Clip", shifted, number(0, "-"), number(6, "inner")), 6
    else:
        erf = g.op("Erf", divided(x, number(2**0.5, "inner")))
        gate, divisor = commuted("Add", erf, number(1, "offset")), 2
    factors = draw(st.permutations([other if miss == "other input" else x, gate]))
    if draw(st.booleans()):
        y = divided(g.op("Mul", *factors), number(divisor, "factor"))
    else:
        y = commuted("Mul", divided(factors[0], number(divisor, "factor")), factors[1])
    g.outputs = [y, gate] if miss == "reader" else [y]
    return expecting(g, None if miss else [name])


@or_missing("offset", "factor", "inner", "other input", "reader", "more axes")
def test_scan(miss):
    scan_rule(RULE, activations(miss), miss)


def spelled(nodes, kind="float", opset=19, **numbers):
    dtype = {"float": np.float32, "double": np.float64, "float16": np.float16}[kind]
    text = f"({kind}[4, 5] x, {kind}[4, 5] z) => ({kind}[] y) {{ {nodes} }}"
    return Trial(text, opset, **{name: dtype(number) for name, number in numbers.items()})


SWISH = "s = Sigmoid(x) y = Mul(x, s)"
GELU = "e = Erf({}) a = Add(e, one) m = Mul(x, a) y = Div(m, two)"


@pytest.mark.parametrize(
    "trial",
    [
        spelled(SWISH, "double"),
        spelled(SWISH, "float16"),
        spelled("s = Sigmoid(x) y = Add(x, s)"),
        spelled("s = Sigmoid(x) y = Div(x, s)"),
        spelled("s = Sigmoid(x) m = Mul(x, two) y = Mul(m, s)", two=2),
        spelled(GELU.format("x"), one=1, two=2),
        spelled("p = Mul(x, z) " + GELU.format("p"), one=1, two=2),
    ],
)
def test_lookalikes(trial):
    trial.assert_left(RULE)


@pytest.mark.parametrize("limit", [6, 5])
def test_an_old_clip_has_its_limits_in_attributes(limit):
    nodes = (
        f"a = Add(x, three) c = Clip<min = 0.0, max = {limit}.0>(a) m = Mul(x, c) y = Div(m, six)"
    )
    operators = ["HardSwish"] if limit == 6 else ["Add", "Clip", "Mul", "Div"]
    spelled(nodes, opset=10, three=3, six=6).assert_becomes(RULE, operators)


def test_a_long_product_is_not_followed_to_its_start():
    nodes = " ".join(f"m{n + 1} = Mul(m{n}, two)" for n in range(1100))
    spelled(f"m0 = Neg(x) {nodes} y = Neg(m1100)", two=2).assert_left(RULE)
