"""What a message asks of a torus of two one-way networks.

Network 0 goes east and then south, and network 1 north and then west. So a reply or an acknowledgement, which takes
the same network as its request, completes a lap of each ring that the request moved along.
"""

from __future__ import annotations

import numpy as np

from dojort.dtypes import Array
from dojort.errors import TargetError, TraceError
from dojort.machine.model import Machine
from dojort.mesh.timing.demand import Demand, Use
from dojort.replay.trace import Message, Node

_ACROSS, _DOWN = range(2)


class Torus:
    def __init__(self, machine: Machine) -> None:
        if machine.replay is None:
            raise TargetError(
                f"the target {machine.name} has no [replay] section, which says where a trace's nodes lie. "
                'Use -t wormhole, or a file that begins with extends = "wormhole".'
            )
        self._machine, self.layout = machine, machine.replay
        self._group_of = {node: group for group, nodes in enumerate(self.layout.dram) for node in nodes}

    def demand(self, message: Message) -> Demand:
        machine, layout, noc = self._machine, self.layout, self._machine.noc
        for x, y in (message.issuer, message.first, message.last):
            if not (0 <= x < layout.columns and 0 <= y < layout.rows):
                raise TraceError(
                    f"the trace names the node ({x}, {y}), outside the {layout.columns} x {layout.rows} routers of "
                    f"{machine.name}. It must be of that chip, in physical coordinates."
                )
        source = message.sender
        first, last = (message.issuer,) * 2 if message.kind == "read" else (message.first, message.last)
        packets = max(-(-message.bytes // layout.largest_packet), 1)
        carried = (-(-message.bytes // noc.packet) + packets) * noc.packet  # Each packet has a header.

        ports = np.zeros((2, 2, layout.columns, layout.rows))
        sent, received = ports[message.network]
        received[first[0] : last[0] + 1, first[1] : last[1] + 1] = carried / noc.port_rate
        sent[source] = carried / noc.port_rate
        sent[source] += message.reserves_path * packets * layout.multicast_cycles / machine.core.clock
        links = np.zeros_like(ports)
        links[message.network] = self._tree(message.network, source, first, last) * carried / noc.link_rate
        dram = self._dram_seconds(message)
        laps = sum(
            length * ((low, high) != (at, at))
            for length, at, low, high in zip((layout.columns, layout.rows), message.issuer, message.first, message.last)
        )
        in_dram = bool(dram.any())
        latency = (noc.setup_cycles + laps * noc.hop_cycles) / machine.core.clock + in_dram * machine.dram.latency
        latency -= self.request_seconds(message)
        busy = {"DRAM": dram, "network ports": ports.ravel(), "links": links.ravel()}
        return Demand([Use.of(*each) for each in busy.items()], latency, message.bytes * in_dram, message.bytes, {})

    def request_seconds(self, message: Message) -> float:
        """The time from a message's issue until its sender hears of it."""
        sign, lengths = (1, -1)[message.network], (self.layout.columns, self.layout.rows)
        hops = sum(sign * (to - at) % length for at, to, length in zip(message.issuer, message.sender, lengths))
        return hops * self._machine.noc.hop_cycles / self._machine.core.clock

    def _tree(self, network: int, source: Node, first: Node, last: Node) -> Array:
        """(across or down, x, y): whether the link that leaves each router is crossed. A multicast crosses it once."""
        sign, lengths = (1, -1)[network], (self.layout.columns, self.layout.rows)
        x, y = (
            (at + sign * np.arange((sign * (np.arange(low, high + 1) - at) % length).max())) % length
            for at, low, high, length in zip(source, first, last, lengths)
        )
        crossed = np.zeros((2, *lengths))
        if network == 0:
            crossed[_ACROSS, x, source[1]] = crossed[_DOWN, first[0] : last[0] + 1, y] = 1
        else:
            crossed[_DOWN, source[0], y] = crossed[_ACROSS, x, first[1] : last[1] + 1] = 1
        return crossed

    def _dram_seconds(self, message: Message) -> Array:
        """The busy time of each node, and then of each group. A trace has no addresses, so a node is one device."""
        dram, groups = self._machine.dram, self.layout.dram
        busy = np.zeros(len(self._group_of) + len(groups) + 1)
        if message.first == message.last and message.first in self._group_of:
            group = self._group_of[message.first]
            busy[list(self._group_of).index(message.first)] = message.bytes / min(dram.rate, dram.link_rate)
            busy[len(self._group_of) + group] = message.bytes / (self._machine.dram_rate / len(groups))
        return busy
