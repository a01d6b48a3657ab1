"""The memory that holds live data, from the order in which a stage's instructions write and read their buffers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dojoc.report.coarse import envelope
from dojort.dtypes import Array
from dojort.mesh.code import Stage
from dojort.mesh.instructions import (
    Buffer,
    Compute,
    Exchange,
    Fetch,
    Instruction,
    Ready,
    Space,
    Store,
    Wait,
    buffers,
    walk,
)
from dojort.mesh.split import Split
from dojort.mesh.summary import lasting_homes


@dataclass
class _Life:
    """One tensor's time in a buffer. `first` and `last` count the stage's outermost instructions."""

    buffer: Buffer
    split: Split  # The cores that hold it
    origin: int
    first: int
    last: int


class Occupancy:
    def __init__(self, stage: Stage, space: Space) -> None:
        self._edges = np.cumsum([0, *map(len, stage.unrolled)])
        self._order = np.array([section for section, _ in stage.schedule], int)
        lasting, passing = _lives(stage)
        table = []
        for life in (*lasting, *passing):
            if life.buffer.space == space:
                extents = life.split.extent("y"), life.split.extent("x")
                table.append((life.first, life.last, life.buffer.bytes, life.buffer.copies, *extents))
        first, last, size, copies, self._rows, self._columns = np.array(table, np.int64).reshape(-1, 6).T
        # What a section leaves for one that runs more or less often stays throughout. Else each run adds a copy.
        runs = np.repeat([stage.runs[section] for section in range(len(stage.sections))], np.diff(self._edges))
        runs = np.append(runs, 0)
        self._stays = (first < 0) | (runs[first] != runs[last])
        self._first, self._last, self._bytes = first, last, np.where(self._stays, size, size // copies)
        self.lasting_bytes = int(size[self._stays].sum())

    def curve(self, moments: Sequence[Sequence[float]], starts: Sequence[float], width: float) -> tuple[Array, Array]:
        """Times and bytes on the core at the origin, which holds a part of everything.

        `moments` are when each section's instructions start, and `starts` when each run does. Peaks closer together
        than `width` are merged.
        """
        bases, levels = self._levels(np.ones((len(self._bytes), 1), bool))
        shapes = [envelope(np.array(at), level[:, 0], width) for at, level in zip(moments, levels)]
        times = [start + shapes[section][0] for section, start in zip(self._order, starts)]
        used = [base + shapes[section][1] for section, base in zip(self._order, bases[:-1, 0])]
        return np.maximum.accumulate(np.concatenate([[0.0], *times])), np.concatenate([bases[0], *used])

    def peaks(self, rows: int, columns: int) -> Array:
        """The most bytes on each core of the mesh. Cores that lie in the same rectangles are worked out once."""
        row_ends, column_ends = np.union1d(self._rows, [rows]), np.union1d(self._columns, [columns])
        found = []
        for row_end in row_ends:
            bases, levels = self._levels((self._rows >= row_end)[:, None] & (self._columns[:, None] >= column_ends))
            highest = np.array([level.max(axis=0) for level in levels]).reshape(-1, len(column_ends))
            found.append(np.vstack([bases[:1], bases[:-1] + highest[self._order]]).max(axis=0))
        down, across = (
            np.searchsorted(ends, np.arange(n), "right") for ends, n in [(row_ends, rows), (column_ends, columns)]
        )
        return np.array(found)[np.ix_(down, across)]

    def _levels(self, held: Array) -> tuple[Array, list[Array]]:
        """`held` is (life, core). Gives the bytes before each run and after the last, and for each section what is
        added to those during each instruction and after the last."""
        sizes, passes = self._bytes[:, None] * held, ~self._stays
        born, freed = np.zeros((2, self._edges[-1] + 1, held.shape[1]), np.int64)
        np.add.at(born, self._first[passes], sizes[passes])
        np.add.at(freed, self._last[passes] + 1, sizes[passes])
        during = np.cumsum(born - freed, axis=0)
        before = during - born
        levels = [np.vstack([during[a:b], before[b]]) - before[a] for a, b in zip(self._edges, self._edges[1:])]
        left = np.diff(before[self._edges], axis=0)[self._order]
        return np.cumsum(np.vstack([sizes[self._stays].sum(axis=0), left]), axis=0), levels


def _lives(stage: Stage) -> tuple[list[_Life], list[_Life]]:
    """Those that outlast a step, and those within it. Tensors take turns at an address, so a write begins a life."""
    kept = {home.buffer: home.layout for home in lasting_homes(stage)}
    kept |= dict(filter(None, map(_written, walk(stage.setup))))
    passing: list[_Life] = []
    current: dict[Buffer, _Life] = {}
    in_flight: dict[int, list[_Life]] = defaultdict(list)
    for at, outermost in enumerate(stage.instructions):
        for instruction in walk([outermost]):
            targets = [_written(instruction)]
            if isinstance(instruction, Compute) and instruction.scratch:
                targets.append((instruction.scratch, instruction.split))
            for buffer, split in filter(None, targets):
                if buffer not in kept and (buffer not in current or current[buffer].origin != instruction.origin):
                    current[buffer] = _Life(buffer, split, instruction.origin, at, at)
                    passing.append(current[buffer])
            touched = [current[buffer] for buffer in buffers(instruction) if buffer in current]
            if isinstance(instruction, Fetch | Store):
                in_flight[instruction.tag] += touched
            elif isinstance(instruction, Wait):
                touched = in_flight.pop(instruction.tag, [])
            for life in touched:
                life.last = at
    return [_Life(buffer, split, 0, -1, -1) for buffer, split in kept.items()], passing


def _written(instruction: Instruction) -> tuple[Buffer, Split] | None:
    match instruction:
        case Fetch() | Ready():
            return instruction.buffer, instruction.split
        case Store():
            return instruction.target.buffer, instruction.target.layout
        case Exchange() if instruction.replaces_target:
            return instruction.target.buffer, instruction.target.layout
        case Compute():
            return instruction.result.buffer, instruction.split
    return None
