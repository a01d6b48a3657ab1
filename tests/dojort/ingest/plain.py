"""The plainest way to run two endpoints: one event for every packet, all in order of time."""

import heapq
from itertools import count
from math import inf

from dojort.ingest.protocol import Endpoint


class Sink(list):
    """Joins the payloads that follow one another, so that data delivered once and in order is one range."""

    def __call__(self, payload):
        start = self.pop().start if self and self[-1].stop == payload.start else payload.start
        self.append(range(start, payload.stop))
        return True


def endpoint(wire, size=0, open_id=2**32 - 5, sink=None):
    """By default its IDs wrap after a few packets."""
    return Endpoint(open_id, size, wire.window, wire.timeout, Sink() if sink is None else sink)


def run_plainly(ends, wire, carries):
    """`carries(side, packet)` says whether a packet arrives. Gives the time of side 0's last change of state."""
    flying, order, wire_free, now, changed = [], count(), [0, 0], 0, 0

    def send(side, packet, delay):
        if packet and carries(side, packet):
            heapq.heappush(flying, (now + delay, next(order), 1 - side, packet))

    while True:
        events = [(flying[0][0] if flying else inf, 0, 0)]
        for side, end in enumerate(ends):
            events += [(end.deadline, 1, side), (max(now, wire_free[side]) if end.ready else inf, 2, side)]
        now, kind, side = min(events)
        if now == inf:
            return changed
        before = ends[0].state
        if kind == 0:
            _, _, side, packet = heapq.heappop(flying)
            send(side, ends[side].receive(packet, now), wire.latency)
        elif kind == 1:
            ends[side].expire()
        else:
            wire_free[side] = now + wire.slot
            send(side, ends[side].transmit(now), wire.slot + wire.latency)
        changed = changed if ends[0].state is before else now
