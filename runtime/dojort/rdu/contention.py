"""How long each node's transfers take, given which others are under way at the same time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dojort.dtypes import Array

_UNUSED = 1e-15


class Sending(NamedTuple):
    """Per node."""

    seconds: Array  # For all its transfers
    resources: Array  # The one that limits them
    releases: Array  # When the first may start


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
        self._resources = np.array([work.argmax(axis=1), np.minimum(work * is_used.sum(axis=0), self.totals).argmax(1)])
        self._work, self._own = work[nodes, self._resources], usage.max(axis=1)
        are_rivals = ~np.outer(is_queued, is_queued) & (nodes[:, None] != nodes)
        self._rivals = usage.T[self._resources] * are_rivals  # (which of the two, node, other node)

    def alone(self) -> Sending:
        return self._sending(self._work)

    def among(self, starts: Array, ends: Array) -> Sending:
        """If each node does its work evenly between those times. A queued load also waits for those before it."""
        begins = np.where(self._is_queued, 0, starts)
        overlaps = np.maximum(np.minimum.outer(ends, ends) - np.maximum.outer(begins, starts), 0)
        paces = self._work / (ends - begins), self._rivals / (ends - starts)
        return self._sending(self._work + (np.minimum(paces[0][..., None], paces[1]) * overlaps).sum(axis=-1))

    def _sending(self, times: Array) -> Sending:
        longest, resources = times.max(axis=0), np.where(times[0] >= times[1], *self._resources)
        seconds = np.where(self._is_queued, self._own * longest / np.maximum(self._work[0], _UNUSED), longest)
        return Sending(seconds, resources, np.maximum(longest - seconds, 0))
