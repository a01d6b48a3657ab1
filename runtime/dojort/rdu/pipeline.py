"""When each firing of each node starts, given how long they take, what they read and the room in the buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

import numpy as np

from dojort.dtypes import Array
from dojort.errors import ProgramError
from dojort.rdu.wiring import Stream, Wiring

_SWEEPS = 3  # Most pipelines settle in so many.
_MOVES_BEFORE_SUSPICION = 100  # For each node. A deadlock never settles, but to rule one out is slow.


@dataclass(frozen=True, eq=False)
class Wait:
    """Each firing of a node starts at least `delay` after a firing of `node` has ended."""

    node: int
    done: Array  # Per firing, how many firings of `node` must have ended
    delay: float = 0.0
    full: Stream | None = None  # If it waits for room in that stream's buffer


def stream_waits(wiring: Wiring, stream: Stream, latency: float, credit_latency: float) -> tuple[Wait, Wait]:
    """Its reader's wait for data, and its source's wait for room."""
    needs, filled = stream.needs, stream.filled
    data = Wait(stream.source, wiring.made_by(stream.source, needs.last) + 1, latency)
    tiles = np.arange(len(needs.elements))
    gone = np.searchsorted(filled, filled[1:] - stream.buffer.bytes)  # So many tiles must have left before each enters.
    done = np.zeros(wiring.firings[stream.source], np.int64)
    done[wiring.made_by(stream.source, tiles)] = np.where(
        gone > tiles, len(needs.kept), np.searchsorted(needs.kept, gone)
    )
    return data, Wait(stream.reader, np.maximum.accumulate(done), credit_latency, stream)


class Schedule:
    """The earliest times that satisfy all waits. A sweep moves all of a node's firings at once, by a prefix maximum."""

    def __init__(
        self,
        durations: Sequence[Array],
        waits: Sequence[Sequence[Wait]],
        releases: Sequence[float],
        tails: Sequence[float],
        name: Callable[[int], str],
    ) -> None:
        """A node starts no sooner than its release, and is not done until its tail after its last firing."""
        self.durations, self._waits, self._releases, self._tails = durations, waits, releases, tails
        self._sums = [np.append(0, np.cumsum(each)) for each in durations]
        self._ends = [np.full(len(each) + 1, -np.inf) for each in durations]  # After 0, 1, ... firings
        nodes = range(len(durations))
        self._followers = [set[int]() for _ in nodes]
        for node, own in enumerate(waits):
            for wait in own:
                if wait.done[-1]:
                    self._followers[wait.node].add(node)
        if any(wait.done[-1] > len(durations[wait.node]) for own in waits for wait in own):
            self._refuse_deadlock(name)
        self._stale = set(nodes)
        self._sweep(nodes)
        unbounded = self.seconds  # No reader had any times yet, so nothing has waited for room.
        for _ in range(_SWEEPS):
            self._sweep(nodes[::-1])
            self._sweep(nodes)
        self._settle(self._stale, self._moves, _MOVES_BEFORE_SUSPICION * len(nodes))
        if self._stale:
            self._refuse_deadlock(name)
            self._settle(self._stale, self._moves)
        self.stall_seconds = self.seconds - unbounded

    @property
    def seconds(self) -> float:
        return max((float(ends[-1]) + tail for ends, tail in zip(self._ends, self._tails)), default=0.0)

    def ends(self, node: int) -> Array:
        return self._ends[node][1:]

    def starts(self, node: int) -> Array:
        return self.ends(node) - self.durations[node]

    def spans(self) -> tuple[Array, Array]:
        """Per node, when its first firing starts and when its last ends."""
        firsts = [ends[1] - durations[0] for ends, durations in zip(self._ends, self.durations)]
        return np.array(firsts), np.array([ends[-1] for ends in self._ends])

    def critical_path(self) -> Iterator[tuple[int, float, float]]:
        """Backwards, as (node, the seconds that it works on the path, the seconds that it first waits for no node)."""
        node = int(np.argmax([ends[-1] + tail for ends, tail in zip(self._ends, self._tails)]))
        yield node, 0.0, self._tails[node]
        done = len(self.durations[node])
        leads: dict[int, Array] = {}
        while True:
            if node not in leads:
                lead = self._ready(node) - self._sums[node][:-1]
                is_record = np.append(
                    True, lead[1:] > np.maximum.accumulate(lead)[:-1] + 1e-9 * self.durations[node][1:]
                )
                leads[node] = np.maximum.accumulate(np.arange(len(lead)) * is_record)
            first = int(leads[node][done - 1])
            worked = float(self._sums[node][done] - self._sums[node][first])
            arrivals = [self._ends[wait.node][wait.done[first]] + wait.delay for wait in self._waits[node]]
            if max(arrivals, default=-np.inf) < self._releases[node]:
                yield node, worked, self._releases[node]
                return
            wait = self._waits[node][int(np.argmax(arrivals))]
            yield node, worked, wait.delay
            node, done = wait.node, int(wait.done[first])

    def _ready(self, node: int) -> Array:
        ready = np.full(len(self.durations[node]), self._releases[node])
        for wait in self._waits[node]:
            np.maximum(ready, self._ends[wait.node][wait.done] + wait.delay, out=ready)
        return ready

    def _moves(self, node: int) -> bool:
        """Puts off its firings until what they wait for, and says whether any moved."""
        sums, old = self._sums[node], self.ends(node)
        ends = sums[1:] + np.maximum.accumulate(self._ready(node) - sums[:-1])
        if has_moved := bool((ends - old > 1e-12 * ends[-1]).any()):
            old[:] = ends
        return has_moved

    def _sweep(self, nodes: Sequence[int]) -> None:
        for node in nodes if self._stale else ():
            if node in self._stale:
                self._stale.remove(node)
                if self._moves(node):
                    self._stale |= self._followers[node]

    def _settle(self, stale: set[int], changes: Callable[[int], bool], most: float = np.inf) -> None:
        """Earliest node first, so that each phase of a long pipeline settles before those that follow it."""
        queue = sorted(stale)
        while queue and (most := most - 1) >= 0:
            stale.remove(node := heappop(queue))
            for follower in self._followers[node] - stale if changes(node) else ():
                stale.add(follower)
                heappush(queue, follower)

    def _refuse_deadlock(self, name: Callable[[int], str]) -> None:
        """Lets every node fire as often as it can, with no clock, until none can."""
        done = [0] * len(self.durations)

        def fires(node: int) -> bool:
            allowed = (int(wait.done.searchsorted(done[wait.node], "right")) for wait in self._waits[node])
            before, done[node] = done[node], min(allowed, default=len(self.durations[node]))
            return done[node] > before

        self._settle(set(range(len(done))), fires)
        blocked = {
            node: next(wait for wait in waits if wait.done[done[node]] > done[wait.node])
            for node, waits in enumerate(self._waits)
            if done[node] < len(self.durations[node])
        }
        if not blocked:
            return
        chain = [next(iter(blocked))]
        while (following := blocked[chain[-1]].node) in blocked and following not in chain:
            chain.append(following)
        cycle = chain[chain.index(following) :] if following in chain else chain[-1:]
        causes = [
            f"{name(node)} waits at its tile {done[node]} for "
            + (f"room in the {wait.full.buffer.bytes:,}-byte buffer of " if wait.full else "")
            + name(wait.node)
            for node, wait in ((node, blocked[node]) for node in cycle)
        ]
        raise ProgramError(f"deadlock: {'; '.join(causes[:6])}")
