"""The way of a message over a torus of two one-way networks.

Network 0 goes east and then south, and network 1 north and then west. So a reply or an acknowledgement, which takes
the same network as its request, completes a lap of each ring that the request moved along.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import product

from dojort.errors import TargetError, TraceError
from dojort.machine.model import Machine
from dojort.replay.trace import Message, Node

_ACROSS, _DOWN = range(2)


@dataclass(frozen=True)
class Hop:
    """A port or a link; or the whole tree of a multicast, whose packets have reserved it."""

    cycles: dict[Hashable, float]  # For which the whole message keeps each resource busy
    channel: Hashable  # Packets with the same one compete for its lanes.
    lanes: int
    delay: int = 0  # Cycles until a flit reaches the next hop


@dataclass(frozen=True)
class Route:
    hops: tuple[Hop, ...]
    latency: float  # Cycles from its last flit's start until its issuer knows of its arrival


class Torus:
    def __init__(self, machine: Machine) -> None:
        if machine.replay is None:
            raise TargetError(
                f"the target {machine.name} has no [replay] section, which says where a trace's nodes lie. "
                'Use -t wormhole, or a file that begins with extends = "wormhole".'
            )
        self._machine, self.layout = machine, machine.replay
        self.lane_bytes = self.layout.lane_flits * machine.noc.packet
        self._lengths = self.layout.columns, self.layout.rows
        self._group_of = {node: group for group, nodes in enumerate(self.layout.dram) for node in nodes}

    def route(self, message: Message) -> Route:
        machine, layout, noc, clock = self._machine, self.layout, self._machine.noc, self._machine.core.clock
        for x, y in (message.issuer, message.first, message.last):
            if not (0 <= x < layout.columns and 0 <= y < layout.rows):
                raise TraceError(
                    f"the trace names the node ({x}, {y}), outside the {layout.columns} x {layout.rows} routers of "
                    f"{machine.name}. It must be of that chip, in physical coordinates."
                )
        network, source = message.network, message.sender
        first, last = (message.issuer,) * 2 if message.kind == "read" else (message.first, message.last)
        packets = max(-(-message.bytes // layout.largest_packet), 1)
        carried = (-(-message.bytes // noc.packet) + packets) * noc.packet  # Each packet has a header.
        # `noc.efficiency` averages over blocking. Where that is modelled, only a reply's or multicast's port pays it.
        scale = carried * clock * noc.efficiency / (layout.link_efficiency if self.lane_bytes else noc.efficiency)
        port, link = scale / noc.port_rate, scale / noc.link_rate

        sending = port if message.kind != "read" and first == last else carried * clock / noc.port_rate
        sending += message.reserves_path * packets * layout.multicast_cycles
        out = "out", network, source
        hops = [Hop({out: sending} | self._memory(source, message.bytes), out, 1)]
        receiving: dict[Hashable, float] = {}
        for node in product(range(first[0], last[0] + 1), range(first[1], last[1] + 1)):
            if first == last or node not in self._group_of:  # DRAM takes no multicast.
                receiving |= {("in", network, node): port} | self._memory(node, message.bytes)
            links = list(self._links(network, source, node))
            if first == last:  # Replies have lanes of their own, and so has what has passed its ring's dateline.
                hops += [
                    Hop({each: link}, (each, has_passed, message.kind == "read"), layout.lanes, noc.hop_cycles)
                    for each, has_passed in links
                ]
            else:
                receiving |= {each: link for each, _ in links}
        hops.append(Hop(receiving, ("in", network, first, last, message.kind == "read"), layout.lanes))

        ends = zip(self._lengths, message.issuer, message.first, message.last)
        laps = sum(length * ((low, high) != (at, at)) for length, at, low, high in ends)
        in_dram = message.first == message.last and message.first in self._group_of
        latency = noc.setup_cycles + laps * noc.hop_cycles + in_dram * machine.dram.latency * clock
        return Route(tuple(hops), latency - self.request_cycles(message))

    def request_cycles(self, message: Message) -> int:
        """The time from a message's issue until its sender hears of it."""
        return self._flight_cycles(message.network, message.issuer, message.sender)

    def launch_cycles(self, core: Node) -> int:
        """Until the multicast that starts the kernels reaches it."""
        return self._flight_cycles(1, self.layout.launcher, core) if self.layout.launcher else 0

    def _flight_cycles(self, network: int, start: Node, end: Node) -> int:
        hops = sum((1, -1)[network] * (to - at) % length for at, to, length in zip(start, end, self._lengths))
        return hops * self._machine.noc.hop_cycles

    def _links(self, network: int, start: Node, end: Node) -> Iterator[tuple[Hashable, bool]]:
        """Each with whether the dateline, which is at a ring's first router, has been passed."""
        at, sign = list(start), (1, -1)[network]
        for axis in (_ACROSS, _DOWN)[::sign]:
            has_passed, length = False, self._lengths[axis]
            while at[axis] != end[axis]:
                has_passed |= at[axis] == (0, length - 1)[network]
                yield (network, axis, *at), has_passed
                at[axis] = (at[axis] + sign) % length

    def _memory(self, node: Node, size: int) -> dict[Hashable, float]:
        """A trace gives no addresses, so a DRAM node stands for one device, within its group's total."""
        machine, width = self._machine, self.layout.sram_width
        if node not in self._group_of:
            return {("SRAM", node): size / width} if width else {}
        device, group = min(machine.dram.rate, machine.dram.link_rate), machine.dram_rate / len(self.layout.dram)
        work = size * machine.core.clock
        return {("device", node): work / device, ("group", self._group_of[node]): work / group}
