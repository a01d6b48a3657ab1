"""The time of one configuration, and of a step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from math import prod

import numpy as np

from dojort.dtypes import Array
from dojort.errors import ProgramError
from dojort.machine.rdu import Rdu
from dojort.rdu.code import Configuration, Kernel, Load, RduCode, Space, Store, Table, block_of
from dojort.rdu.floor import Floor
from dojort.rdu.pcu import Task, tile_cost
from dojort.rdu.pipeline import Schedule, Wait, stream_waits
from dojort.rdu.rules import check_code, node_name
from dojort.rdu.traffic import Traffic
from dojort.rdu.wiring import Wiring, task_of


@dataclass(frozen=True, eq=False)
class SectionTime:
    """Of one rank, without the reconfiguration."""

    seconds: float
    schedule: Schedule
    limits: list[str]  # Per node
    spent: dict[tuple[int, str], float]  # Along the critical path, by (node, the resource that limited it)
    memory_bytes: dict[Space, float]
    noc_bytes: float
    peer_bytes: float
    link_bytes: Array
    joules: dict[str, float]
    by_node: tuple[Array, Array, Array]  # DRAM bytes, network bytes and joules


def time_section(configuration: Configuration, floor: Floor, layers: Sequence[Sequence[str]] = ()) -> SectionTime:
    """`layers` only name the nodes of a deadlock."""
    wiring = Wiring(configuration, floor.ranks)
    machine, nodes, traffic = floor.machine, configuration.nodes, Traffic(wiring, floor)
    sending, limits, releases = traffic.seconds()
    joules = _traffic_joules(traffic, floor)
    waits: list[list[Wait]] = [[] for _ in nodes]
    sizes: dict[int, Array] = {}
    for stream in wiring.streams:
        data, room = stream_waits(wiring, stream, traffic.latencies[stream])
        waits[stream.reader].append(data)
        waits[stream.source].append(room)
        sizes[stream.source] = stream.needs.elements
    durations = []
    for number, node in enumerate(nodes):
        if isinstance(node, Kernel):
            each, limit, spent_joules = _computing(node, floor)
            for unit, total in spent_joules.items():
                joules[unit][number] += total
            limits[number] = limits[number] if sending[number] > each.sum() else limit
            weights = each.copy()  # Lookups go on in every firing, and results leave in the last of each tile.
            if number in sizes and not any(isinstance(own.feed, Table) for own in node.inputs):
                weights[:] = 0
                weights[wiring.made_by(number, np.arange(wiring.tiles[number]))] = sizes[number]
            each = np.maximum(each, weights * (sending[number] / (weights.sum() or 1)))
        else:
            elements = sizes[node.buffer.source if isinstance(node, Store) else number]
            each = np.maximum(elements / max(elements.sum(), 1) * sending[number], 1 / machine.core.clock)
        durations.append(each)
    for number, earlier in _queued(wiring):
        waits[number].append(Wait(earlier, np.full(wiring.firings[number], wiring.firings[earlier])))

    name = partial(node_name, configuration, layers)
    schedule = Schedule(durations, waits, releases.tolist(), traffic.tails.tolist(), name)
    spent: dict[tuple[int, str], float] = defaultdict(float)
    for number, worked, waited in schedule.critical_path():
        spent[number, limits[number]] += worked
        spent[number, limits[number] if isinstance(nodes[number], Load) else "latency"] += float(waited)
    # Loads of one tile and the streams were timed apart, but no resource can do more than all of its work.
    resource, busy = traffic.busiest()
    if busy > schedule.seconds:
        spent[max(spent, key=spent.__getitem__)[0], resource] += busy - schedule.seconds
    counts = traffic.memory_bytes, float(traffic.noc_bytes.sum()), traffic.peer_bytes, traffic.link_bytes
    by_unit = {unit: float(each.sum()) for unit, each in joules.items()}
    by_node = (traffic.dram_bytes, traffic.noc_bytes, np.sum(list(joules.values()), axis=0))
    return SectionTime(max(schedule.seconds, busy), schedule, limits, dict(spent), *counts, by_unit, by_node)


def _computing(kernel: Kernel, floor: Floor) -> tuple[Array, str, dict[str, float]]:
    """The seconds of each firing, what limits them, and the joules of all."""
    nest, trips = kernel.nest, kernel.nest.trips(floor.ranks)
    block = block_of(nest.sizes, nest.shard, floor.ranks)
    ends = tuple((f, count, block[f] - (count - 1) * nest.tile[f]) for f, count in zip(nest.loops, trips))
    seconds, limit, joules = _tile_costs(task_of(kernel), ends, kernel.parts, floor.width_of(kernel), floor.machine)
    for axis, count in enumerate(trips):
        seconds = seconds.repeat([count - 1, 1] if seconds.shape[axis] > 1 else count, axis)
    return seconds.ravel(), limit, joules


@lru_cache(maxsize=8192)
def _tile_costs(
    task: Task, ends: tuple[tuple[int, int, int], ...], parts: tuple[int, ...], links: float, machine: Rdu
) -> tuple[Array, str, dict[str, float]]:
    """`ends` has each loop's factor, trips and last length. The seconds have an axis for each: whole, and last."""
    kinds = [
        [(task.tile[f], count - 1), (last, 1)] if count > 1 and last < task.tile[f] else [(last, count)]
        for f, count, last in ends
    ]
    tiles = np.array(list(product(*kinds)), int).reshape(prod(map(len, kinds)), len(ends), 2)
    filled, firings = np.tile(np.array(task.tile, float), (len(tiles), 1)), tiles[..., 1].prod(axis=1)
    filled[:, [factor for factor, _, _ in ends]] = tiles[..., 0]
    cost, energy = (
        tile_cost(task, np.tile(np.array(parts, int), (len(tiles), 1)), links, machine, filled),
        machine.energy,
    )
    joules = {
        "matrix units": cost.matrix_flops * energy.matrix_flop,
        "vector units": cost.vector_ops * energy.vector_op,
        "SRAM": cost.sram_bytes * energy.sram_byte,
    }
    working = np.ceil(filled / np.ceil(np.array(task.tile) / parts)).prod(axis=1)
    limit, issue = max(cost.busy, key=lambda unit: cost.busy[unit][0]), machine.pcu.issue_cycles
    return (
        ((cost.cycles + issue) / machine.core.clock).reshape(list(map(len, kinds))),
        limit if cost.busy[limit][0] > issue else "latency",
        {unit: float(each @ (firings * working)) for unit, each in joules.items()},
    )


