"""Runs one host's link from OPEN to CLOSE_ACK, with one event for each run of packets that share a fate.

The receiver only ever answers, and the wire keeps order. So a packet's reply is known as it leaves, and the only
events are the host's: a reply arrives, its timer expires, or it sends. At equal times they come in that order.
"""

from __future__ import annotations

from collections import deque
from math import inf

from dojort.ingest.constants import ID_COUNT, PAYLOAD_BYTES
from dojort.ingest.protocol import Endpoint, Opcode, Packet, State, ahead
from dojort.ingest.wire import Losses, Wire

_LONGEST_RUN = ID_COUNT // 4  # So that the IDs at its two ends still compare rightly


class Link:
    def __init__(self, host: Endpoint, processor: Endpoint, wire: Wire, out: Losses, back: Losses) -> None:
        self.host, self.processor, self.wire = host, processor, wire
        self.now = self.events = 0
        self.payload_ticks = 0  # From the first payload to the ACK of the last
        self._out, self._back = out, back
        self._wire_free = 0
        self._replies: deque[tuple[int, Packet]] = deque()  # With the time at which the first of each arrives

    def run(self, most_events: float = inf) -> None:
        """After `most_events`, the host cuts its data short at what it has sent, and closes as usual."""
        host = self.host
        host.open()
        host.close()
        while host.state is State.OPEN_SENT:
            self._step()
        opened = self.now
        while host.state is State.OPEN:
            if self.events >= most_events and host.acked:
                host.size = min(host.size, host.sent * PAYLOAD_BYTES)
            self._step()
        self.payload_ticks = self.now - opened
        while host.state is not State.CLOSED:
            self._step()

    def _step(self) -> None:
        self.events += 1
        host = self.host
        send_at = max(self.now, self._wire_free) if host.ready else inf
        if self._replies and self._replies[0][0] <= min(send_at, host.deadline):
            self._hear()
        elif host.deadline <= send_at:
            self.now = int(host.deadline)
            host.expire()
        else:
            self.now = int(send_at)
            self._send()

    def _hear(self) -> None:
        """Takes as many ACKs as arrive before the host could next send."""
        first_at, reply = self._replies.popleft()
        slot, heard = self.wire.slot, reply.packets
        if self.host.unsent:
            heard = min(heard, max(1, (self._wire_free - first_at) // slot + 1))
        if heard < reply.packets:
            rest = Packet(Opcode.ACK, 0, (reply.rx_id + heard) % ID_COUNT, reply.packets - heard)
            self._replies.appendleft((first_at + heard * slot, rest))
            reply = Packet(Opcode.ACK, 0, reply.rx_id, heard)
        self.now = first_at + (heard - 1) * slot
        self.host.receive(reply, self.now)

    def _send(self) -> None:
        packet = self.host.transmit(self.now, self._run_length())
        self._wire_free = self.now + packet.packets * self.wire.slot
        if self._out.carries(packet.packets):
            reply = self.processor.receive(packet, self.now + self.wire.slot + self.wire.latency)
            if reply and self._back.carries(reply.packets):
                self._replies.append((self.now + self.wire.round_trip, reply))

    def _run_length(self) -> int:
        """How many packets the host is sure to send back to back, and the processor to treat alike."""
        host, wire, now = self.host, self.wire, self.now
        if host.state is not State.OPEN or not host.unsent:
            return 1
        gap = ahead(host.next_id, self.processor.expected_id)
        if gap == 0:
            alike = min(self._out.clear, self._back.clear, _LONGEST_RUN)
        elif gap > 0 and self.processor.is_ignoring:
            alike = host.unsent  # Lost or not, they get no reply.
        else:
            return 1
        nack_at = next((at for at, reply in self._replies if reply.opcode is not Opcode.ACK), inf)
        deadline = min(host.deadline, now + wire.timeout)
        # Once the run's own ACKs flow, they keep the window open and the timer from expiring.
        is_steady = gap == 0 and nack_at == inf and wire.round_trip <= min(deadline - now, host.room * wire.slot)
        if not is_steady:
            alike = min(alike, host.room, -(-int(min(nack_at, deadline) - now) // wire.slot))
        return max(1, min(alike, host.unsent))
