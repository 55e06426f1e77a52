"""`convolt bench` and `convolt tune`."""

import copy
import json
import random

import pytest
from PIL import Image

QUICK = "--rounds 1 --seconds 0"
CASES = [
    {"op": "interp_bilinear", "x": [-1, 3, 9, 9], "size": [5, 20], "scale_factor": 2},
    {"op": "interp_nearest", "x": [1, 4, 4, 3], "scale_factor": 2, "data_format": "NHWC"},
    {"op": "interp_bicubic", "x": [1, 3, 9, 9], "size": 12, "align_corners": True},
    {"op": "conv2d", "x": [1, 9, 9, 4], "weight": [6, 2, 3, 3], "groups": 2, "data_format": "NHWC"},
    {"op": "conv3d", "x": [1, 2, 4, 5, 5], "weight": [3, 2, 2, 2, 2], "stride": 2},
    {
        "op": "conv2d_transpose",
        "x": [1, 4, 5, 5],
        "weight": [4, 3, 3, 3],
        "stride": 2,
        "output_padding": 1,
    },
    {"op": "unfold", "x": [1, 6, 6, 2], "kernel_sizes": 3, "paddings": 1, "data_format": "NHWC"},
    {"op": "unfold_fractal", "x": [1, 2, 6, 6, 16], "kernel_sizes": 3, "dtype": "float16"},
    {"op": "channel_shuffle", "x": [1, 6, 4, 4], "groups": 2},
]


def records(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def paddle_case(shape="[-1L, 3L, 9L, 9L]", size="(4L, 5L)"):
    info = {"x": {"dtype": "float32", "shape": shape, "type": "Variable"}, "size": {"value": size}}
    info |= {"align_corners": {"value": "True"}, "scale_factor": {"value": "None"}}
    return {"op": "interp_bilinear", "param_info": info}


@pytest.mark.parametrize("backward", ["", "--backward"])
def test_bench_every_operator(convolt_says, tmp_path, backward):
    (tmp_path / "cases.json").write_text(json.dumps(CASES))
    found = records(convolt_says(f"bench cases.json --json --unknown-dim 2 {QUICK} {backward}"))
    assert all(record["consistent"] and record["ms"] > 0 for record in found)
    assert [r["case"] for r in found if r["engine"] == "convolt"] == list(range(len(CASES)))
    assert [r["case"] for r in found if r["engine"] == "torch"] == [0, 1, 2, 3, 4, 5, 6, 8]
    assert any(record["engine"] == "onnxruntime" for record in found) != bool(backward)
    assert found[0]["bytes"] == 4 * 6 * (81 + 100) * (2 if backward else 1)


def test_bench_reports_bad_cases_and_runs_the_others(convolt_says, tmp_path):
    cases = [
        paddle_case("[-1L, 3L"),
        paddle_case(),
        paddle_case(size="__import__('os')"),
        paddle_case("[9999, 9999, 999, 999]"),
    ]
    text = json.dumps(
        [*cases, {"op": "conv2d", "x": [1, 3, 9, 9]}, CASES[0] | {"sise": 3}], indent=3
    )
    (tmp_path / "cases.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    printed = convolt_says(f"bench cases.json --json --engine torch {QUICK}", status=1)
    assert [(r["case"], r["config"]["x"]) for r in records(printed)] == [(1, [16, 3, 9, 9])] * 2
    for words in (
        "0: field 'x': cannot read",
        "2: size must be",
        "3: field 'x': the case needs",
        "4: field 'weight'",
        "5: field 'sise'",
    ):
        assert f"error: case {words}" in printed


def test_bench_notices_a_wrong_result(convolt_says, tmp_path, monkeypatch):
    (tmp_path / "cases.json").write_text(json.dumps(CASES))
    monkeypatch.setattr("convolt.ops.channel_shuffle_grad", lambda dy, *_, **__: dy)
    printed = convolt_says(f"bench cases.json --json --backward --config-id 8 {QUICK}", status=1)
    assert [(r["engine"], r["consistent"]) for r in records(printed)] == [
        ("torch", True),
        ("convolt", False),
    ]


def test_bench_a_model_against_a_baseline_with_a_picture(convolt_says, tmp_path):
    found = records(convolt_says(f"bench colour.onnx --json {QUICK}"))
    assert [record["engine"] for record in found] == ["onnxruntime", "openvino", "convolt"]
    for factor, status in ((1e6, 0), (1e-6, 1)):
        (tmp_path / "old").write_text(
            "\n".join(json.dumps(r | {"ms": r["ms"] * factor}) for r in found)
        )
        printed = convolt_says(f"bench colour.onnx --baseline old --plot roof.png {QUICK}", status)
        assert ("regression" in printed) == bool(status)
    with Image.open("roof.png") as picture:
        assert len(picture.getcolors(2**20)) > 10


def test_tune(convolt_says, tmp_path):
    (tmp_path / "cases.json").write_text(json.dumps(CASES))
    assert "Schedule(" in convolt_says(f"tune cases.json --config-id 3 {QUICK}")


def test_no_mutated_case_escapes_as_a_traceback(convolt_says, tmp_path):
    dice, junk = (
        random.Random(0),
        [None, -1, 0, 2.5, "x", "(", [], [[1]], [0, 1], {}, True, 10**30, "[1L, 2L]"],
    )
    cases = []
    for _ in range(300):
        case = copy.deepcopy(dice.choice([*CASES, paddle_case(), paddle_case()]))
        part = dice.choice(
            [case, *case.get("param_info", {}).values(), case.get("param_info", case)]
        )
        part[dice.choice(list(part))] = dice.choice(junk)
        cases.append(case)
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    printed = convolt_says(f"bench cases.json --json --engine convolt {QUICK}", status=1)
    assert len(records(printed)) + printed.count("error: case") == len(cases)
