"""The critical path through a section's tasks: each op waits for the last of its operands, not for their sum."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from dojoc.mesh.codegen.tasks import Task
from dojoc.mesh.estimate.tasks import Work, work_of
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.machine.model import Machine
from dojort.mesh.instructions import Exchange

_LONG_STALL = 1.0  # Seconds in which all that is under way arrives


class Milestone(NamedTuple):
    """An exchange or, last, the section's end. It is reached at the later of two times."""

    exchange: Exchange | None
    after_start: float
    after_previous: float  # Less than the difference, since fetches go on while the one before is held up


def milestones_of(facts: StageFacts, tasks: Sequence[Task]) -> list[list[Milestone]]:
    """By section."""
    works, machine = work_of(facts, tasks), facts.machine
    spare = (machine.core.sram - _bytes_in_use(tasks, works)).tolist()
    cuts = (bisect_left(tasks, origin, key=lambda task: task.origin) for origin in facts.graph.sections)
    found = []
    for own in (slice(*ends) for ends in pairwise([0, *cuts, len(tasks)])):
        exchanges = [task.exchange for task in tasks[own] if task.exchange]
        moments = _moments(tasks[own], works[own], spare[own], machine, 0.0)
        gaps = np.diff(moments, prepend=0)
        if any(each.action == "receive" for each in exchanges):
            stalls = [0, *(_LONG_STALL * (each.action == "receive") for each in exchanges)]
            gaps = np.diff(_moments(tasks[own], works[own], spare[own], machine, _LONG_STALL), prepend=0) - stalls
        found.append(list(map(Milestone, [*exchanges, None], moments, gaps.tolist())))
    return found


def _bytes_in_use(tasks: Sequence[Task], works: Sequence[Work]) -> Array:
    """Of SRAM while each task runs. What no task writes first is always there."""
    spans: dict[int, list[int]] = {}
    for at, task in enumerate(tasks):
        for home in task.homes:
            if (buffer := home.buffer).space == "sram":
                is_made = home is task.homes[-1] and not task.exchange
                span = spans.get(buffer.address) or [at * is_made, at if is_made else len(tasks) - 1, buffer.bytes]
                spans[buffer.address], span[1] = span, max(span[1], at)
    first, last, size = np.array([*spans.values()], np.int64).reshape(-1, 3).T
    changes = np.bincount(first, size, len(tasks) + 1) - np.bincount(last + 1, size, len(tasks) + 1)
    return np.asarray(changes.cumsum()[:-1] + [w.buffer_bytes * (t.kind == "op") for t, w in zip(tasks, works)])


def _moments(
    tasks: Sequence[Task], works: Sequence[Work], spare: list[float], machine: Machine, stall: float
) -> list[float]:
    """When it reaches each exchange and its end, if each receive takes `stall`."""
    now, starts, moments = 0.0, list[float](), list[float]()
    readable: dict[int, int] = {}  # By buffer, the first task at which a fetch of it can start
    drained: dict[Hashable, float] = defaultdict(float)  # By queue
    stored: dict[int, float] = defaultdict(float)  # By task, when the stores arrive that its end waits for
    fetched: dict[Hashable, int] = {}  # The latest task to need each copy, which is kept for the next if it fits
    next_use, core, has_edge = _next_uses(tasks), machine.core, not machine.dram.is_local
    served = 0.0  # When the DRAM at the edge last waited. It is ready for a store from then on.

    def held(size: float, at: int, towards: int) -> int:
        """The task nearest to `towards` until which the spare SRAM can hold a buffer of the task `at`."""
        step = 0 if core.runs_kernels else 1 if towards > at else -1
        for _ in range(min(abs(towards - at), tuning.TASKS_OVERLAPPED) * abs(step)):
            if spare[at + step] < size:
                break
            at += step
            spare[at] -= size
        return at

    for at, (task, work) in enumerate(zip(tasks, works)):
        now += task.launches * core.kernel_cycles / core.clock
        starts.append(now)
        if exchange := task.exchange:
            moments.append(now)
            now += stall * (exchange.action == "receive")
        for each in work.fetches:
            earliest = readable.get(source := task.homes[each.home].buffer.address, 0)
            if each.tiles == 1 and not core.runs_kernels:
                before = fetched.get(contents := (source, earliest, each.windows))
                fetched[contents] = at
                if before is not None and each.buffer_bytes <= min(spare[before + 1 : at], default=inf):
                    spare[before + 1 : at] = [left - each.buffer_bytes for left in spare[before + 1 : at]]
                    continue
            start = held(each.buffer_bytes, at, earliest)
            queue = each.in_dram, start < at
            drained[queue] = max(drained[queue], starts[start]) + each.drain
            arrival = drained[queue] + each.latency - min(each.signal, starts[start])
            now, served = max(now, arrival), max(served, arrival * each.in_dram)
        now, end = now + work.seconds, at
        if any(each.in_dram and each.tiles > 1 for each in work.fetches):
            served = now
        if store := work.store:
            end = held(store.buffer_bytes, at, next_use[at] - 1)
            drained["store"] = max(drained["store"], now) + store.drain
            ready = served if store.in_dram and has_edge else starts[at]
            stored[end] = max(stored[end], drained["store"] + store.latency - min(store.signal, now - ready))
        if not exchange or exchange.action != "send":
            readable[task.homes[-1].buffer.address] = end + 1
        now = max(now, stored.pop(at, 0.0))
    return [*moments, now]


def _next_uses(tasks: Sequence[Task]) -> list[int]:
    """For each task, the next that uses what it writes, or the end."""
    found, first = [], dict[int, int]()
    for at in reversed(range(len(tasks))):
        found.append(first.get(tasks[at].homes[-1].buffer.address, len(tasks)))
        first.update((home.buffer.address, at) for home in tasks[at].homes)
    return found[::-1]
