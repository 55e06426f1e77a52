import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from convolt.codegen import current_target, runnable_targets
from convolt.inference import compiled
from convolt.ops.launch import Launcher, launch
from convolt.runtime import Setup
from tests.support import checker

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on the loopback address

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=40, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=1000, derandomize=False, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run each test's last case only")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        last = {(item.path, item.originalname): item for item in items if _is_widest(item)}
        items[:] = last.values()


def _is_widest(item):
    cases = item.callspec.params if hasattr(item, "callspec") else {}
    return cases.get("target") in (None, runnable_targets()[0])


@pytest.fixture(scope="session", autouse=True)
def _fresh_code_cache(tmp_path_factory):
    os.environ["CONVOLT_CACHE"] = str(tmp_path_factory.mktemp("code"))


@pytest.fixture(scope="session", autouse=True)
def _checked_rewrites():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checker.rewriting, "_Driver", checker.CheckingDriver)
        yield


@pytest.fixture
def spare_adders(monkeypatch):
    """Sessions and operators in the test pair their products, whatever the CPU and the target."""

    def paired(*name):
        return replace(current_target(*name), has_spare_adders=True)

    monkeypatch.setattr(compiled, "current_target", paired)
    monkeypatch.setattr(sys.modules[Launcher.__module__], "current_target", paired)
    monkeypatch.setattr(launch, "planner", Launcher().planner)


@pytest.fixture(params={t.vector_bytes: t for t in runnable_targets()}.values(), ids=str)
def target(request, monkeypatch):
    """Each vector width that this CPU can run. Sessions made in the test use it too."""
    monkeypatch.setenv("CONVOLT_TARGET", request.param.name)
    monkeypatch.setattr(launch, "planner", Launcher().planner)
    return request.param


@pytest.fixture
def setup(target):
    """What kernels take, for each target."""
    return Setup(target)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
