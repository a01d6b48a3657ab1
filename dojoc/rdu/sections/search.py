"""Propose, solve, measure. Proposers add tables of estimates, a shortest path cuts the ops, and the clock judges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise, product
from math import inf

import numpy as np

from dojoc.analysis.roles import is_training_step
from dojoc.progress import progress
from dojoc.rdu.codegen.configure import Fitted, Timed
from dojoc.rdu.codegen.homes import MemoryMap
from dojoc.rdu.codegen.kernels import Segment
from dojoc.rdu.codegen.prefetch import Launch, launches_of
from dojoc.rdu.sections.table import Cuts, Division, Proposal, RunTable
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.errors import DoesNotFitError
from dojort.machine.units import format_bytes

Proposer = Callable[[RunTable], Iterator[Proposal]]


@dataclass(frozen=True, eq=False)
class Mapped:
    division: Division
    segments: Sequence[Segment]
    sections: Sequence[tuple[Fitted, Timed]]
    memory: MemoryMap
    seconds: float
    predicted_seconds: float  # By the closed forms, for the schemes that it has
    launches: Sequence[Launch] = ()  # Once it is finished
    gap: float = 0.0


def search(divisions: Sequence[Division], mapping: str, effort: float, is_greedy: bool) -> Mapped:
    """`auto` also makes the pure mappings where they come within reach, so that it is not slower than they are."""
    if not divisions[0].count:
        return Mapped(divisions[0], (), (), _memory(Proposal(divisions[0], mapping, 0), (0,), []), 0.0, 0.0)
    plans, refusals = list[Mapped](), []
    proposers = [truer_homes] if is_greedy else [truer_homes, homes_by_bytes, other_stores, finer_tiles]
    for name in ("auto", "spatial", "temporal") if mapping == "auto" else (mapping,):
        if plans and name == "spatial" and divisions[0].count > tuning.LONG_SECTION:
            continue
        progress.info(f"cutting {divisions[0].count:,} ops into sections ({name})")
        stores = tuning.FIRST_STORES[: 1 if name == "spatial" else None]
        tables = [RunTable(Proposal(division, name, share)) for division in divisions for share in stores]
        reach = tuning.CONTENDER * min((plan.seconds for plan in plans), default=inf)
        try:
            if min(table.seconds for table in tables) <= reach or divisions[0].count <= tuning.SHORT_SECTION:
                plans.append(_improved(_proposed(tables, proposers if name == "auto" else []), effort))
        except DoesNotFitError as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    progress.info("allocating, placing and routing")
    reach = tuning.CONTENDER * min(plan.seconds for plan in plans)
    finished = (_finished(plan, 0 if is_greedy else effort) for plan in plans if plan.seconds <= reach)
    return min(finished, key=lambda plan: plan.seconds)


def other_stores(table: RunTable) -> Iterator[Proposal]:
    """The sizes within a quarter of a PMU."""
    near = (share for share in tuning.MORE_STORES if abs(share - table.proposal.store_share) <= 0.25)
    return (replace(table.proposal, store_share=share) for share in near)


def finer_tiles(table: RunTable) -> Iterator[Proposal]:
    yield replace(table.proposal, is_fine=True)


def truer_homes(table: RunTable) -> Iterator[Proposal]:
    """Those that its own cuts lead to, if they change the memories' traffic."""
    proposal = replace(table.proposal, cuts=table.cuts)
    if abs(_traffic_seconds(proposal, table) - _traffic_seconds(table.proposal, table)).sum() > _notable(table):
        yield proposal


def homes_by_bytes(table: RunTable) -> Iterator[Proposal]:
    """If they save traffic. In training all is live at the loss, so a short life saves no room."""
    if not is_training_step(table.proposal.division.prepared.graph):
        return
    proposal = replace(table.proposal, by_bytes=True)
    if (_traffic_seconds(table.proposal, table) - _traffic_seconds(proposal, table)).sum() > _notable(table):
        yield proposal


def _traffic_seconds(proposal: Proposal, table: RunTable) -> Array:
    """Per value, in the proposal's homes and with the table's cuts."""
    division, floor = proposal.division, proposal.division.prepared.floor
    rates = np.array([floor.memory_rate(space) for space in floor.spaces])
    passes = division.homes.passes(division.catalog.liveness.lifetimes(table.cuts))
    return passes * division.homes.sizes / rates[proposal.spaces]


def _notable(table: RunTable) -> float:
    return tuning.WORTH_A_ROUND * table.seconds


def _proposed(tables: list[RunTable], proposers: Sequence[Proposer]) -> list[RunTable]:
    """For as long as the best estimate gains, the proposers add more like it."""
    record = inf
    while (best := min(tables, key=lambda table: table.seconds)).seconds < (1 - tuning.WORTH_A_ROUND) * record:
        record, known = best.seconds, {table.proposal for table in tables}
        tables = tables + [RunTable(each) for propose in proposers for each in propose(best) if each not in known]
    return tables


