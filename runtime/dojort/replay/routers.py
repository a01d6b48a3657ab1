"""Wormhole routing: a packet holds a lane on every link from its head to its tail, also while it is blocked.

A packet moves in pieces that each fill a lane's buffer, so a piece enters a hop only when the one before has gone on
to the next. Heads get lanes, and pieces get links, in the order in which they ask. Each lane asks for one at a time,
so a router serves its inputs round robin, and traffic from afar gets a smaller share at every junction.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from functools import cache
from math import inf

from dojort.replay.agenda import Agenda
from dojort.replay.torus import Hop, Route, Torus
from dojort.replay.trace import Message

_MOST_PACKETS = 64  # A longer message moves in larger packets and pieces, so that its size does not cost time.


class _Packet:
    def __init__(self, route: Route, pieces: int, share: float, ends: tuple[Callable[[], None], ...]) -> None:
        self.hops, self.pieces = route.hops, pieces
        self.share = share  # Of the message, in each piece
        self.ends = ends  # What to do when it has left, and when it has arrived, if it is its message's last
        self.latency = route.latency - sum(hop.delay for hop in route.hops)  # Beyond that of the hops
        # By hop: how many pieces have entered it, and when the latest of them started and will have passed
        self.entered, self.started, self.passed = [0] * len(self.hops), [0.0] * len(self.hops), [0.0] * len(self.hops)


class Routers:
    def __init__(self, agenda: Agenda, torus: Torus) -> None:
        self._agenda, self._torus, self._route = agenda, torus, cache(torus.route)
        self._free_at: dict[Hashable, float] = defaultdict(float)  # By resource
        self._held: Counter[Hashable] = Counter()  # Lanes, by channel
        self._blocked: dict[Hashable, deque[tuple[_Packet, int]]] = defaultdict(deque)

    def send(self, message: Message, left: Callable[[], None], arrived: Callable[[], None]) -> None:
        size, largest = max(message.bytes, 1), self._torus.layout.largest_packet
        packets = min(-(-size // largest), _MOST_PACKETS)
        pieces = -(-min(size, largest) // self._torus.lane_bytes)
        for number in range(1, packets + 1):
            ends = (left, arrived) if number == packets else ()
            self._ask(_Packet(self._route(message), pieces, 1 / (packets * pieces), ends), 0)

    def run(self) -> None:
        while self._agenda.due < inf:
            self._agenda.do_next()

    def _ask(self, packet: _Packet, at: int) -> None:
        hop = packet.hops[at]
        if self._held[hop.channel] < hop.lanes:
            self._held[hop.channel] += 1
            self._enter(packet, at)
        else:
            self._blocked[hop.channel].append((packet, at))

    def _release(self, hop: Hop) -> None:
        self._held[hop.channel] -= 1
        if blocked := self._blocked[hop.channel]:
            self._ask(*blocked.popleft())

    def _enter(self, packet: _Packet, at: int) -> None:
        """The packet's next piece takes its turn on each of the hop's resources."""
        agenda, hops, entered, passed = self._agenda, packet.hops, packet.entered, packet.passed
        start = end = agenda.now
        for resource, cycles in hops[at].cycles.items():
            turn = max(self._free_at[resource], agenda.now)
            self._free_at[resource] = over = turn + cycles * packet.share
            start, end = max(start, turn), max(end, over)
        piece = entered[at] = entered[at] + 1
        packet.started[at], passed[at] = start, end
        is_tail, is_last = piece == packet.pieces, at + 1 == len(hops)
        if not is_last:
            self._offer(packet, at + 1)
        if at and not is_tail:
            self._offer(packet, at - 1)
        elif at:
            passed[at] = max(end, passed[at - 1] + hops[at - 1].delay)  # No tail outruns a slower hop behind it.
            agenda.at(passed[at], self._release, hops[at - 1])
        if is_tail and is_last:
            agenda.at(passed[at], self._release, hops[at])
        if is_tail and packet.ends and (is_last or not at):
            agenda.at(passed[at] + is_last * packet.latency, packet.ends[is_last])

    def _offer(self, packet: _Packet, at: int) -> None:
        """Lets the next piece enter the hop, if it has reached it and the buffer beyond is empty."""
        piece, cycle = packet.entered[at], packet.passed[at]
        if at:
            if packet.entered[at - 1] == piece:
                return
            cycle = max(cycle, packet.started[at - 1] + packet.hops[at - 1].delay)
        if at + 1 < len(packet.hops):
            if packet.entered[at + 1] < piece:
                return
            cycle = max(cycle, packet.started[at + 1])
        self._agenda.at(cycle, self._enter if piece else self._ask, packet, at)