def _traffic_joules(traffic: Traffic, floor: Floor) -> dict[str, Array]:
    """Per node."""
    energy = floor.machine.energy
    return {
        "matrix units": 0 * traffic.noc_bytes,
        "vector units": 0 * traffic.noc_bytes,
        "SRAM": traffic.noc_bytes * energy.sram_byte,
        "links": traffic.hop_bytes * energy.link_byte,
        "DRAM": traffic.dram_bytes * energy.dram_byte,
    }


def _queued(wiring: Wiring) -> list[tuple[int, int]]:
    """(store, a node that it follows). A memory takes stores of one tile in turn, after the loads of one tile."""
    configuration = wiring.configuration
    pairs, latest = [], dict[Space, int]()
    for kind in (Load, Store):
        for number, node in enumerate(configuration.nodes):
            if isinstance(node, Kernel) or not isinstance(node, kind):
                continue
            space = configuration.tensors[node.tensor].space
            is_queued = wiring.firings[number] == 1 and space != "pmu"
            if isinstance(node, Store):
                pairs += [(number, earlier) for earlier in node.after]
                pairs += [(number, latest[space])] if is_queued and space in latest else []
            if is_queued:
                latest[space] = number
    return pairs


@dataclass(frozen=True)
class RduTiming:
    seconds: float
    reconfiguration_seconds: float  # Before each section
    times: list[SectionTime]  # Per section

    def by_limit(self) -> list[tuple[str, float]]:
        """Largest first."""
        totals = defaultdict(float, reconfiguration=self.reconfiguration_seconds * len(self.times))
        for time in self.times:
            for (_, limit), seconds in time.spent.items():
                totals[limit] += seconds
        return sorted(((limit, seconds) for limit, seconds in totals.items() if seconds), key=lambda item: -item[1])


def time_step(code: RduCode) -> RduTiming:
    """A program of one section stays configured from step to step."""
    floor = Floor.of(code)
    check_code(code, floor)
    timed: dict[int, SectionTime] = {}
    for number, section in enumerate(code.sections):
        if (at := section.configuration) not in timed:
            try:
                timed[at] = time_section(code.configurations[at], floor, section.layers)
            except ProgramError as error:
                raise ProgramError(f"in section {number}: {error}") from None
    times = [timed[section.configuration] for section in code.sections]
    reconfiguration = code.machine.socket.reconfiguration * (len(times) > 1)
    return RduTiming(sum(time.seconds + reconfiguration for time in times), reconfiguration, times)
