"""A loop over one block of ops, like `jax.lax.scan`. docs/ir.md has an example.

The block stands once among a graph's ops. What crosses its boundary is an extra input or output of the graph, and an op
belongs to the block if it depends on something that differs by turn. So a pass sees an ordinary graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from dojort.dtypes import Array
from dojort.kernel.access import Access


class NotALoopError(Exception):
    """What was asked of a repeat cannot be said as a loop. The same can still be done to its unrolled turns."""


@dataclass(frozen=True)
class Carry:
    """A value that each turn hands to the next. `current` and `final` name inputs, `initial` and `next` outputs."""

    current: str
    reverse: bool = False  # From the last turn to the first, as gradients go

    @property
    def initial(self) -> str:
        return f"{self.current}:initial"

    @property
    def next(self) -> str:
        return f"{self.current}:next"

    @property
    def final(self) -> str:
        return f"{self.current}:final"


@dataclass(frozen=True)
class Repeat:
    """Its constants and state, of which each turn has its own, are those whose `Constant.repeat` is its number."""

    turns: int
    carries: tuple[Carry, ...] = ()
    # Inputs of the block that each turn takes from elsewhere: from the output `at_turn(name, turn)`
    entries: tuple[str, ...] = ()
    # Inputs of the block that are parts of one tensor, such as x[t]: each turn's access to the output of the same name
    slices: Mapping[str, tuple[Access, ...]] = field(default_factory=dict)
    # Outputs of the block that are read after the loop: as the inputs `at_turn(name, turn)`, where those exist
    exits: tuple[str, ...] = ()
    # What each turn calls a value or a layer whose name begins with one of these placeholders, such as "{fc.0.weight}"
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The turn that each key of the state dict means
    keys: Mapping[str, int] = field(default_factory=dict)


def at_turn(name: str, turn: int) -> str:
    return f"{name}:{turn}"


def placeholder_of(name: str) -> str:
    """Passes name a new value by adding to an old one's name, so the placeholder is what comes before the additions."""
    return name[: name.rfind("}") + 1]


# A pass derives a constant by wrapping `read`. The turn gets through such wrappers without their knowing of it.
_TURN: ContextVar[int | None] = ContextVar("turn", default=None)


def read_in_turn(read: Callable[[], Array], turn: int) -> Array:
    token = _TURN.set(turn)
    try:
        return read()
    finally:
        _TURN.reset(token)


def reader_by_turn(reads: Sequence[Callable[[], Array]]) -> Callable[[], Array]:
    """Gives the data of the turn that `read_in_turn` names. Outside that, only data that all the turns share."""

    def read() -> Array:
        if (turn := _TURN.get()) is not None:
            return reads[turn]()
        first = np.asarray(reads[0]())
        for other in (np.asarray(each()) for each in reads[1:]):
            if other.dtype != first.dtype or other.tobytes() != first.tobytes():
                raise NotALoopError("a constant differs by turn")
        return first

    return read
