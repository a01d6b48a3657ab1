"""How long each node's transfers take, given which others are under way at the same time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dojort.dtypes import Array
from dojort.rdu.pipeline import Schedule

_UNUSED = 1e-15
_LONG, _PHASE = 0.05, 1 / 64  # Of the section's time: a long stream's, and the shortest phase
_SLIGHT = 1e-3  # Of a stream's time. Lesser losses are spread evenly.


class Sending(NamedTuple):
    """Per node."""

    seconds: Array  # For all its transfers
    resources: Array  # The one that limits them
    releases: Array  # When the first may start
    by_firing: dict[int, Array]  # The seconds of heavy streams


class Contention:
    """Loads of one tile form a queue, in the order of the nodes. Otherwise a resource serves its users in turn.

    So a node loses to another the lesser of the work that the two have for a resource while both are active.
    """

    def __init__(self, usage: Array, is_queued: Array) -> None:
        """`usage` is in seconds, by node and resource."""
        self._is_queued, nodes = is_queued, np.arange(len(usage))
        self.totals = usage.sum(axis=0)
        work, is_used = usage.copy(), usage > _UNUSED
        work[is_queued] = usage[is_queued].cumsum(axis=0) * is_used[is_queued]
        # Two resources may limit a node: the one that it needs most, and the one that could keep it longest.
        shared = work * np.count_nonzero(is_used, axis=0)
        self._resources = np.array([work.argmax(axis=1), np.minimum(shared, self.totals, out=shared).argmax(axis=1)])
        self._work, self._own = work[nodes, self._resources], usage.max(axis=1)
        are_rivals = ~np.outer(is_queued, is_queued) & (nodes[:, None] != nodes)
        self._rivals = usage.T[self._resources] * are_rivals  # (which of the two, node, other node)

    def alone(self) -> Sending:
        return self._sending(self._work, {})

    def among(self, schedule: Schedule, shares: Sequence[Array]) -> Sending:
        """`shares` are those of each node's traffic in its firings. A queued load also waits for those before it.

        Nodes are taken to work evenly, but for streams that would then take long. Those are followed firing by firing,
        and phase by phase, since one that fills its buffer early and then waits competes only for those tiles.
        """
        starts, ends = schedule.spans()
        moments, count = np.append(starts, ends), len(starts)
        done = ((moments - starts[:, None]) / (ends - starts)[:, None]).clip(0, 1)  # (node, moment)
        is_long = self._times(done, ends, moments)[0].max(axis=0) > _LONG * schedule.seconds
        sums = {node: np.append(0, own.cumsum()) for node, own in enumerate(shares) if is_long[node] and len(own) > 1}
        for node, own in sums.items():
            edges = np.stack([schedule.starts(node), schedule.ends(node)], axis=1).ravel()
            done[node] = np.interp(moments, edges, own.repeat(2)[1:-1])
        times, losses = self._times(done, ends, moments)
        # A phase ends where a long stream does.
        lasts = {ends[node] // (_PHASE * schedule.seconds): count + node for node in sorted(sums, key=ends.__getitem__)}
        by_phase, by_firing = np.c_[np.zeros(count), done[:, list(lasts.values())], np.ones(count)], {}
        for node, own in sums.items():
            rivals = np.flatnonzero(losses[:, node].max(axis=0) > _SLIGHT * times[:, node].max())
            # (rival, end of a phase): the shares of both that are done, as far as they are active together
            mine = by_phase[node].clip(done[node, rivals, None], done[node, count + rivals, None])
            theirs = by_phase[rivals].clip(done[rivals, node, None], done[rivals, count + node, None])
            lost = np.minimum(
                self._work[:, node, None, None] * np.diff(mine), self._rivals[:, node, rivals, None] * np.diff(theirs)
            )
            evenly = times[:, node] - losses[:, node, rivals].sum(axis=1)
            times[:, node] = evenly + lost.sum(axis=(1, 2))
            which = int(times[1, node] > times[0, node])
            by_firing[node] = evenly[which] * shares[node]
            if (is_lost := lost[which] > 0).any():
                by_firing[node] += np.diff(
                    _accrued(own, mine[:, :-1][is_lost], mine[:, 1:][is_lost], lost[which, is_lost])
                )
        return self._sending(times, by_firing)

    def _times(self, done: Array, ends: Array, moments: Array) -> tuple[Array, Array]:
        """On each node's two resources, with what it loses there to each other node. `done` is by node and moment."""
        count = len(done)
        theirs = (done[:, count:] - done[:, :count] * ~self._is_queued).T  # Done by each other while it is active
        mine = np.where(self._is_queued[:, None], np.minimum(moments / ends[:, None], 1), done)
        losses = np.minimum(self._work[..., None] * (mine[:, count:] - mine[:, :count]), self._rivals * theirs)
        return self._work + losses.sum(axis=-1), losses

    def _sending(self, times: Array, by_firing: dict[int, Array]) -> Sending:
        longest, resources = times.max(axis=0), np.where(times[0] >= times[1], *self._resources)
        seconds = np.where(self._is_queued, self._own * longest / np.maximum(self._work[0], _UNUSED), longest)
        return Sending(seconds, resources, np.maximum(longest - seconds, 0), by_firing)


def _accrued(points: Array, starts: Array, stops: Array, amounts: Array) -> Array:
    """The total by each point, of amounts that each accrue evenly from a start to a stop."""
    slopes, corners = amounts / np.maximum(stops - starts, 1e-9), np.append(starts, stops)
    order = corners.argsort()
    rises = np.append(slopes, -slopes)[order].cumsum()[:-1] * np.diff(corners[order])
    return np.interp(points, corners[order], np.append(0, rises.cumsum()))
