"""Chooses how much of the machine to use, and the replicas, stages and micro-batches, by real plans.

Closed forms rank all shapes. A shape's first plan gives an estimate of its step, and improving, emitting and timing
that plan gives the step itself. Each result corrects what is expected of the shapes like it. While the budget lasts,
the next effort goes to the shape that may gain the most on the favourite.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import log
from typing import Generic, Protocol, TypeVar

import numpy as np

from dojoc.mesh.pipeline.search import Shape
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.errors import DoesNotFitError, OptionError


class Planned(Protocol):
    @property
    def estimate(self) -> float:
        """Of a step, by its stages' first plans."""

    @property
    def seconds(self) -> float:
        """Of a step of its best program, which is dear to find."""

    @property
    def work(self) -> float:
        """What its first plans took, in op classes."""


P = TypeVar("P", bound=Planned)


class ShapeSearch(Generic[P]):
    """Times are compared as logarithms."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        plan: Callable[[Shape], P],
        budget: float,
        limit: float,
        margin: float = 0.0,
        doubt: float = 1.0,
    ) -> None:
        """Work is in op classes. Past the `budget` no doubt is followed up, and past the `limit` no shape is tried.

        Once a shape has a plan, its handicap counts for no more than the `margin`. `doubt` scales each shape's errors.
        """
        self._shapes, self._plan, self._budget, self._limit = shapes, plan, budget, limit
        self._planned: dict[int, P] = {}
        self._timed: dict[int, float] = {}
        self._is_left = np.ones(len(shapes), bool)
        self.refusals: list[OptionError | DoesNotFitError] = []
        counts = np.log2([(s.replicas, s.stages, s.replicas * s.microbatches, *s.size) for s in shapes])
        self._places = counts / tuning.SHAPE_LIKENESS
        self._traits = np.array([(1, shape.stages > 1, *shape.shares) for shape in shapes])
        self._spreads = tuning.LEAST_SPREAD + np.minimum(self._traits[:, 2:].sum(axis=1), 1) * tuning.SPREAD_OF_WAITS
        self._spreads *= doubt
        self._closed = np.array([_score(shape.seconds) for shape in shapes])
        self._fullness = np.array([shape.fullness for shape in shapes])
        self._handicaps = np.log([shape.handicap for shape in shapes])
        self._margins = np.minimum(self._handicaps, margin)

    def fastest(self) -> P:
        """Or the first refusal."""
        while (at := self._next()) is not None:
            self._is_left[at] = False
            try:
                if at in self._planned:
                    self._timed[at] = _score(self._planned[at].seconds)
                else:
                    self._planned[at] = self._plan(self._shapes[at])
            except (OptionError, DoesNotFitError) as refusal:
                self.refusals.append(refusal)
                self._planned.pop(at, None)
                # The closed forms have missed some memory, which like shapes would need too.
                is_roomier = self._is_left & (self._fullness <= tuning.ROOMIER * self._fullness[at])
                if isinstance(refusal, DoesNotFitError) and is_roomier.any():
                    self._is_left = is_roomier
        if not self._timed:
            raise self.refusals[0]
        return self._planned[min(self._timed, key=lambda at: self._timed[at] + self._margins[at])]

    def _next(self) -> int | None:
        """The shape to plan or, if it has a plan, to time."""
        is_left = self._is_left & (len(self.refusals) < tuning.MOST_REFUSALS)
        if not (planned := list(self._planned)):
            return int(is_left.argmax()) if is_left.any() else None
        untimed = [at for at in planned if at not in self._timed]
        if np.isinf(self._closed[0]) or len(self._shapes) == 1:
            return untimed[0] if untimed else None
        planning = sum(each.work for each in self._planned.values())
        timing = tuning.FINALIST_WORK * sum(self._planned[at].work for at in self._timed)
        can_go_on = planning + timing <= 2 * self._budget
        favourite, gains, doubts = self._against_favourite()
        # The first plan may show the closed forms to be far out, so it has one rival whatever the budget.
        is_open = is_left & (planning <= self._limit) & ((planning <= self._budget and can_go_on) or not planned[1:])
        is_open[untimed], is_open[favourite] = can_go_on, False
        hopes = np.where(is_open, gains + doubts * (planning <= self._budget or ~is_left), -np.inf)
        rival = int(hopes.argmax()) if hopes.max() > tuning.WORTH_A_ROUND else None
        if rival is not None and is_left[rival] and (self._timed or planning <= self._budget / 2 or not can_go_on):
            return rival
        # Whatever the budget, a plan that promises much is not left untimed.
        is_promising = all(gains[at] < -2 * tuning.SURPRISE for at in self._timed)
        return favourite if favourite in untimed and (can_go_on or is_promising) else rival

    def _against_favourite(self) -> tuple[int, Array, Array]:
        """The planned shape that is expected to be fastest, what each is expected to gain on it, and the doubt of that.

        This is kriging. The closed forms are out against the estimates, and those against the clock. Both errors have
        parts that grow with each of a shape's traits, one that like shapes share, and one of its own.
        """
        planned, sources = list(self._planned), (tuning.FORM_ERRORS, tuning.ESTIMATE_ERRORS)
        timed = [at for at in planned if at in self._timed]
        of_estimates, of_steps = np.cumsum([self._covariance(each) for each in sources], axis=0)
        with_seen = np.hstack([of_estimates, of_steps[:, np.isin(planned, timed)]])
        among = np.vstack([np.hstack([of_estimates[planned], of_estimates[timed].T]), with_seen[timed]])
        seen = [*(_score(each.estimate) for each in self._planned.values()), *map(self._timed.__getitem__, timed)]
        errors = seen - self._closed[planned + timed]
        inverse = np.linalg.inv(among + np.diag([tuning.SLIGHT**2] * len(planned) + [1e-9] * len(timed)))
        expected = self._closed + with_seen @ inverse @ errors
        expected += np.where(self._is_left, self._handicaps, self._margins)
        favourite = planned[column := int(expected[planned].argmin())]
        parts = [part for e in sources for part in (*np.outer(e[:2], self._spreads), *(self._traits * e[2:]).T)]
        own = np.square(parts).sum(axis=0)
        apart = with_seen - with_seen[favourite]
        variances = own + own[favourite] - 2 * of_steps[:, column] - (apart @ inverse * apart).sum(axis=1)
        # Where the results so far have held few surprises, few more are expected.
        scale = (tuning.SHAPE_TRUST + errors @ inverse @ errors) / (tuning.SHAPE_TRUST + len(errors))
        return favourite, expected[favourite] - expected, np.sqrt(scale * np.maximum(variances, 0))

    def _covariance(self, errors: Sequence[float]) -> Array:
        """Of every shape with each that has a plan."""
        own, shared, *by_trait = errors
        planned, traits = list(self._planned), self._traits * by_trait
        distances = np.linalg.norm(self._places[:, None] - self._places[planned], axis=-1)
        local = own**2 * (distances == 0) + shared**2 * np.exp(-distances)
        return np.asarray(local * np.outer(self._spreads, self._spreads[planned]) + traits @ traits[planned].T)


def _score(seconds: float) -> float:
    return log(max(seconds, 1e-12))
