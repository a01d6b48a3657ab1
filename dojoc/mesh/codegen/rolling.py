"""Rolls the tasks that repeat into loops.

Only three turns of a loop are lowered and scheduled: the first, the second and the last. The second stands for all but
the other two, and becomes the body of a `Repeat`. The first and the last stay outside it, so that transfers overlap
its two ends as freely as anywhere else.

    turn 0    turns 1 to n-2    turn n-1
    [ A ]     repeat [ B ]      [ C ]
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from math import ceil

import numpy as np

from dojoc.analysis.repeats import Periodic, numbered, periodic_runs
from dojoc.mesh.codegen.tasks import Task
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.kernel.access import Access
from dojort.kernel.body import Step
from dojort.mesh.instructions import Buffer, Instruction, Repeat, buffers, walk
from dojort.mesh.turns import substitution


@dataclass(frozen=True)
class Rolled:
    """Buffers are known by their serial numbers."""

    run: Periodic  # Of the tasks
    columns: Array  # (turn, use): the buffer that each of a turn's uses names
    passing: Array  # The uses that write what is dead a turn later, so that one buffer serves every turn
    staying: Array  # The uses that write anything else
    accesses: tuple[tuple[int, tuple[Access, ...]], ...]  # For all turns, by the origin in the second
    constants: tuple[tuple[int, tuple[Step, ...]], ...]
    stride: int

    def like_second(self, uses: Array) -> dict[int, int]:
        """For the turns that are not lowered, the buffer that the second turn has in the same use."""
        hidden = self.columns[2:-1, uses]
        return dict(zip(hidden.ravel().tolist(), np.broadcast_to(self.columns[1, uses], hidden.shape).ravel().tolist()))

    def repeat(self, body: Iterable[tuple[Instruction, bool]], origin: int, buffer: Callable[[int], Buffer]) -> Repeat:
        """The repeat of the second turn's instructions, each of which comes with whether it serves the next turn.

        In the table that this gives, addresses are still serial numbers.
        """
        moving = {column[1]: column for column in self.columns.T.tolist() if column[1] != column[2]}
        ahead = substitution(self._tables((), origin, moving, buffer), 1)
        instructions, tables = [], dict[int, list[int]]()
        for instruction, is_ahead in body:
            used = (each.address for inner in walk([instruction]) for each in buffers(inner))
            tables |= {moving[u][1 + is_ahead]: moving[u][is_ahead:] for u in used if u in moving}
            instructions.append(ahead.instruction(instruction) if is_ahead else instruction)
        return self._tables(tuple(instructions), origin, tables, buffer)

    def _tables(
        self,
        body: tuple[Instruction, ...],
        origin: int,
        columns: Mapping[int, Sequence[int]],
        buffer: Callable[[int], Buffer],
    ) -> Repeat:
        turns = self.run.turns - 2
        addresses = tuple((buffer(first), tuple(column[1 : 1 + turns])) for first, column in columns.items())
        accesses = [(at + t * self.stride, each[1 + t : 1 + t + turns]) for at, each in self.accesses for t in (0, 1)]
        constants = tuple((at, each[1:-1]) for at, each in self.constants)
        return Repeat(turns, body, self.stride, addresses, tuple(accesses), constants, origin)


def rolled_runs(
    tasks: Sequence[Task], sections: Sequence[int], lasting: Collection[int], count: int, leads: Sequence[float]
) -> list[Rolled]:
    """`sections` is by origin. Of the `count` buffers, those that are `lasting` outlive their section.

    A fetch starts at most one turn early, so a turn must hide it. `leads` has the share of that which each task hides.
    """
    runs = periodic_runs(numbered(_signature(task, sections[task.origin]) for task in tasks), tuning.FEWEST_TURNS)
    uses = _Uses(tasks, lasting, count)
    found = (
        next(filter(None, map(uses.rolled, _variants(run, sum(leads[at] for at in run.turn(0))))), None) for run in runs
    )
    return [each for each in found if each]


def _signature(task: Task, section: int) -> Hashable:
    homes = [(h.layout, h.buffer.space, h.buffer.shape, h.buffer.dtype, h.buffer.copies) for h in task.homes]
    exchange = task.exchange and (task.exchange.action, task.exchange.when, task.exchange.combine, task.exchange.dim)
    return task.kind, exchange, section, task.profile, task.decided, task.replicated, task.launches, *homes


def _variants(run: Periodic, lead: float) -> Iterator[Periodic]:
    """A value that outlives the next of its kind takes two turns to a body. The two ends are often irregular."""
    least = ceil(1 / max(lead, 1 / run.turns))
    for skipped, dropped, factor in product((0, 1), (0, 1, 2), (least, 2 * least)):
        if (turns := (run.turns - skipped - dropped) // factor) >= tuning.FEWEST_TURNS:
            yield Periodic(run.start + skipped * run.period, factor * run.period, turns)


class _Uses:
    """Every mention of a buffer by a task, in order."""

    def __init__(self, tasks: Sequence[Task], lasting: Collection[int], count: int) -> None:
        self._tasks = tasks
        self._buffers = np.array([home.buffer.address for task in tasks for home in task.homes], np.int64)
        self._starts = np.cumsum([0, *(len(task.homes) for task in tasks)])
        self._task = np.repeat(np.arange(len(tasks)), np.diff(self._starts))
        self._last = np.zeros(count, np.int64)  # The last task to use each buffer
        np.maximum.at(self._last, self._buffers, self._task)
        self._last[list(lasting)] = 2 * len(tasks)

    def rolled(self, run: Periodic) -> Rolled | None:
        """None unless one body can stand for each of its turns."""
        start, stop = self._starts[run.start], self._starts[run.stop]
        columns, task = (each[start:stop].reshape(run.turns, -1) for each in (self._buffers, self._task))
        writes = self._starts[run.start + 1 : run.start + run.period + 1] - start - 1
        first_turn = self._tasks[run.start : run.start + run.period]
        writes = writes[[not task.exchange or task.exchange.replaces_target for task in first_turn]]
        stride = sum(task.kind == "op" for task in first_turn)
        if not stride or not _shares_alike(columns) or _reads_two_turns_back(columns, writes):
            return None
        last, made = self._last[columns[:-1, writes]], task[:-1, writes]
        dies = last < (run.start + run.period * (2 + np.arange(run.turns - 1)))[:, None]
        passes = dies.all(axis=0)
        if (dies.any(axis=0) & ~passes).any() or (last - made >= run.period)[:, passes].any():
            return None
        if (tables := self._number_tables(run)) is None:
            return None
        return Rolled(run, columns, writes[passes], writes[~passes], *tables, stride)

    def _number_tables(
        self, run: Periodic
    ) -> tuple[tuple[tuple[int, tuple[Access, ...]], ...], tuple[tuple[int, tuple[Step, ...]], ...]] | None:
        """The accesses and constants that differ by turn. None if two tables could be taken for each other."""
        accesses, constants = [], []
        for position in run.turn(0):
            if self._tasks[position].kind == "op":
                ops = [task.op for task in self._tasks[position : run.stop : run.period]]
                origin = self._tasks[position + run.period].origin
                rows = set(zip(*([operand.access for operand in op.operands] for op in ops)))
                alike = all(op.body is ops[0].body for op in ops)
                numbers = [] if alike else list(zip(*([s for s in op.body if s.fn == "const"] for op in ops)))
                moving = [table for table in rows if len(set(table)) > 1]
                changing = {repr(table): table for table in numbers if len({repr(step.value) for step in table}) > 1}
                # Lowering makes accesses of its own, in which an index without terms has no offset.
                if any(not any(i.offset for i in table[t].indexes if not i.terms) for table in moving for t in (1, 2)):
                    return None
                distinct = {repr(table): table for table in numbers}.values()
                if any(len({t[turn] for t in each}) < len(each) for each in (rows, distinct) for turn in (1, 2)):
                    return None
                accesses += [(origin, table) for table in sorted(moving, key=repr)]
                constants += [(origin, table) for table in changing.values()]
        return tuple(accesses), tuple(constants)


def _shares_alike(columns: Array) -> bool:
    """Whether uses in the same turn or in neighbouring turns name the same buffer in every turn, or in none."""
    flat, width = columns.ravel(), columns.shape[1]
    order = flat.argsort(kind="stable")
    back: Array = np.zeros(len(flat), np.int64)
    back[order[1:]] = np.diff(order) * (flat[order[1:]] == flat[order[:-1]])
    back = back.reshape(columns.shape)
    back *= back <= np.arange(width) + width
    return bool((back[1:] == back[1]).all() and (back[0] == back[1] * (back[1] <= np.arange(width))).all())


def _reads_two_turns_back(columns: Array, writes: Array) -> bool:
    """Three turns would not show the scheduler that such a read must follow its write."""
    turns = np.arange(len(columns))[:, None]
    written_in = np.full(columns.max() + 1, len(columns))
    written_in[columns[:, writes]] = turns
    return bool((turns - written_in[columns] > 1).any())


def lowered_tasks(count: int, loops: Iterable[Rolled]) -> list[int]:
    """The positions of those that are written out."""
    hidden = set(chain(*(range(each.run.turn(2).start, each.run.stop - each.run.period) for each in loops)))
    return [position for position in range(count) if position not in hidden]
