"""Chooses which points of a large grid to time, with Optuna's tree-structured Parzen estimator."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, product
from math import prod
from random import Random
from typing import Any

import numpy as np

from dojoc.sweep.goals import Goal, Limit, number_of
from dojoc.sweep.points import Axis, Point, point_at
from dojoc.sweep.run import Row, Settled, screened

Place = tuple[int, ...]  # Along each axis, in the order of its values

_AT_RANDOM = 8
_MOST_SCREENED = 10_000  # Points drawn from anywhere, to look for one within the limits
_BREAKS_A_LIMIT = 1e100  # The estimator only ranks costs, so these need only be above any other.


class Search:
    """The points depend on the seed and the results alone, so a sweep resumes or goes on alike on any workers."""

    def __init__(
        self,
        keywords: Mapping[str, Any],
        axes: Sequence[Axis],
        limits: Sequence[Limit],
        goal: Goal,
        most: int,
        seed: int,
    ) -> None:
        import optuna

        self._keywords, self._axes, self._limits, self._goal, self._most = keywords, axes, limits, goal, most
        self._orders, self._ranges = [], dict[str, Any]()
        for axis in axes:
            numbers, choices = list(map(number_of, axis.texts)), list(range(len(axis.texts)))
            self._orders.append(choices if None in numbers else [at for _, at in sorted(zip(numbers, choices))])
            self._ranges[axis.key] = (
                optuna.distributions.CategoricalDistribution(choices)
                if None in numbers
                else optuna.distributions.IntDistribution(0, choices[-1])
            )
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            sampler = optuna.samplers.TPESampler(n_startup_trials=_AT_RANDOM, multivariate=True, seed=seed)
        self._study = optuna.create_study(sampler=sampler)
        self._chosen: list[Place] = []
        self._costs: dict[Place, float] = {}
        self._screened: dict[Place, Settled | Row] = {}
        self._anywhere = _shuffled([len(order) for order in self._orders], seed)

    @property
    def left_out(self) -> list[Row]:
        """Those that it came across and passed over: they were refused, or break a limit whatever their program."""
        return [found for found in self._screened.values() if isinstance(found, Row)]

    def next_points(self, rows: Sequence[Row]) -> list[Point]:
        """Given a row for each point so far. Batches grow, so that a long search can keep a cluster busy."""
        import optuna

        done = len(rows)
        for place, row in zip(self._chosen[len(self._costs) :], rows[len(self._costs) :], strict=True):
            self._costs[place] = cost = self._cost(row)
            params = dict(zip(self._ranges, place))
            self._study.add_trial(optuna.create_trial(params=params, distributions=self._ranges, value=cost))
        while len(self._chosen) < min(done + max(2, done // 8) if done else _AT_RANDOM, self._most):
            trial = self._study.ask(self._ranges)
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # What counts is the point that stands in.
            if (found := self._stand_in(tuple(trial.params[key] for key in self._ranges))) is None:
                break
            self._chosen.append(found)
        return list(map(self._point, self._chosen[done:]))

    def _cost(self, row: Row) -> float:
        excesses = [excess for limit in self._limits if (excess := limit.excess(row.columns)) is not None]
        if not row.summary or (cost := self._goal.cost(row.columns)) is None:
            return _BREAKS_A_LIMIT**2
        return _BREAKS_A_LIMIT * (1 + sum(excesses)) if excesses else cost

    def _stand_in(self, proposed: Place) -> Place | None:
        """The estimator may propose a point again, or one beyond a limit. Then the best tend to lie close by."""
        if self._chosen and not self._is_allowed(proposed):
            best = min(self._costs, key=self._costs.__getitem__, default=self._chosen[-1])
            inside, outside = np.array(best), proposed
            while (middle := tuple(((inside + outside) // 2).tolist())) not in (tuple(inside), outside):
                inside, outside = (np.array(middle), outside) if self._is_allowed(middle) else (inside, middle)
            proposed = tuple(inside.tolist())
        places = chain(self._outwards(proposed), [(0,) * len(proposed)], self._anywhere)
        return next((place for place in places if place not in self._chosen and self._is_allowed(place)), None)

    def _outwards(self, start: Place) -> Iterator[Place]:
        """Nearest first, within the limits. The axis that comes first changes with each point chosen."""
        queue, seen = deque([start]), {start}
        while queue:
            yield (place := queue.popleft())
            for turn, step in product(range(len(place)), (1, -1)) if self._is_allowed(place) else ():
                axis = (turn + len(self._chosen)) % len(place)
                near = (*place[:axis], place[axis] + step, *place[axis + 1 :])
                if 0 <= near[axis] < len(self._orders[axis]) and near not in seen:
                    seen.add(near)
                    queue.append(near)

    def _is_allowed(self, place: Place) -> bool:
        if place not in self._screened:
            self._screened[place] = screened(self._point(place), self._limits)
        return not isinstance(self._screened[place], Row)

    def _point(self, place: Place) -> Point:
        return point_at(self._keywords, self._axes, [order[at] for order, at in zip(self._orders, place)])


def _shuffled(sides: Sequence[int], seed: int) -> Iterator[Place]:
    """All of a small grid, or a sample of a large one."""
    random = Random(seed)
    if prod(sides) <= _MOST_SCREENED:
        yield from random.sample(list(product(*map(range, sides))), prod(sides))
    else:
        yield from (tuple(map(random.randrange, sides)) for _ in range(_MOST_SCREENED))
