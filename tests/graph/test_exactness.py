"""Which values a later node could tell apart from a differently rounded one."""

import pytest

from convolt.testing import floats
from tests.support.rewrites import Trial, normal

BRANCH = """If(go) <
    then_branch = a () => (float[] p) {{ p = {} }},
    else_branch = b () => (float[] q) {{ q = Neg(x) }}>"""
LOOP = """Loop(count, "", {}) <
    body = b (int64 i, bool on, float[] a) => (bool on, float[] z) {{ z = {} }}>"""

TELLING = {
    "divisor": "y = Div(x, v)",
    "cast": "y = Cast<to = 7>(v)",
    "cast like an input": "y = CastLike(v, count)",
    "cast like a result": "s = Shape(x) y = CastLike(v, s)",
    "moved": "t = Trilu(v) y = Floor(t)",
    "in a sequence": "s = SequenceConstruct(v) t = SequenceAt(s, count) y = Floor(t)",
    "within a branch": "y = " + BRANCH.format("Floor(v)"),
    "out of a branch": f"t = {BRANCH.format('Abs(v)')} y = Floor(t)",
    "into a loop": "y = " + LOOP.format("v", "Floor(a)"),
    "out of a loop": f"t = {LOOP.format('x', 'Add(a, v)')} y = Floor(t)",
}
HARMLESS = {
    "dividend": "y = Div(v, x)",
    "half": "y = Cast<to = 10>(v)",
    "cast like a float": "y = CastLike(v, x)",
    "smooth": "t = Sigmoid(v) y = Floor(t)",
    "branch": "y = " + BRANCH.format("Abs(v)"),
}


@pytest.mark.parametrize("name", TELLING | HARMLESS)
def test_a_factor_is_folded_unless_a_later_node_can_tell(name):
    text = f"""(float[1, 2, 3] x, bool go, int64 count) => (y) {{
        c = Conv(x, w)
        v = Mul(c, ninth)
        {(TELLING | HARMLESS)[name]}
    }}"""
    _, (decision,) = Trial(text, w=normal(2, 2, 1), ninth=floats(1 / 9)).rewritten("fold_scale")
    assert (decision.reason is None) == (name in HARMLESS)


def test_an_inlined_branch_keeps_its_marks():
    text = f"""(float[1, 2, 3] x) => (y) {{
        t = {BRANCH.format("Mul(c, ninth) c = Conv(x, w)")}
        y = Floor(t)
    }}"""
    trial = Trial(text, w=normal(2, 2, 1), ninth=floats(1 / 9), go=True)
    graph, _ = trial.rewritten("inline_branch", "fold_scale")
    assert "Mul" in [node.op_type for node in graph]