def _improved(tables: Sequence[RunTable], effort: float) -> Mapped:
    """Each round measures the cuts that promise most, corrects the tables by what it finds, and solves them again."""
    plans, tried, refusals, misses = dict[Mapped, RunTable](), set[tuple[RunTable, Cuts]](), [], 0
    clocks = {table.proposal.division.configurer.clock for table in tables}
    budget, best = sum(clock.kernels_timed for clock in clocks) + effort * tuning.KERNELS_PER_EFFORT, None
    while untried := [table for table in tables if (table, table.cuts) not in tried]:
        table = min(untried, key=lambda table: table.seconds)
        is_spent = misses == tuning.PATIENCE or sum(clock.kernels_timed for clock in clocks) > budget
        if best and (is_spent or table.seconds > (1 - tuning.WORTH_A_ROUND) * best.seconds):
            break
        tried.add((table, table.cuts))
        try:
            plans[plan := _measured(table)] = table
        except DoesNotFitError as refusal:
            refusals.append(refusal)
            continue
        misses = misses + 1 if best and plan.seconds > (1 - tuning.WORTH_A_ROUND) * best.seconds else 0
        if not best or plan.seconds < best.seconds:
            best, error = plan, plan.seconds / table.predicted((0, *(each.stop for each in plan.segments)))
        runs = {timed: (each.start, each.stop, timed.seconds) for each, (_, timed) in zip(plan.segments, plan.sections)}
        for each, run in product(tables, runs.values()):
            each.correct(*run, table)
        # The clock never sees a run whose estimate is too high, so untimed runs have half the benefit of the doubt.
        for each in tables:
            each.solve(error**0.5 or 1, is_learning=True)
    if not best:
        raise refusals[0]
    (table := plans[best]).solve(tuning.CONTENDER**2)  # The best of the timed runs, put together
    with suppress(DoesNotFitError):
        return best if (table, table.cuts) in tried else min(best, _measured(table), key=lambda plan: plan.seconds)
    return best


def _measured(table: RunTable) -> Mapped:
    """Builds and times the table's cuts. Further schemes are timed only where their estimates leave room for a gain."""
    division = table.proposal.division
    segments, estimates, firsts = zip(*(each for run in pairwise(table.cuts) for each in _fitting(table, *run)))
    cuts = (0, *(segment.stop for segment in segments))
    memory = _memory(table.proposal, cuts, [stage for each in firsts for stage in each.problem.stages])
    keys = [(first, tuple(memory.homes[v].tensor for v in each.values)) for first, each in zip(firsts, segments)]
    counts, sections = Counter(keys), dict[Hashable, tuple[Fitted, Timed]]()
    predicted = dict(zip(keys, estimates))
    for (first, tensors), segment in dict(zip(keys, segments)).items():
        best = first, division.configurer.timed(first, tensors)
        doubt = max(best[1].seconds / predicted[first, tensors], 1) ** 0.5  # The others are likely to err alike.
        negligible = tuning.SLIGHT * table.seconds / len(counts) / counts[first, tensors]
        for estimate, fitted in islice(table.candidates(segment.start, segment.stop), tuning.SCHEMES_TIMED):
            if not estimate * doubt < best[1].seconds - negligible:
                break
            if fitted.problem.stages != first.problem.stages:  # The tensors' homes follow from them.
                continue
            if (timed := division.configurer.timed(fitted, tensors)).seconds < best[1].seconds:
                best, predicted[first, tensors] = (fitted, timed), estimate
        sections[first, tensors] = best
    seconds = division.total([sections[key][1].seconds for key in keys])
    estimated = division.total([predicted[key] for key in keys])
    return Mapped(division, segments, [sections[key] for key in keys], memory, seconds, estimated)


def _memory(proposal: Proposal, cuts: Cuts, stage_of: Sequence[int]) -> MemoryMap:
    homes, lifetimes = proposal.division.homes, proposal.division.catalog.liveness.lifetimes(cuts)
    stages = homes.stages(np.array(stage_of, int))
    return homes.placed(lifetimes, stages, proposal.spaces_for(lifetimes, stages), proposal.store_bytes)


def _fitting(table: RunTable, start: int, stop: int) -> Iterator[tuple[Segment, float, Fitted]]:
    """A run that does not fit after all is halved."""
    if first := next(table.candidates(start, stop), None):
        yield table.proposal.division.catalog.segment(start, stop), *first
    elif stop - start > 1:
        table.correct(start, stop, inf, table)
        yield from _fitting(table, start, (start + stop) // 2)
        yield from _fitting(table, (start + stop) // 2, stop)
    else:
        prepared = table.proposal.division.prepared
        op, floor = prepared.graph.ops[start], prepared.floor
        room = format_bytes(floor.stage_sites * (floor.machine.core.sram - table.proposal.store_bytes))
        raise DoesNotFitError(
            f"no tile of the op {op.label!r} (factors {list(op.sizes)}) fits in the {room} that the PMUs have for "
            "buffers. Use more tiles, or raise core.sram"
        )


def _finished(plan: Mapped, effort: float) -> Mapped:
    """With routes and prefetches, and with sites and places from the solvers where the step could gain by them."""
    configurer, counts, finished = plan.division.configurer, Counter(plan.sections), {}
    slack = {each: count * (each[1].seconds - max(each[1].memory_seconds.values())) for each, count in counts.items()}
    budget = configurer.clock.kernels_timed + effort * tuning.KERNELS_PER_EFFORT * tuning.MATTERS
    for (fitted, first), seconds in sorted(slack.items(), key=lambda item: -item[1]):
        may_gain = seconds * len(slack) > tuning.SLIGHT * plan.seconds and configurer.clock.kernels_timed < budget
        solved, gap_seconds = configurer.solved(fitted, first, effort * may_gain)
        finished[first] = configurer.clock.with_routes(solved), gap_seconds
    timed, gaps = zip(*(finished[first] for _, first in plan.sections))
    launches = launches_of(plan.segments, timed, plan.memory, configurer.clock)
    seconds = plan.division.total([launch.timed.seconds for launch in launches])
    return replace(plan, launches=launches, seconds=seconds, gap=sum(gaps) / seconds)
