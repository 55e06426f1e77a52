"""Check graph passes on generated programs."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hypothesis
import numpy as np
import onnx
from hypothesis.strategies import SearchStrategy

from convolt.accuracy import compare
from convolt.files import save_arrays, writing
from convolt.graph import export, find_rule
from convolt.graph.program import Program
from convolt.testing.engines import Engine, default_engine

Pass = str | Callable[[onnx.ModelProto], onnx.ModelProto | None]
"""A name of convolt's rewrites, or a function that returns a model or edits it in place."""
Expectation = Sequence[str] | Callable[[Program], Sequence[str]]


@dataclass
class ScanReport:
    drawn: int = 0
    invalid: int = 0
    rewritten: int = 0
    declined: int = 0
    """The valid programs that the passes left as they were."""

    def __str__(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in vars(self).items())


class ScanError(AssertionError):
    """A scan failed. If one program is to blame, it is here in its smallest form, and saved."""

    def __init__(
        self,
        message: str,
        report: ScanReport,
        program: Program | None = None,
        folder: Path | None = None,
    ) -> None:
        super().__init__(f"{message} ({report})")
        self.report, self.program, self.folder = report, program, folder


def scan(
    programs: SearchStrategy[Program],
    passes: Sequence[Pass],
    *,
    expected_ops: Expectation | None = None,
    is_valid: Callable[[Program], bool] = lambda program: True,
    rtol: float | None = None,
    atol: float | None = None,
    engines: Sequence[Engine] = (),
    baseline: Engine | None = None,
    examples: int = 100,
    min_valid: int | None = None,
    seed: int = 0,
    save_to: Path | str | None = None,
) -> ScanReport:
    """Run programs with and without the passes, and compare.

    Each engine runs both versions, unless a baseline is given to run the original. A program is
    invalid if the filter, or the first engine to run it, refuses it. Without tolerances the
    accuracy contract applies. Min_valid programs must be valid: by default, a quarter of examples.
    """
    steps = [_as_function(step) for step in passes]
    trial = _Trial(steps, expected_ops, list(engines or [default_engine()]), baseline, rtol, atol)
    report = ScanReport()
    failures: list[tuple[Program, Exception]] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs)
    def check(program: Program) -> None:
        tally = ScanReport() if failures else report  # shrinking does not count
        tally.drawn += 1
        original = trial.original_results(program) if is_valid(program) else None
        if original is None:
            tally.invalid += 1
            return
        try:
            is_rewritten = trial.check(program, original)
        except Exception as error:
            failures.append((program, error))
            raise
        tally.rewritten += is_rewritten
        tally.declined += not is_rewritten

    try:
        check()
    except hypothesis.errors.Unsatisfiable:
        pass  # reported below, as too few valid programs
    except Exception as error:
        if not failures:
            raise
        program, cause = failures[-1]  # Hypothesis replays the smallest last
        folder = _save(program, save_to)
        raise ScanError(
            f"{cause}\n{program}\nSaved in {folder}", report, program, folder
        ) from error
    needed = max(1, examples // 4 if min_valid is None else min_valid)
    if report.drawn - report.invalid < needed:
        raise ScanError(f"fewer than {needed} valid programs ran{trial.last_refusal}", report)
    print(f"scan: {report}")
    return report


@dataclass
class _Trial:
    passes: Sequence[Callable[[onnx.ModelProto], onnx.ModelProto | None]]
    expected_ops: Expectation | None
    engines: Sequence[Engine]
    baseline: Engine | None
    rtol: float | None
    atol: float | None
    last_refusal: str = ""

    def original_results(self, program: Program) -> Sequence[Any] | None:
        """Return the first engine's results without the passes, or None if it refuses."""
        engine, data = self.baseline or self.engines[0], program.model().SerializeToString()
        try:
            return engine.run(data, program.feeds)
        except Exception as error:
            self.last_refusal = f"; {engine.name} last said: {error}"
            return None

    def check(self, program: Program, original: Sequence[Any]) -> bool:
        """Raise if the passes break the program. Return whether they changed it."""
        model = program.model()
        for step in self.passes:
            model = step(model) or model
        found = [node.op_type for node in model.graph.node]
        wanted = self.expected_ops(program) if callable(self.expected_ops) else self.expected_ops
        if wanted is not None and found != list(wanted):
            raise AssertionError(f"expected the operators {list(wanted)}, got {found}")
        for number, engine in enumerate(self.engines):
            if number and self.baseline is None:
                original = engine.run(program.model().SerializeToString(), program.feeds)
            results = engine.run(model.SerializeToString(), program.feeds)
            for index, pair in enumerate(zip(results, original, strict=True)):
                self._compare(*pair, f"output {index} differs on {engine.name}")
        return _meaning(model) != _meaning(program.model())

    def _compare(self, actual: Any, expected: Any, context: str) -> None:
        if self.rtol is not None or self.atol is not None:
            np.testing.assert_allclose(
                actual, expected, self.rtol or 0, self.atol or 0, err_msg=context, strict=True
            )
        elif problem := compare(actual, expected).problem:
            raise AssertionError(f"{context}: {problem}")


def _as_function(step: Pass) -> Callable[[onnx.ModelProto], onnx.ModelProto | None]:
    if not isinstance(step, str):
        return step
    rule = find_rule(step)

    def apply(model: onnx.ModelProto) -> onnx.ModelProto:
        rewritten, decisions = export.optimize(model.SerializeToString(), [rule])
        return rewritten if any(decision.reason is None for decision in decisions) else model

    return apply


def _meaning(model: onnx.ModelProto) -> list[object]:
    """Return what a model computes, without the names and notes that a round trip may add."""
    weights = {
        tensor.name: onnx.numpy_helper.to_array(tensor).tobytes()
        for tensor in model.graph.initializer
    }
    return [
        (
            node.op_type,
            [weights.get(name, name) for name in node.input],
            sorted(map(str, node.attribute)),
        )
        for node in model.graph.node
    ]


def _save(program: Program, save_to: Path | str | None) -> Path:
    if save_to is not None:
        Path(save_to).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="convolt-scan-", dir=save_to))
    with writing(folder / "model.onnx") as file:
        file.write(onnx.shape_inference.infer_shapes(program.model()).SerializeToString())
    save_arrays(program.feeds, folder / "inputs.npz")
    return folder
