"""Chooses how much of the machine to use, and the replicas, stages and micro-batches, by real plans.

Closed forms rank all shapes. The most promising gets a first plan, whose estimate corrects the closed forms of the
shapes like it, and so on. The best of those are then improved, emitted and timed. While the budget lasts, shapes that
only might be faster are tried too.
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
    """Times are compared as logarithms, with each shape's `handicap`."""

    def __init__(self, shapes: Sequence[Shape], plan: Callable[[Shape], P], budget: float, limit: float) -> None:
        """Work is in op classes. Past the `budget` no doubt is followed up, and past the `limit` no shape is tried."""
        self._shapes, self._plan, self._budget, self._limit = shapes, plan, budget, limit
        self._planned: dict[int, P] = {}
        self._left = np.arange(len(shapes))
        self.refusals: list[OptionError | DoesNotFitError] = []
        counts = np.log2([(s.replicas, s.stages, s.replicas * s.microbatches, *s.size) for s in shapes])
        self._places = counts / tuning.SHAPE_LIKENESS
        self._trends = np.array([(tuning.SHAPE_ERROR, tuning.WAITING_ERROR * shape.waiting) for shape in shapes])
        self._closed = np.array([self._score(at, shape.seconds) for at, shape in enumerate(shapes)])

    def fastest(self) -> P:
        """Or the first refusal."""
        while len(self.refusals) < tuning.MOST_REFUSALS and len(self._left):
            while len(self.refusals) < tuning.MOST_REFUSALS and (at := self._most_promising()) is not None:
                self._left = self._left[self._left != at]
                try:
                    self._planned[at] = self._plan(self._shapes[at])
                except (OptionError, DoesNotFitError) as error:
                    self.refusals.append(error)
            if found := self._finalist():
                return found
        raise self.refusals[0]

    def _score(self, at: int, seconds: float) -> float:
        return log(max(seconds, 1e-12) * self._shapes[at].handicap)

    def _most_promising(self) -> int | None:
        if not (known := list(self._planned)) or not len(self._left):
            return int(self._left[0]) if len(self._left) else None
        spent = sum(planned.work for planned in self._planned.values())
        if np.isinf(self._closed[0]) or spent > self._limit:
            return None
        if (plainest := self._plainest_rival()) is not None:
            return plainest
        if spent > self._budget and len(known) > 1:
            return None
        scores = np.array([self._score(at, planned.estimate) for at, planned in self._planned.items()])
        expected, doubts = self._corrections(known, scores - self._closed[known])
        hoped = self._closed[self._left] + expected - doubts * (spent <= self._budget)
        return int(self._left[hoped.argmin()]) if hoped.min() < scores.min() - tuning.SURPRISE else None

    def _plainest_rival(self) -> int | None:
        """One region can do whatever its replicas can, which the closed forms do not know. So it has a plan too."""
        shapes = self._shapes
        if any(shapes[at].replicas == 1 or shapes[at].stages > 1 for at in self._planned):
            return None
        near = self._left[self._closed[self._left] < self._closed[0] + 2 * tuning.SHAPE_ERROR].tolist()
        whole = (at for at in near if shapes[at].replicas == shapes[at].stages == 1)
        return min(whole, key=lambda at: (shapes[at].microbatches, at), default=None)

    def _corrections(self, known: list[int], errors: Array) -> tuple[Array, Array]:
        """Of the closed forms of the shapes that are left, by kriging from the `errors` of the known, and their doubts.

        An error has a part that all shapes share, one that grows with their latency, and one that only like shapes do.
        """
        own = tuning.SHAPE_ERROR**2 / len(known) + errors.var()
        distances = np.linalg.norm(self._places[:, None] - self._places[known], axis=-1)
        covariance = self._trends @ self._trends[known].T + own * np.exp(-distances)
        near = covariance[self._left]
        weights = np.linalg.solve(covariance[known] + 1e-8 * np.eye(len(known)), near.T).T
        variance = (self._trends[self._left] ** 2).sum(axis=1) + own - (weights * near).sum(axis=1)
        return weights @ errors, np.sqrt(np.maximum(variance, 0))

    def _finalist(self) -> P | None:
        """Others are timed too if they are as close as the estimates have proved to be out."""
        scores = {at: self._score(at, planned.estimate) for at, planned in self._planned.items()}
        timed: dict[int, float] = {}
        for at in sorted(scores, key=scores.__getitem__):
            if timed:
                error = max(abs(timed[each] - scores[each]) for each in timed)
                hoped = scores[at] + min(timed[each] - scores[each] for each in timed) - error
                spent = sum(p.work * (1 + tuning.FINALIST_WORK * (each in timed)) for each, p in self._planned.items())
                if hoped > min(timed.values()) - tuning.SLIGHT or spent > 2 * self._budget:
                    break
            try:
                timed[at] = self._score(at, self._planned[at].seconds)
            except (OptionError, DoesNotFitError) as refusal:
                self.refusals.append(refusal)
                del self._planned[at]
        return self._planned[min(timed, key=timed.__getitem__)] if timed else None
