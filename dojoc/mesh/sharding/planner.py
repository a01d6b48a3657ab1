"""Proposes and solves for one stage. What it finds is only estimated; `dojoc.mesh.trials` measures it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.formulation import Formulation
from dojoc.mesh.sharding.loops import with_loops
from dojoc.mesh.sharding.op_table import Tilings
from dojoc.mesh.sharding.proposers import first_proposals, further_proposals
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojoc.mesh.sharding.surroundings import Surroundings
from dojoc.mesh.sharding.tilings import joined, promising_splits
from dojoc.plan.mesh import Plan
from dojoc.search import ilp, tuning
from dojoc.search.problem import greedy


@dataclass(frozen=True, eq=False)
class Answer:
    """The best choice that was found among a formulation's options, within so many bytes of SRAM."""

    formulation: Formulation
    capacity: float
    solution: ilp.Solution
    later: Iterable[ilp.Solution] = ()  # That the solver has yet to look for

    @property
    def seconds(self) -> float:
        return self.solution.seconds

    @cached_property
    def finished(self) -> Answer:
        return Answer(self.formulation, self.capacity, later[-1]) if (later := [*self.later]) else self

    @cached_property
    def plan(self) -> Plan:
        return self.formulation.plan(self.solution.picks)

    @property
    def sram_bytes(self) -> float:
        return float(self.formulation.problem.usage(self.solution.picks).max())


class Planner:
    """All strategies share the mesh, the costs and the loops."""

    def __init__(self, facts: StageFacts, strategy: str, effort: float) -> None:
        self._facts, self.strategy, self._effort = facts, strategy, effort

    def first(self) -> Answer:
        facts = self._facts
        tilings = with_loops(first_proposals(facts, self.strategy), Surroundings.typical(facts.table, facts.rates))
        return self._best_among(tilings, tuning.SRAM_PLANNED * facts.machine.core.sram, tuning.FIRST_GAP)

    def further(self, answer: Answer) -> Answer | None:
        """Among the answer's own tilings, and others that suit it. None if nothing is worth proposing."""
        facts, picks = self._facts, answer.solution.picks
        if self.strategy != "auto" or not answer.solution.relaxed:
            return None
        decided, own = answer.formulation.decisions(picks), answer.formulation.same_splits(picks, answer.capacity)
        losses = {each: lost / (answer.seconds or 1) for each, lost in answer.formulation.losses(picks).items()}
        around = Surroundings.planned(facts.table, facts.rates, decided)
        proposed = further_proposals(facts, around, decided, losses)
        if not (new := {each: splits for each, splits in proposed.items() if len(splits) > 1}):
            return None
        looped = with_loops(new, Surroundings(facts.table, facts.rates, around.in_dram))
        return self._best_among(own | {c: joined(own[c], looped[c]) for c in looped}, answer.capacity)

    def solved(self, formulation: Formulation, sram_bytes: float, gap: float = 0.0) -> Answer:
        """A large problem is left unfinished once it is within the `gap`."""
        start, least = formulation.frugal
        problem = formulation.problem.within(capacity := max(sram_bytes, least))
        if self.strategy == "greedy":
            picks = greedy(problem, start)
            solution = ilp.Solution(picks, ilp.separable_bound(problem), problem.seconds(picks), relaxed=False)
        else:
            for solution in (later := ilp.solutions(problem, start, self._effort)):
                if solution.gap < gap and sum(problem.options) > tuning.DEAR_OPTIONS:
                    return Answer(formulation, capacity, solution, later)
        return Answer(formulation, capacity, solution)

    def compute_floor(self) -> float:
        """About the least time for which its plan computes, which is far cheaper to find than the plan."""
        facts, allowed = self._facts, self._facts.allowed(self.strategy)
        splits = {
            c: promising_splits(
                c.profile, facts.rates, allowed[c], tuning.SPLITS_PROPOSED * 4, range(len(c.profile.op.operands))
            )
            for c in facts.classes
        }
        estimates = Estimates.of(facts.table, facts.rates, splits)
        return float(sum(c.runs * len(c.members) * estimates.compute[at].min() for c, at in estimates.ranges.items()))

    def _best_among(self, tilings: Tilings, sram_bytes: float, gap: float = 0.0) -> Answer:
        """Which readers share a gather follows from the plan, so it is solved for a guess and then again."""
        facts = self._facts
        tilings = {**tilings, **{each: decided.tiling.counts[None] for each, decided in facts.pinned.items()}}
        answer = self.solved(Formulation(facts, tilings, guessed := facts.gather_shares()), sram_bytes, gap)
        if guessed is None:
            return answer
        shares = facts.gather_shares(answer.formulation.decisions(answer.finished.solution.picks))
        return self.solved(Formulation(facts, tilings, shares), sram_bytes, gap)
