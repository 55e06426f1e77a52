"""Only nodes that will matter give a warning, and an outline of the steps does not run them."""

import dataclasses
import warnings

import numpy as np
import pytest

import convolt
from convolt.graph.evaluation import HostNode
from convolt.runtime import Executable
from tests.support.graphs import Graph


def determinants(g, count, **options):
    return g.op("Det", g.op("Neg", g.input(count, 16, 16, **options)))


def complaints(g, *outputs):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        g.session(*outputs)
    return [
        str(w.message).rpartition(": ")[2]
        for w in seen
        if w.category is convolt.SlowOperatorWarning
    ]


def test_only_the_large_and_slow_are_named():
    g = Graph()
    small, large = determinants(g, 2), determinants(g, 256)
    unknown, quick = determinants(g, 2, dynamic=[0]), g.op("NonZero", g.input(300, 300))
    assert complaints(g, small, large, unknown, quick) == ["Det (2)"]


def test_small_nodes_give_no_warning():
    g = Graph()
    assert complaints(g, determinants(g, 255)) == []


@pytest.mark.filterwarnings("ignore::convolt.SlowOperatorWarning")
def test_an_outline_has_the_steps_of_a_run_without_its_work(monkeypatch):
    g = Graph()
    picks = g.op("NonZero", g.op("Relu", g.feed(np.float32([1, -1, 2]))))
    session = g.session(g.op("Exp", determinants(g, 300, dynamic=[0])), picks)
    full, called = session.trace(g.feeds), []

    def noting(original):
        def noted(self, *arguments):
            called.append(self.node.op_type if isinstance(self, HostNode) else "kernels")
            return original(self, *arguments)

        return noted

    monkeypatch.setattr(HostNode, "__call__", noting(HostNode.__call__))
    monkeypatch.setattr(Executable, "run", noting(Executable.run))
    outline = session.trace(g.feeds, outline=True)
    assert called == ["kernels", "NonZero"]
    untimed = [[dataclasses.replace(s, seconds=0) for s in t.steps] for t in (outline, full)]
    assert untimed[0] == untimed[1]
    assert outline.arena_bytes == full.arena_bytes
