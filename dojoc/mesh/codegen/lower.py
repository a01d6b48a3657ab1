"""One task as instructions. An op is a nest of double-buffered loops that fetch, compute and store.

fetch A[0]
loop:  fetch A[next];  wait A[this];  wait C[the one before last]
       compute
       store C[this]
wait C
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from dojoc.ir.update import BASE, POSITIONS
from dojoc.mesh.codegen.storage import Storage
from dojoc.mesh.codegen.tasks import Task
from dojoc.mesh.sharding.layout import into_own_windows, local_access, own_windows, split_of
from dojoc.search import tuning
from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.kernel.body import Body, Step, prune
from dojort.machine.model import Machine
from dojort.mesh.instructions import (
    Buffer,
    Compute,
    Fetch,
    Instruction,
    Loop,
    Queue,
    Store,
    View,
    Wait,
    buffers,
    walk,
)
from dojort.mesh.split import window

_EARLY: dict[Queue, Queue] = {"fetch": "prefetch", "load": "preload"}


@dataclass(frozen=True)
class Block:
    """The scheduler may start `first` earlier, and adds the wait for the last store in `main`."""

    first: tuple[Fetch, ...]
    main: tuple[Instruction, ...]
    seconds: float  # Roughly
    own: range  # The serial numbers of the buffers that only it uses
    launches: bool = False

    @cached_property
    def touched(self) -> list[int]:
        return list({buffer.address for each in walk((*self.first, *self.main)) for buffer in buffers(each)})


def lower(task: Task, storage: Storage, tags: Iterator[int], seconds: float, machine: Machine) -> Block:
    """`seconds` is roughly what its op takes."""
    if task.kind == "op":
        return _Lowering(task, storage, tags, machine).block(seconds, task.launches)
    if each := task.exchange:
        each = replace(each, home=task.homes[0], result=each.result and task.homes[1], origin=task.origin)
        return Block((), (each,), 0, range(0))
    (source, target), tag = task.homes, next(tags)
    if task.kind == "offload":
        return Block((), (Store(source.buffer, source.layout, target, None, "park", tag, task.origin),), 0, range(0))
    if task.kind == "gather":
        split = split_of(task.profile.executed, task.decided.tiling).unlooped
        access = into_own_windows(split, task.op.operands[task.replicated[0]].access)
        fetch = Fetch(source, split, access, target.buffer, "load", tag, origin=task.origin)
    else:
        access = Access.plain(range(len(target.buffer.shape)))
        fetch = Fetch(source, target.layout, access, target.buffer, "park", tag, origin=task.origin)
    return Block((fetch,), (Wait(tag, task.origin),), 0, range(0), task.launches)


class _Lowering:
    def __init__(self, task: Task, storage: Storage, tags: Iterator[int], machine: Machine) -> None:
        self._replicated, self._machine = task.replicated, machine
        self._profile, self._op, self._plan, self._origin = task.profile.executed, task.op, task.decided, task.origin
        self._homes, self._storage, self._tags, self._updated_dim = task.homes, storage, tags, task.updated_dim
        self._split = split_of(self._profile, task.decided.tiling)
        self._first: list[Fetch] = []
        # Per loop depth, what comes before the next loop in and what comes after it
        self._before: list[list[Instruction]] = [[] for _ in range(len(self._split.loops) + 1)]
        self._after: list[list[Instruction]] = [[] for _ in self._before]
        self._ahead: list[list[Instruction]] = [[] for _ in self._before]
        self._views: list[View] = []

    def block(self, seconds: float, launches: bool) -> Block:
        first_buffer = len(self._storage.buffers)
        for number in range(len(self._op.operands) if self._updated_dim is None else BASE):
            self._views.append(self._operand(number))
        self._result()
        nest: list[Instruction] = []
        for depth in reversed(range(len(self._before))):
            nest = [*self._ahead[depth], *self._before[depth], *nest, *self._after[depth]]
            if depth:
                nest = [Loop(self._split.loops[depth - 1][1], tuple(nest), self._origin)]
        return Block(
            tuple(self._first), tuple(nest), seconds, range(first_buffer, len(self._storage.buffers)), launches
        )

    def _operand(self, number: int) -> View:
        operand, split, storage = self._op.operands[number], self._split, self._storage
        value, access, home = operand.value, operand.access, self._homes[number]
        if self._plan.weights[number] == "resident":
            return View(home.buffer, window(access, split.block).access, whole=True)
        if home.buffer.space == "sram" and (local := local_access(home.layout, split, access)):
            return View(home.buffer, local, whole=True)
        is_whole = any(number in self._op.operands[each].access.lookups for each in self._looking_ahead)
        split = split.unlooped if is_whole else split
        if number in self._replicated:
            _, split, access = own_windows(split, access)

        factors = self._profile.op.operand_factors[number]
        depth = max((level for level, (factor, _) in enumerate(split.loops, 1) if factor in factors), default=0)
        queue: Queue = "load" if home.buffer.space == "dram" else "fetch"
        tag = next(self._tags)
        if access.lookups:  # It cannot start before its indices are there.
            is_ahead = depth > 0 and number in self._looking_ahead
            shape = [length if factor in factors else 1 for factor, length in enumerate(split.tile)]
            buffer = storage.buffer(value.name, "sram", shape, value.dtype, 1 + is_ahead, depth)
            indices = tuple(self._views[lookup] for lookup in access.lookups)
            fetch = Fetch(home, split, access, buffer, queue, tag, indices=indices, origin=self._origin)
            self._before[0 if is_ahead else depth].append(fetch)
            self._ahead[depth] += [replace(fetch, ahead=True)] * is_ahead
            self._before[depth].append(self._wait(tag, depth * is_ahead))
            return View(buffer, Access.plain([f if f in factors else None for f in range(len(shape))]))
        part = window(access, split.tile)
        buffer = storage.buffer(value.name, "sram", part.shape, value.dtype, 2 if depth else 1, depth)
        fetch = Fetch(home, split, access, buffer, queue, tag, origin=self._origin)
        self._first.append(fetch)
        self._before[depth].append(self._wait(tag, depth))
        if 0 < depth < len(split.loops):  # It has many trips to arrive in, and must not hold the inner loop's back.
            self._before[depth].append(replace(fetch, ahead=True, queue=_EARLY[queue]))
        elif depth:
            self._ahead[depth].append(replace(fetch, ahead=True))
        # The factors that pick a core's own replica are the fetch's alone.
        indexes = (replace(i, terms=tuple(t for t in i.terms if t[0] in factors)) for i in part.access.indexes)
        return View(buffer, Access(tuple(indexes)), is_whole)

    @cached_property
    def _looking_ahead(self) -> set[int]:
        """The lookups that run a trip ahead, since the indices of all trips are few enough to fetch first.

        Rows do so only in a kernel. Elsewhere their ops have little to hide them behind.
        """
        op, split, found = self._op, self._split, set()

        def size(number: int, lengths: Sequence[int]) -> int:
            return prod(lengths[f] for f in op.operand_factors[number]) * op.operands[number].value.dtype.bytes

        for number, operand in enumerate(op.operands) if split.loops and self._updated_dim is None else ():
            if (indices := operand.access.lookups) and not any(op.operands[each].access.lookups for each in indices):
                held = sum(size(each, split.block) for each in indices)
                are_few = held <= tuning.INDICES_HELD * size(number, split.tile)
                if are_few and (self._machine.core.runs_kernels or not operand.access.looks_up_rows):
                    found.add(number)
        return found

    def _result(self) -> None:
        op, split, profile = self._op, self._split, self._profile
        home = self._homes[-1]
        depth = sum(factor < op.rank for factor, _ in split.loops)
        is_partial = any(axis.factor >= op.rank for axis in split.axes)
        is_stored = is_partial or home.buffer.space == "dram" or self._updated_dim is not None
        combine = None if profile.reduction is None else op.body[profile.reduction].combine
        plain = Access.plain(range(op.rank))

        def tile(dtype: DType, slots: int) -> View:
            return View(self._storage.buffer(op.result.name, "sram", split.tile[: op.rank], dtype, slots, depth), plain)

        stored_dtype = profile.partial_dtype if is_partial else op.result.dtype
        target = tile(stored_dtype, 2 if depth else 1) if is_stored else View(home.buffer, plain, whole=True)
        tag = next(self._tags)
        self._before[depth] += [self._wait(tag, depth)] if is_stored and depth else []
        if depth == len(split.loops):
            self._before[depth].append(self._compute(op.body, self._views, target))
        else:
            at = profile.reduction
            assert at is not None
            total = target if is_partial else tile(profile.partial_dtype, 1)
            self._before[-1].append(self._compute(prune(op.body, at), self._views, total, combine))
            if not is_partial:
                loaded = Step("load", profile.partial_dtype, value=len(self._views))
                epilogue = prune((*op.body[:at], loaded, *op.body[at + 1 :]), len(op.body) - 1)
                self._after[depth].append(self._compute(epilogue, [*self._views, total], target))
        if is_stored:
            store = Store(target.buffer, split, home, combine if is_partial else None, "store", tag, self._origin)
            store = replace(store, is_narrow=is_partial and self._machine.noc.narrow_sums)
            if self._updated_dim is not None:
                store = replace(store, indices=(self._views[POSITIONS],), dim=self._updated_dim)
            self._after[depth].append(store)

    def _wait(self, tag: int, depth: int) -> Wait:
        return Wait(tag, self._origin, tuple(trips for _, trips in self._split.loops[:depth]))

    def _compute(self, body: Body, views: Sequence[View], result: View, accumulate: str | None = None) -> Compute:
        used = sorted({step.number for step in body if step.fn == "load"})
        if len(used) < len(views):
            body = tuple(replace(s, value=used.index(s.number)) if s.fn == "load" else s for s in body)
        operands = tuple(views[number] for number in used)
        needs_scratch = self._profile.work.kept and any(step.factors and step.fn != "index" for step in body)
        scratch = self._scratch if needs_scratch else None
        return Compute(self._split, body, operands, result, accumulate, scratch, self._origin)

    @cached_property
    def _scratch(self) -> Buffer:
        size = max(prod(self._split.tile[factor] for factor in factors) for factors in self._profile.work.kept)
        return self._storage.buffer(f"scratch of {self._op.label}", "sram", [size], DType.F32)
