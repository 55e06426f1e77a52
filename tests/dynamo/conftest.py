import pytest
import torch

import tests.gpu.conftest  # noqa: F401 (sets up Triton before torch.compile imports it)
from convolt.dynamo import runner


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def sessions(monkeypatch):
    """One entry for each session that the test loads: how often it ran."""
    runs = []

    class Counted(runner.InferenceSession):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self._number = len(runs)
            runs.append(0)

        def run(self, *arguments):
            results = super().run(*arguments)
            runs[self._number] += 1
            return results

    monkeypatch.setattr(runner, "InferenceSession", Counted)
    return runs
