"""The search loop: propose, solve, measure.

Proposers add options, the ILP chooses among them, and the clock has the last word. Estimates are cheap and measurements
dear, so rounds of proposing and solving go on for as long as they pay, and only then is the best measured. Where the
clock finds it slower than estimated, the estimates are corrected and it is solved again.
"""

from __future__ import annotations

from typing import Protocol, TypeVar

from dojoc.search import tuning


class Timed(Protocol):
    @property
    def seconds(self) -> float: ...


Solved = TypeVar("Solved", bound=Timed)
Measured = TypeVar("Measured", bound=Timed)


class Space(Protocol[Solved, Measured]):
    def further(self, best: Solved) -> Solved | None:
        """Proposes options that suit `best`, and solves. None if nothing is worth proposing."""

    def measure(self, solved: Solved) -> Measured: ...

    def corrected(self, measured: Measured) -> Solved | None:
        """Solves again with what the clock has shown. None if it showed nothing."""


def search(space: Space[Solved, Measured], start: Solved) -> Measured:
    best = start
    for _ in range(tuning.ROUNDS):
        before, best = best, min(best, space.further(best) or best, key=_seconds)
        if best.seconds > (1 - tuning.WORTH_A_ROUND) * before.seconds:
            break
    fastest = space.measure(best)
    for _ in range(tuning.CORRECTIONS):
        if not (again := space.corrected(fastest)) or (measured := space.measure(again)).seconds >= fastest.seconds:
            break
        fastest = measured
    return fastest


def _seconds(timed: Timed) -> float:
    return timed.seconds
