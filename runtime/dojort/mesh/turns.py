"""What a repeat means: the instructions of each of its turns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from dojort.kernel.access import Access
from dojort.kernel.body import Step
from dojort.mesh.instructions import (
    Buffer,
    Compute,
    Exchange,
    Fetch,
    Instruction,
    Loop,
    Ready,
    Repeat,
    Shards,
    Statement,
    Store,
    View,
    Wait,
    buffers,
    walk,
)

T = TypeVar("T", Access, Step)


@dataclass(frozen=True)
class Substitution:
    """Gives instructions other buffers, accesses and constants, and origins that lie further on by `shift`."""

    buffer: Callable[[Buffer], Buffer]
    shift: int = 0
    accesses: Mapping[int, Mapping[Access, Access]] = field(default_factory=dict)  # By origin, as are the constants
    constants: Mapping[int, Mapping[Step, Step]] = field(default_factory=dict)

    def instruction(self, old: Instruction) -> Instruction:
        origin = old.origin + self.shift
        match old:
            case Wait():
                return Wait(old.tag, origin, old.trips) if self.shift else old
            case Ready():
                return Ready(self.buffer(old.buffer), old.split, old.tag, origin)
            case Loop():
                return Loop(old.trips, tuple(map(self.instruction, old.body)), origin)
            case Exchange():
                other = old.result and self.shards(old.result)
                return replace(old, home=self.shards(old.home), result=other, origin=origin)
            case Store():
                buffer, target = self.buffer(old.buffer), self.shards(old.target)
                indices = tuple(self._view(view, old.origin) for view in old.indices)
                return replace(old, buffer=buffer, target=target, origin=origin, indices=indices)
            case Fetch():
                source, buffer = self.shards(old.source), self.buffer(old.buffer)
                access = _replaced(old.access, self.accesses.get(old.origin))
                indices = tuple(self._view(view, old.origin) for view in old.indices)
                return Fetch(source, old.split, access, buffer, old.queue, old.tag, old.ahead, indices, origin)
        constants = self.constants.get(old.origin)
        body = tuple(_replaced(step, constants) for step in old.body) if constants else old.body
        *operands, result = (self._view(view, old.origin) for view in (*old.operands, old.result))
        scratch = old.scratch and self.buffer(old.scratch)
        return Compute(old.split, body, tuple(operands), result, old.accumulate, scratch, origin)

    def shards(self, old: Shards) -> Shards:
        return Shards(self.buffer(old.buffer), old.layout)

    def _view(self, old: View, origin: int) -> View:
        return View(self.buffer(old.buffer), _replaced(old.access, self.accesses.get(origin)), old.whole)


def _replaced(item: T, instead: Mapping[T, T] | None) -> T:
    return instead.get(item, item) if instead else item


def substitution(repeat: Repeat, turn: int, reading_as: int | None = None) -> Substitution:
    """From the first turn to that one, or to one that has the accesses of the turn `reading_as`."""
    moved = {buffer: buffer.at(addresses[turn]) for buffer, addresses in repeat.addresses}
    accesses = _entries(repeat.accesses, turn if reading_as is None else reading_as)
    return Substitution(lambda b: moved.get(b, b), turn * repeat.stride, accesses, _entries(repeat.constants, turn))


def _entries(tables: Iterable[tuple[int, tuple[T, ...]]], turn: int) -> dict[int, dict[T, T]]:
    found: dict[int, dict[T, T]] = {}
    for origin, table in tables:
        found.setdefault(origin, {})[table[0]] = table[turn]
    return found


def turn_of(repeat: Repeat, turn: int, reading_as: int | None = None) -> tuple[Instruction, ...]:
    return tuple(map(substitution(repeat, turn, reading_as).instruction, repeat.body))


def unrolled(section: Iterable[Statement]) -> tuple[Instruction, ...]:
    found: list[Instruction] = []
    for each in section:
        if isinstance(each, Repeat):
            found += (instruction for turn in range(each.turns) for instruction in turn_of(each, turn))
        else:
            found.append(each)
    return tuple(found)


def exchanges_in(section: Iterable[Statement]) -> tuple[Exchange, ...]:
    """The section's exchanges, with those of every turn of its repeats."""
    found: list[Instruction] = []
    for each in section:
        if isinstance(each, Repeat) and (body := exchanges_in(each.body)):
            found += unrolled([replace(each, body=body, accesses=(), constants=())])
        elif isinstance(each, Exchange):
            found.append(each)
    return tuple(each for each in found if isinstance(each, Exchange))


def all_buffers(statements: Iterable[Statement]) -> Iterator[Buffer]:
    """Those that they touch in any turn, though of a table only the lowest and the highest."""
    for each in statements:
        for buffer, addresses in each.addresses if isinstance(each, Repeat) else ():
            yield from (buffer.at(min(addresses)), buffer.at(max(addresses)))
        for instruction in walk([each]):
            yield from buffers(instruction)
