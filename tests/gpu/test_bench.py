"""`convolt bench --device cuda`. Without a GPU, its events are stand-ins."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from convolt import gpu
from convolt.bench import cuda
from convolt.bench.config import parse_case, read_entries
from convolt.bench.operators import define
from convolt.cli import main
from tests.support.devices import DEVICE

CASES = [
    {"op": "interp_bilinear", "x": [1, 3, 5, 5], "size": [7, 9], "align_corners": True},
    {"op": "interp_nearest", "x": [1, 4, 4, 3], "scale_factor": 2, "data_format": "NHWC"},
    {"op": "unfold", "x": [1, 4, 4, 2], "kernel_sizes": 2, "data_format": "NHWC"},
    {"op": "channel_shuffle", "x": [1, 6, 4, 4], "groups": 2, "dtype": "bfloat16"},
    {"op": "unfold_fractal", "x": [1, 1, 4, 4, 16], "kernel_sizes": 2, "dtype": "float16"},
]


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    """Run the command on some cases. Return its records, and all that it prints."""
    monkeypatch.chdir(tmp_path)
    if DEVICE == "cpu":
        event = mock.Mock(**{"elapsed_time.return_value": 0.25})
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(cuda, "DEVICE", "cpu")
        monkeypatch.setattr(cuda, "_SWEPT_BYTES", 64)

    def run(cases, options="", status=0):
        Path("cases.json").write_text(json.dumps(cases))
        with pytest.raises(SystemExit) as stop:
            main(f"bench cases.json --device cuda --rounds 1 --seconds 0 {options}".split())
        out, err = capsys.readouterr()
        assert stop.value.code == status, out + err
        return [json.loads(line) for line in out.splitlines() if line[:1] == "{"], out + err

    return run


@pytest.mark.parametrize("backward", ["", "--backward"])
def test_every_operator_beside_pytorch_and_a_copy(bench, backward):
    found, _ = bench(CASES, f"--json {backward}")
    assert [r["engine"] for r in found] == ["torch", "convolt", "copy"] * 4 + ["convolt", "copy"]
    assert all(r["consistent"] and r["device"] == "cuda" for r in found)
    theirs, ours, copy = found[:3]
    assert ours["bytes"] == copy["bytes"] == 4 * 3 * (25 + 63) * (2 if backward else 1)
    assert ours["speedup"] == pytest.approx(theirs["ms"] / ours["ms"])
    assert ours["roofline"] == pytest.approx(copy["ms"] / ours["ms"])
    assert DEVICE == "cuda" or ours["ms"] == 0.25


def test_the_table_and_the_baseline(bench):
    (_, ours, _), _ = bench(CASES[:1], "--json")
    Path("old").write_text(json.dumps(ours | {"ms": 1e6}))
    assert "The roofline is a copy" in bench(CASES[:1], "--baseline old")[1]
    del ours["device"]
    Path("old").write_text(json.dumps(ours))
    assert "the baseline has none" in bench(CASES[:1], "--baseline old", status=1)[1]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda x, _: x, "largest error"),
        (lambda x, _: x * torch.nan, "NaN"),
        (lambda x, _: x[0], "shape"),
    ],
)
def test_a_wrong_result_is_noticed(bench, monkeypatch, wrong, words):
    monkeypatch.setattr(gpu, "channel_shuffle", wrong)
    found, _ = bench(CASES[3:4], "--json", status=1)
    assert words in found[1]["problem"]


def test_refusals(bench, monkeypatch):
    conv = {"op": "conv2d", "x": [1, 3, 5, 5], "weight": [2, 3, 1, 1]}
    found, printed = bench([conv, CASES[3]], "--json", status=1)
    assert "case 0: convolt.gpu has no conv2d" in printed
    assert len(found) == 3
    assert "no --engine, --threads or --plot" in bench(CASES, "--threads 1", status=1)[1]
    monkeypatch.setattr(gpu, "channel_shuffle", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert "does not fit in the GPU's memory" in bench(CASES[3:4], status=1)[1]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "error: this needs a GPU" in bench(CASES, status=1)[1]


def test_the_projects_own_cases_have_kernels():
    entries = read_entries(Path(__file__).parents[2] / "benchmarks" / "gpu_cases.json")
    assert all(define(parse_case(entry, 16, "cuda")).call_of("gpu") for entry in entries)
