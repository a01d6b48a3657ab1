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
from dojort.rdu.contention import Contention, Sending
from dojort.rdu.floor import Floor
from dojort.rdu.pcu import Task, tile_cost
from dojort.rdu.pipeline import Schedule, Wait, stream_waits
from dojort.rdu.rules import check_code, node_name
from dojort.rdu.traffic import Traffic, resource_name
from dojort.rdu.wiring import Wiring, task_of

# Who shares a resource depends on the schedule, and the schedule on that. They are worked out in turn.
_ROUNDS, _SETTLED = 2, 0.005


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
    nodes, traffic = configuration.nodes, Traffic(wiring, floor)
    joules, waits = _traffic_joules(traffic, floor), _waits(wiring, traffic)
    least = [np.full(firings, 1 / floor.machine.core.clock) for firings in wiring.firings]
    own_limits = {}
    for number, kernel in configuration.kernels.items():
        least[number], own_limits[number], spent_joules = _computing(kernel, floor)
        for unit, total in spent_joules.items():
            joules[unit][number] += total
    shares, name = _shares(wiring, least), partial(node_name, configuration, layers)

    def scheduled(sending: Sending) -> Schedule:
        durations = [np.maximum(own, share * total) for own, share, total in zip(least, shares, sending.seconds)]
        return Schedule(durations, waits, sending.releases.tolist(), traffic.tails.tolist(), name)

    is_queued = [isinstance(node, Load) and firings == 1 for node, firings in zip(nodes, wiring.firings)]
    contention = Contention(traffic.usage, np.array(is_queued))
    schedule = scheduled(sending := contention.alone())
    for _ in range(_ROUNDS):
        shared = contention.among(*schedule.spans())
        changes = abs(shared.seconds - sending.seconds) + abs(shared.releases - sending.releases)
        if changes.max() <= _SETTLED * schedule.seconds:
            break
        schedule = scheduled(sending := shared)

    limits = [
        own_limits[number] if number in own_limits and seconds <= least[number].sum() else resource_name(resource)
        for number, (seconds, resource) in enumerate(zip(sending.seconds.tolist(), sending.resources.tolist()))
    ]
    spent: dict[tuple[int, str], float] = defaultdict(float)
    for number, worked, waited in schedule.critical_path():
        spent[number, limits[number]] += worked
        spent[number, limits[number] if isinstance(nodes[number], Load) else "latency"] += float(waited)
    # However the sharing was estimated, no resource can do more than all of its work.
    resource, busy = resource_name(int(contention.totals.argmax())), float(contention.totals.max())
    if busy > schedule.seconds:
        spent[max(spent, key=spent.__getitem__)[0], resource] += busy - schedule.seconds
    counts = traffic.memory_bytes, float(traffic.noc_bytes.sum()), traffic.peer_bytes, traffic.link_bytes
    by_unit = {unit: float(each.sum()) for unit, each in joules.items()}
    by_node = (traffic.dram_bytes, traffic.noc_bytes, np.sum(list(joules.values()), axis=0))
    return SectionTime(max(schedule.seconds, busy), schedule, limits, dict(spent), *counts, by_unit, by_node)


def _waits(wiring: Wiring, traffic: Traffic) -> list[list[Wait]]:
    waits: list[list[Wait]] = [[] for _ in wiring.firings]
    for stream in wiring.streams:
        data, room = stream_waits(wiring, stream, traffic.latencies[stream])
        waits[stream.reader].append(data)
        waits[stream.source].append(room)
    for number, node in enumerate(wiring.configuration.nodes):
        for earlier in node.after if isinstance(node, Store) else ():
            waits[number].append(Wait(earlier, np.full(wiring.firings[number], wiring.firings[earlier])))
    return waits


def _shares(wiring: Wiring, least: Sequence[Array]) -> list[Array]:
    """Of each node's traffic, by firing. Lookups go on in every firing, and a tile leaves in the last of its own."""
    sizes, shares = {stream.source: stream.needs.elements for stream in wiring.streams}, []
    for number, node in enumerate(wiring.configuration.nodes):
        weights, source = least[number], node.buffer.source if isinstance(node, Store) else number
        looks_up = isinstance(node, Kernel) and any(isinstance(each.feed, Table) for each in node.inputs)
        if source in sizes and not looks_up:
            weights = np.zeros((wiring.tiles[number], wiring.firings[number] // wiring.tiles[number]))
            weights[:, -1] = sizes[source]
        shares.append(weights.ravel() / (weights.sum() or 1))
    return shares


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
