"""How fast each of the jobs that are under way can go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dojort.dtypes import Array

_FULL = 1 + 1e-9


@dataclass(frozen=True, eq=False)
class Job:
    """One firing of one node. It uses all its resources at once, since data streams through them."""

    order: tuple[int, int]  # The node and the rank
    resources: Array
    seconds: Array  # That it takes of each
    own_seconds: float  # Of the units that it has to itself
    is_queued: bool = False  # It gets only what the queued jobs before it leave.


def fair_rates(jobs: Sequence[Job]) -> list[float]:
    """In jobs a second. A resource that is asked for too much serves its users in turn, so it slows the greediest."""
    rates = np.array([1 / max(job.own_seconds, job.seconds.max(initial=0)) for job in jobs])
    if len(jobs) < 2:
        return rates.tolist()
    resources, seconds = np.concatenate([job.resources for job in jobs]), np.concatenate([job.seconds for job in jobs])
    users = np.repeat(np.arange(len(jobs)), [len(job.resources) for job in jobs])
    is_short = np.bincount(resources, seconds * rates[users]) > _FULL
    if not is_short.any():
        return rates.tolist()
    chosen = is_short[resources]
    usage = np.zeros((len(jobs), is_short.sum()))
    usage[users[chosen], is_short.cumsum()[resources[chosen]] - 1] = seconds[chosen]
    wanted, is_queued = rates.copy(), np.array([job.is_queued for job in jobs])
    rates[is_queued] = 0
    _hand_out(rates, wanted, usage, np.ones(usage.shape[1]), np.flatnonzero(is_queued))
    while (loads := rates @ usage).max() > _FULL:
        own = usage[:, loads.argmax()]
        level = _level(rates * own)
        np.divide(level, own, out=rates, where=rates * own > level)
    # A job that was slowed at one resource leaves room at the others.
    _hand_out(rates, wanted, usage, 1 - loads, np.flatnonzero(rates < wanted))
    return rates.tolist()


def _level(demands: Array) -> float:
    """The most that any user gets, if together they fill the resource."""
    spare, waiting = 1.0, sorted(demands.tolist(), reverse=True)
    while waiting[-1] * len(waiting) < spare:
        spare -= waiting.pop()
    return spare / len(waiting)


def _hand_out(rates: Array, wanted: Array, usage: Array, spare: Array, takers: Array) -> None:
    for job in takers.tolist():
        is_used = usage[job] > 0
        more = (spare[is_used] / usage[job, is_used]).min(initial=wanted[job] - rates[job])
        if more > 1e-9 * wanted[job]:
            rates[job] += more
            spare -= more * usage[job]
