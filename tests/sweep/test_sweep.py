"""The quick sweep, and checks that it covers the schemas and notices faults."""

import itertools

import numpy as np
import pytest

from tests.sweep.__main__ import main
from tests.sweep.check import Outcome, Verdict, check
from tests.sweep.draw import RECIPES, Draw, versions
from tests.sweep.engines import on_convolt, on_onnxruntime
from tests.sweep.known import KNOWN
from tests.sweep.placements import result_types

OPERATORS = {
    op: list(group) for op, group in itertools.groupby(versions(), lambda v: v.schema.name)
}
DRAWS_PER_OPERATOR = 6

NEVER_DRAWN = {
    # These outputs belong to training, which before opset 14 has no defined result.
    "BatchNormalization-7": {"output 1", "output 2", "output 3", "output 4"},
    "BatchNormalization-9": {"output 1", "output 2", "output 3", "output 4"},
}


@pytest.mark.parametrize("op", OPERATORS)
def test_operator(op):
    """Each version gets a draw. An operator with few versions gets several for each."""
    count = -(-DRAWS_PER_OPERATOR // len(OPERATORS[op]))
    draws = [Draw(version, 0, index) for version in OPERATORS[op] for index in range(count)]
    verdicts = {d.command: check(d) for d in draws}
    wrong = [f"{c}  # {v.detail}" for c, v in verdicts.items() if v.outcome == Outcome.DISAGREED]
    assert not wrong, "\n".join(wrong)


def test_every_operator_has_a_recipe():
    assert set(RECIPES) == set(OPERATORS)
    assert {op for entry in KNOWN for op in entry.operators.split()} <= set(OPERATORS)


def _features(attributes, inputs, outputs) -> set[str]:
    """Name what a node uses, given whether each of its inputs and outputs is present."""
    return {
        *attributes,
        *(f"input {position}" for position, is_used in enumerate(inputs) if is_used),
        *(f"output {position}" for position, is_used in enumerate(outputs) if is_used),
    }


def test_every_attribute_input_and_output_is_drawn():
    missed = {}
    for version in versions():
        schema = version.schema
        left = _features(schema.attributes, schema.inputs, schema.outputs)
        for index in range(300):
            d = Draw(version, 0, index)
            result_types(d)  # raises if the node is invalid
            left -= _features(d.attributes, d.inputs, d.outputs)
            if not left:
                break
        else:
            missed[str(version)] = left
    assert missed == NEVER_DRAWN


@pytest.mark.parametrize(
    ("holder", "placement"), [("Shape", "top"), ("If", "if"), ("Loop", "loop")]
)
def test_a_fault_in_one_placement_is_noticed(holder, placement):
    def faulty(model, feeds):
        first, *others = on_convolt(model, feeds)
        is_struck = model.graph.node[-1].op_type == holder
        return [np.asarray(~first) if is_struck else first, *others]

    verdict = check(Draw(OPERATORS["Size"][0], 0, 0), run=faulty)
    assert verdict.outcome == Outcome.DISAGREED
    assert verdict.detail.startswith(f"in {placement}: ")


def test_the_sweep_outlives_a_crash_of_onnxruntime():
    d = Draw(OPERATORS["Not"][0], 0, 0)
    assert check(d).outcome == Outcome.AGREED
    on_onnxruntime.process.kill()
    assert check(d) == Verdict(Outcome.NO_ORACLE, "crashed")
    assert check(d).outcome == Outcome.AGREED


def test_the_long_form_prints_a_summary(capsys):
    assert main(["--seed", "1", "--draws", "3", "And"]) == 0
    assert "3 draws of 1 operator versions\nagreed: 3\n" in capsys.readouterr().out
