"""The verdict on one draw."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

import tests.sweep.recipes  # noqa: F401 (they register themselves)
from tests.sweep import known, oracle
from tests.sweep.draw import Draw
from tests.sweep.engines import RunError, on_convolt
from tests.sweep.judges import difference, exact
from tests.sweep.placements import PLACEMENTS, Placed, result_types


class Outcome(Enum):
    AGREED = "agreed"
    KNOWN = "known"
    """It differs from the oracle as `known.py` foresees, and its placements agree."""
    NO_ORACLE = "no oracle"
    """ONNX Runtime gave no answer, and the placements agree."""
    UNRUN = "run by neither"
    """ONNX Runtime gave no answer, and convolt raised in every placement."""
    DISAGREED = "disagreed"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""


@np.errstate(all="ignore")
def check(d: Draw, run=on_convolt, show=lambda *_: None) -> Verdict:
    """Run the node in every placement. `show` gets a label and a value for each step."""
    results = result_types(d)
    runs = {}
    for name, place in PLACEMENTS.items():
        if placed := place(d, results):
            runs[name] = placed, _attempt(run, placed)
            show(name, *runs[name])
    refusals, problems = [], {}
    for answer in oracle.answers(d, results, refusals):
        show("oracle", None, answer)
        found = _problems(d, runs, answer)
        problems = {name: text for name, text in (problems or found).items() if name in found}
        if not problems:
            return Verdict(Outcome.AGREED)
    failures = {name: out for name, (_, out) in runs.items() if isinstance(out, RunError)}
    reason = known.reason(d, is_refusal=bool(failures)) if problems else None
    if problems and not reason:
        return _disagreement(problems)
    if failures:
        if len(failures) < len(runs) or any(error.is_fatal for error in failures.values()):
            return _disagreement(failures)
    elif among_placements := _problems(d, runs, runs["constant"][1]):
        return _disagreement(among_placements, "against the result on constants, ")
    if reason:
        return Verdict(Outcome.KNOWN, reason)
    if failures:
        return Verdict(Outcome.UNRUN, str(failures["top"]))
    return Verdict(Outcome.NO_ORACLE, " | ".join(dict.fromkeys(refusals)))


def _attempt(run, placed: Placed) -> list | RunError:
    try:
        return run(placed.model, placed.feeds)
    except RunError as error:
        return error


def _problems(d: Draw, runs: dict, answer: list) -> dict[str, str]:
    """Return what is wrong in each placement that does not give this answer."""
    problems = {}
    for name, (placed, outputs) in runs.items():
        if isinstance(outputs, RunError):
            problems[name] = str(outputs)
            continue
        triples = zip(placed.model.graph.output, outputs, placed.expect(answer), strict=True)
        for declared, actual, expected in triples:
            judge = exact if declared.name.endswith("_shape") else d.judge
            if problem := difference(actual, expected, judge):
                problems.setdefault(name, problem)
    return problems


def _disagreement(problems: dict, preface: str = "") -> Verdict:
    first = next(iter(problems.values()))
    return Verdict(Outcome.DISAGREED, f"{preface}in {', '.join(problems)}: {first}")
