"""The short cut through llvmlite's builder changes no code."""

from llvmlite import ir

from convolt.codegen import Code, emitter, jit
from convolt.runtime.kernel import Variant
from tests.support.graphs import dynamic_network


def test_kernels_are_those_of_llvmlites_own_builder(monkeypatch):
    g, y = dynamic_network()
    session = g.session(y, threads=1)
    plan = session._engine.only_stage().plan(list(g.feeds.values())).plan
    variants = {kernel for _, kernel in plan.blueprint.kernels}
    codes = {variant: Code.at(variant.address()).image for variant in variants}
    assert len(codes) > 2
    monkeypatch.setattr(emitter, "QuickBuilder", ir.IRBuilder)
    assert {variant: jit._object_code(Variant._build(variant)) for variant in variants} == codes
