"""Make plans and keep them. Models and operators on arrays both come through here.

A plan is described, its weights are packed while its kernels compile, and then it is linked.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from convolt.collector import collector_paused
from convolt.locks import new_lock
from convolt.plan.builder import FAST_FORMS, PlanBuilder, Step
from convolt.plan.depth_first import DEPTH_FIRST, may_chain
from convolt.plan.linked import LinkedPlan
from convolt.plan.plan import Plan, Ports
from convolt.plan.replay import Recorder, Replayed
from convolt.plan.script import Scripted
from convolt.plan.store import WeightStore
from convolt.runtime import Setup
from convolt.runtime.compiling import compile_beside

_RUNS_OF_A_DRAFT = 8
_RUNS_OF_A_DRAFT_IN_A_STREAM = 256  # so that far fewer than one run in a hundred is planned again
_FEWEST_IN_A_STREAM = 16  # plans
_LARGEST_DRAFT = 2**28  # bytes that its steps write


class Request(NamedTuple):
    """All that a plan is made from."""

    describe: Callable[[PlanBuilder], Ports]
    """Emits the steps. It may be called again, and must not keep a caller's arrays."""
    setup: Setup
    threads: int
    disabled: frozenset[str]
    team: int = 0


class Planner:
    """Keeps the plans that were used last, and the weights that they share.

    Finding chains takes milliseconds. So any plan after the first is a draft, without them, until
    it has run a few times. The drafts of a script are replayed, and not described.
    """

    def __init__(self, most_plans: int, most_recurring: int = 0) -> None:
        """Each dropped plan that is needed again makes room for one more, up to most_recurring.

        So the lengths of sentences all become warm, and sizes that never return cost no memory.
        """
        self.plans: OrderedDict[Hashable, LinkedPlan] = OrderedDict()
        self._most_plans, self._most_recurring = most_plans, most_recurring
        self._dropped_hashes: deque[int] = deque(maxlen=most_recurring)  # a key may hold weights
        self._runs_of_drafts: dict[Hashable, int] = {}
        self._stores: dict[Setup, WeightStore] = {}
        self._recorders: dict[tuple[Setup, frozenset[str]], Recorder] = {}
        self._lock = new_lock()

    def find(self, key: Hashable) -> LinkedPlan | None:
        """Return the plan for one run, or None if it is time to `make` one."""
        try:
            self.plans.move_to_end(key)
            if self._runs_of_drafts and key in self._runs_of_drafts:
                self._runs_of_drafts[key] += 1
                is_stream = self._recorders and len(self.plans) >= _FEWEST_IN_A_STREAM
                runs = _RUNS_OF_A_DRAFT_IN_A_STREAM if is_stream else _RUNS_OF_A_DRAFT
                if self._runs_of_drafts[key] > runs:
                    return None
            return self.plans[key]
        except KeyError:  # also if another thread has just dropped it
            return None

    def make(self, key: Hashable, request: Request, *, is_lasting: bool = False) -> LinkedPlan:
        """Return a plan, and keep it unless its key is None. One that is to last is no draft."""
        with self._lock:
            if (linked := self.find(key)) and not (is_lasting and key in self._runs_of_drafts):
                return linked  # another thread was first
            linked, is_draft = self._linked(
                request, may_draft=bool(self.plans) and key not in self.plans and not is_lasting
            )
            has_returned = key not in self.plans and hash(key) in self._dropped_hashes
            if has_returned and self._most_plans < self._most_recurring:
                self._most_plans += 1
            if key is not None:
                self._runs_of_drafts.pop(key, None)
                self._runs_of_drafts.update({key: 1} if is_draft else {})
                self.plans[key] = linked
            if len(self.plans) > self._most_plans:
                dropped, _ = self.plans.popitem(last=False)
                self._runs_of_drafts.pop(dropped, None)
                self._dropped_hashes.append(hash(dropped))
            return linked

    def _linked(self, request: Request, *, may_draft: bool) -> tuple[LinkedPlan, bool]:
        """Return a new plan, and whether it is a draft."""
        chains, extras = DEPTH_FIRST not in request.disabled, _Extras(self, request)
        with collector_paused():
            if may_draft and (replayed := self._replayed(request, extras)):
                plan, stencil, result_bytes = replayed
                chains = chains and may_chain(request.setup, result_bytes)
                if not chains or sum(result_bytes) < _LARGEST_DRAFT:
                    return LinkedPlan(plan, extras.exact, request.team, stencil), chains
            builder, ports = self._described(request)
            traffic = sum([step.result.buffer.nbytes for step in builder.steps])
            is_draft = chains and may_draft and traffic < _LARGEST_DRAFT
            chains, has_team = chains and not is_draft, bool(request.team)
            plan = Plan.of(builder, ports, request.threads, chains=chains, has_team=has_team)
            return LinkedPlan(plan, extras.exact, request.team), is_draft

    def _described(self, request: Request) -> tuple[PlanBuilder, Ports]:
        store = self._store(request.setup)
        while True:
            builder = PlanBuilder(request.setup, store, request.disabled)
            ports = request.describe(builder)
            calls = [call for step in builder.steps for call in step.calls]
            if compile_beside(store.pack, calls, request.threads):
                return builder, ports  # else some weights ruled out a form, and the next is chosen

    def _replayed(self, request: Request, steps: Iterable[Step]) -> Replayed | None:
        if not isinstance(request.describe, Scripted):
            return None
        script, inputs = request.describe.script, request.describe.inputs
        setup, disabled = request.setup, request.disabled
        if (recorder := self._recorders.get((setup, disabled))) is None:
            recorder = Recorder(script, setup, self._store(setup), disabled)
            self._recorders[setup, disabled] = recorder
        return recorder.plan(inputs, request.threads, steps, has_team=bool(request.team))

    def _store(self, setup: Setup) -> WeightStore:
        packing = replace(setup, fits_tiles=True, threads=1)
        return self._stores.setdefault(packing, WeightStore(packing))


class _Extras:
    """What few runs of a plan need, made once and only then."""

    def __init__(self, planner: Planner, request: Request) -> None:
        self._planner, self._request = weakref.proxy(planner), request
        self._exact: LinkedPlan | None = None
        self._steps: list[Step] | None = None

    def exact(self) -> LinkedPlan:
        """Return the plan without fast forms."""
        if self._exact is None:
            direct = self._request._replace(disabled=self._request.disabled | FAST_FORMS)
            with self._planner._lock:
                self._exact = self._exact or self._planner._linked(direct, may_draft=False)[0]
        return self._exact

    def __iter__(self) -> Iterator[Step]:
        """Give the steps of a replayed plan, for a report."""
        if self._steps is None:
            with self._planner._lock:
                builder, _ = self._planner._described(self._request)
            self._steps = [step._replace(calls=()) for step in builder.steps]
        return iter(self._steps)
