import numpy as np
import pytest

from convolt.graph.nodes import constant
from convolt.testing import floats, ints
from tests.support.rewrites import Trial

RULE = "limit_suppression"

INPUTS = "(float[2, 40, 4] boxes, float[2, 3, 40] scores, bool any, int64[1] fed)"
SUPPRESS = "all = NonMaxSuppression(boxes, scores, most, overlap)"
PICK = "column = Gather<axis = 1>(all, two) kept = Squeeze(column, one)"
SLICE = "y = Slice(kept, zero, five, zero)"


def branching(then):
    return f"""chosen = If(any) <
        then_branch = t () => (int64[] kept) {{ {then} }},
        else_branch = e () => (int64[0] none) {{ none = Constant<value = int64[0] {{}}>() }}
    > y = Slice(chosen, zero, five)"""


def trial(nodes, outputs="int64[] y", **weights):
    numbers = {"zero": 0, "one": 1, "two": 2, "five": 5, "most": 2**63 - 1} | weights
    weights = {name: ints(number) for name, number in numbers.items() if f" {name}" in nodes}
    return Trial(f"{INPUTS} => ({outputs}) {{ {nodes} }}", overlap=floats(0.5), **weights)


@pytest.mark.parametrize(
    "nodes",
    [
        f"{SUPPRESS} y = Slice(all, one, five, zero, two)",
        f"{SUPPRESS} {PICK} {SLICE}",
        branching(f"{SUPPRESS} {PICK}"),
        branching(f"own = Constant<value_ints = [99]>() {SUPPRESS.replace('most', 'own')} {PICK}"),
    ],
    ids=["direct", "column", "branch", "branch's own limit"],
)
def test_the_limit_is_the_last_row_kept(nodes):
    graph, _ = trial(nodes).rewritten(RULE)
    (suppression,) = (n for n in graph.all_nodes() if n.op_type == "NonMaxSuppression")
    assert constant(suppression.inputs[2]).tolist() == [5]
    for condition in (True, False):
        trial(nodes).assert_becomes(RULE, None, any=np.array(condition))


@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        (f"{SUPPRESS} {PICK} {SLICE}", {"most": 5}),
        (f"{SUPPRESS} {PICK} {SLICE}", {"five": -1}),
        (f"{SUPPRESS} {PICK} y = Slice(kept, back, five)", {"back": -9}),
        (f"{SUPPRESS} {PICK} y = Slice(kept, five, one, zero, back)", {"back": -1}),
        (f"{SUPPRESS} {PICK} y = Slice(kept, zero, fed)", {}),
        (f"{SUPPRESS.replace('most', 'fed')} {PICK} {SLICE}", {}),
        (f"{SUPPRESS} y = Slice(all, zero, two, one)", {}),
        (f"{SUPPRESS} kept = Gather(all, back) {SLICE}", {"back": -1}),
    ],
)
def test_other_slices(nodes, weights):
    trial(nodes, **weights).assert_left(RULE)


@pytest.mark.parametrize(
    ("nodes", "other", "reason"),
    [
        (f"{SUPPRESS} {PICK} {SLICE}", "column", "graph output"),
        (f"{SUPPRESS} {PICK} {SLICE} z = Shape(all)", "z", "other readers"),
        (branching(f"{SUPPRESS} {PICK}"), "chosen", "graph output"),
    ],
)
def test_rows_that_are_needed_elsewhere(nodes, other, reason):
    trial(nodes, f"int64[] y, int64[] {other}").assert_left(RULE, reason)
