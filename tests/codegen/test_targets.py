"""Which instruction sets a CPU gets, and which source keys the code cache."""

import shutil
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from convolt.codegen import cache, runnable_targets
from convolt.errors import ConvoltError

V2 = "sse4.2 popcnt"
V3 = f"{V2} avx2 fma f16c bmi bmi2 lzcnt movbe"
V4 = f"{V3} avx512f avx512bw avx512dq avx512vl"


def targets_of(monkeypatch, triple, features):
    reported = llvm.targets.FeatureMap(dict.fromkeys(features.split(), True))
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: reported)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    return runnable_targets.__wrapped__()


@pytest.mark.parametrize(
    ("triple", "features", "names"),
    [
        ("x86_64-unknown-linux-gnu", V4, "avx512 avx2 sse"),
        ("x86_64-unknown-linux-gnu", V3, "avx2 sse"),
        ("x86_64-unknown-linux-gnu", V3.replace("bmi2", ""), "avx2 sse"),
        ("x86_64-pc-windows-msvc", V3.replace("fma", ""), "sse"),
        ("x86_64-unknown-linux-gnu", V4.replace("f16c", ""), "avx2 sse"),
        ("arm64-apple-darwin", "", "neon"),
    ],
)
def test_instruction_sets_follow_from_features(monkeypatch, triple, features, names):
    assert [target.name for target in targets_of(monkeypatch, triple, features)] == names.split()


def test_a_feature_that_the_host_hides_is_switched_off(monkeypatch):
    avx2, _ = targets_of(monkeypatch, "x86_64-unknown-linux-gnu", V3.replace("f16c", ""))
    assert "-f16c" in avx2.features.split(",")
    assert (avx2.has("bmi2"), avx2.has("f16c")) == (True, False)


def test_an_unknown_architecture_is_refused(monkeypatch):
    with pytest.raises(ConvoltError, match="none of the instruction sets"):
        targets_of(monkeypatch, "riscv64-unknown-linux-gnu", "v")


@pytest.mark.parametrize("file", ["kernels/conv/winograd/guard.py", "codegen/isa/sse.py"])
def test_the_caches_key_covers_subfolders(monkeypatch, tmp_path, file):
    copy = shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "convolt")
    monkeypatch.setattr(cache, "__file__", str(copy / "codegen" / "cache.py"))
    before = cache._generator_digest.__wrapped__()
    (copy / file).write_text("changed")
    assert cache._generator_digest.__wrapped__() != before
