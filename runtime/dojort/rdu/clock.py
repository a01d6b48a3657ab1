"""The time of one configuration, and of a step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dojort.dtypes import Array
from dojort.errors import ProgramError
from dojort.machine.rdu import Rdu
from dojort.rdu.code import Configuration, Kernel, Load, RduCode, Space, Store, Table
from dojort.rdu.contention import Contention, Sending
from dojort.rdu.firings import KernelCost, kernel_cost
from dojort.rdu.floor import Floor
from dojort.rdu.pipeline import Schedule, Wait, stream_waits
from dojort.rdu.rules import check_code, node_name
from dojort.rdu.traffic import PORTS, Traffic
from dojort.rdu.wiring import Wiring

# Who shares a resource depends on the schedule, and the schedule on that. They are worked out in turn.
_ROUNDS, _SETTLED = 2, 0.005


@dataclass(frozen=True, eq=False)
class SectionTime:
    """Of one rank, without the reconfiguration or the launch."""

    seconds: float
    schedule: Schedule
    limits: list[str]  # Per node
    spent: dict[tuple[int, str], float]  # Along the critical path, by (node, the resource that limited it)
    memory_bytes: dict[Space, float]
    noc_bytes: float
    peer_bytes: float
    stage_bytes: float  # From the socket of one stage to that of another
    link_bytes: Array
    joules: dict[str, float]
    by_node: tuple[Array, Array, Array]  # DRAM bytes, network bytes and joules


def time_section(configuration: Configuration, floor: Floor, layers: Sequence[Sequence[str]] = ()) -> SectionTime:
    """`layers` only name the nodes of a deadlock."""
    wiring = Wiring(configuration, floor.ranks)
    nodes, costs = configuration.nodes, {at: kernel_cost(kernel, floor) for at, kernel in configuration.kernels.items()}
    traffic = Traffic(wiring, floor, costs)
    cycle = 1 / floor.machine.core.clock
    least = [costs[at].seconds if at in costs else np.full(firings, cycle) for at, firings in enumerate(wiring.firings)]
    waits, name = _waits(wiring, traffic), partial(node_name, configuration, layers)
    leaving = _leaving(wiring, least)
    for number, cost in costs.items():
        if cost.patch_bytes:  # Operands cross its patch in every firing.
            share = cost.patch_bytes / (traffic.patch_bytes[number] + traffic.noc_bytes[number])
            leaving[number] = share * cost.seconds / cost.seconds.sum() + (1 - share) * leaving[number]
    for number, load in enumerate(nodes):
        if isinstance(load, Load) and load.staging is not None:  # Only some of its tiles wait for the memory.
            elements, is_staged = wiring.loaded(load)[0].elements.max(axis=0), wiring.staged(load)
            from_store = elements * traffic.staged_seconds.get(number, 0)
            least[number] = np.where(is_staged, np.maximum(cycle, from_store), cycle * (not load.prefetch))
            if (fetched := elements * (is_staged == load.prefetch)).any():
                leaving[number] = fetched / fetched.sum()

    def scheduled(sending: Sending) -> Schedule:
        durations = []
        for number, (own, total, resource) in enumerate(zip(least, sending.seconds, sending.resources.tolist())):
            if number in costs and traffic.resource(resource) == PORTS:  # It uses them in every firing.
                each = own * (total / own.sum())
            else:
                each = sending.by_firing[number] if number in sending.by_firing else total * leaving[number]
            durations.append(np.maximum(own, each))
        return Schedule(durations, waits, sending.releases.tolist(), traffic.tails.tolist(), name)

    is_queued = [isinstance(node, Load) and firings == 1 for node, firings in zip(nodes, wiring.firings)]
    contention = Contention(traffic.usage, np.array(is_queued))
    schedule = scheduled(sending := contention.alone())
    for _ in range(_ROUNDS):
        shared = contention.among(schedule, leaving)
        changes = abs(shared.seconds - sending.seconds) + abs(shared.releases - sending.releases)
        if changes.max() <= _SETTLED * schedule.seconds:
            break
        schedule = scheduled(sending := shared)

    limits = [
        costs[number].limit if number in costs and seconds <= least[number].sum() else traffic.resource(resource)
        for number, (seconds, resource) in enumerate(zip(sending.seconds.tolist(), sending.resources.tolist()))
    ]
    spent: dict[tuple[int, str], float] = defaultdict(float)
    for number, worked, waited in schedule.critical_path():
        spent[number, limits[number]] += worked
        spent[number, limits[number] if isinstance(nodes[number], Load) else "latency"] += float(waited)
    # However the sharing was estimated, no resource can do more than all of its work.
    resource, busy = traffic.resource(int(contention.totals.argmax())), float(contention.totals.max())
    if busy > schedule.seconds:
        spent[max(spent, key=spent.__getitem__)[0], resource] += busy - schedule.seconds
    noc_bytes = float(traffic.noc_bytes.sum())
    counts = traffic.memory_bytes, noc_bytes, traffic.peer_bytes, traffic.stage_bytes, traffic.link_bytes
    joules = _joules(traffic, costs, floor.machine)
    by_unit = {unit: float(each.sum()) for unit, each in joules.items()}
    by_node = (traffic.dram_bytes, traffic.noc_bytes, np.sum(list(joules.values()), axis=0))
    return SectionTime(max(schedule.seconds, busy), schedule, limits, dict(spent), *counts, by_unit, by_node)


def _waits(wiring: Wiring, traffic: Traffic) -> list[list[Wait]]:
    waits: list[list[Wait]] = [[] for _ in wiring.firings]
    for stream in wiring.streams:
        data, room = stream_waits(wiring, stream, traffic.latencies[stream], traffic.credit_latencies[stream])
        waits[stream.reader].append(data)
        waits[stream.source].append(room)
    for number, node in enumerate(wiring.configuration.nodes):
        for earlier in () if isinstance(node, Kernel) else node.after:
            waits[number].append(Wait(earlier, np.full(wiring.firings[number], wiring.firings[earlier])))
    return waits


def _leaving(wiring: Wiring, least: Sequence[Array]) -> list[Array]:
    """The share of each node's traffic in each firing. Lookups go on in all, and a tile leaves in its last."""
    sizes, shares = {stream.source: stream.needs.elements for stream in wiring.streams}, []
    for number, node in enumerate(wiring.configuration.nodes):
        weights, source = least[number], node.buffer.source if isinstance(node, Store) else number
        looks_up = isinstance(node, Kernel) and any(isinstance(each.feed, Table) for each in node.inputs)
        if source in sizes and not looks_up:
            weights = np.zeros((wiring.tiles[number], wiring.firings[number] // wiring.tiles[number]))
            weights[:, -1] = sizes[source]
        shares.append(weights.ravel() / (weights.sum() or 1))
    return shares


def _joules(traffic: Traffic, costs: Mapping[int, KernelCost], machine: Rdu) -> dict[str, Array]:
    """Per node."""
    energy, counts = machine.energy, np.zeros((3, len(traffic.noc_bytes)))
    for number, cost in costs.items():
        counts[:, number] = cost.matrix_flops, cost.vector_ops, cost.sram_bytes
    return {
        "matrix units": counts[0] * energy.matrix_flop,
        "vector units": counts[1] * energy.vector_op,
        "SRAM": (counts[2] + traffic.noc_bytes) * energy.sram_byte,
        "links": traffic.hop_bytes * energy.link_byte,
        "DRAM": traffic.dram_bytes * energy.dram_byte,
    }


@dataclass(frozen=True)
class RduTiming:
    seconds: float
    start_seconds: float  # Before each section
    times: list[SectionTime]  # Per section

    @property
    def start_limit(self) -> str:
        return "reconfiguration" if len(self.times) > 1 else "launch"

    def by_limit(self) -> list[tuple[str, float]]:
        """Largest first."""
        totals = defaultdict(float, {self.start_limit: self.start_seconds * len(self.times)})
        for time in self.times:
            for (_, limit), seconds in time.spent.items():
                totals[limit] += seconds
        return sorted(((limit, seconds) for limit, seconds in totals.items() if seconds), key=lambda item: -item[1])


def time_step(code: RduCode) -> RduTiming:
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
    start = code.machine.socket.start_seconds(len(times))
    return RduTiming(sum(time.seconds + start for time in times), start, times)
