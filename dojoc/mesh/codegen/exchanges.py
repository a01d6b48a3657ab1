"""Puts a stage's sends and collectives among its tasks: each starts early, and is awaited only when it must be.

await y;  y = f(x);  send y                         the slot is free again, then filled, then sent
receive x;  ... x ...;  release x                   the next micro-batch may then land there
g += dy' x;  matmul;  allreduce g;  ...  await g    its store has ended behind the next matmul
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dojoc.ir.graph import Value
from dojoc.mesh.codegen.tasks import Task
from dojoc.plan.crossing import Crossing, SectionRun
from dojoc.search import tuning
from dojort.mesh.instructions import Exchange, Shards


class _Place(NamedTuple):
    task: int
    is_after: bool = False


def with_exchanges(
    tasks: Sequence[Task],
    crossings: Sequence[Crossing],
    homes: Mapping[Value, Shards],
    sections: Sequence[int],
    schedule: Sequence[SectionRun],
) -> list[Task]:
    """`sections` are the origins with which each after the first starts."""
    if not crossings:
        return list(tasks)
    placed: dict[_Place, list[Task]] = defaultdict(list)
    for place, each in _Placer(tasks, homes, sections, schedule).all([each for each in crossings if each.value.size]):
        used = (each.home, each.result) if each.result else (each.home,)
        placed[place].append(tasks[place.task]._replace(kind="exchange", launches=False, homes=used, exchange=each))
    return [
        each
        for at, task in enumerate(tasks)
        for each in (*placed.get(_Place(at), ()), task, *placed.get(_Place(at, True), ()))
    ]


class _Placer:
    def __init__(
        self, tasks: Sequence[Task], homes: Mapping[Value, Shards], sections: Sequence[int], runs: Sequence[SectionRun]
    ) -> None:
        self._homes = homes
        self._sections = [bisect_right(sections, task.origin) for task in tasks]
        self._repeated = {section for section, microbatch in runs if microbatch}
        ranks = {section: rank for rank, section in enumerate(dict.fromkeys(section for section, _ in runs))}
        self._moments = [(ranks[section], at) for at, section in enumerate(self._sections)]
        self._matmuls = [at for at, task in enumerate(tasks) if task.kind == "op" and task.op.has_dot]
        self._writers = {task.op.result: at for at, task in enumerate(tasks) if task.kind != "reload"}
        self._uses: dict[int, list[int]] = defaultdict(list)  # By buffer, in the order in which they happen
        for _, at in sorted(self._moments):
            for home in tasks[at].homes:
                self._uses[home.buffer.address].append(at)

    def all(self, crossings: Sequence[Crossing]) -> Iterator[tuple[_Place, Exchange]]:
        """Each exchange and its place. Those at one place run in the order given."""
        received = {each.value for each in crossings if each.action == "receive"}
        starts: list[tuple[_Place, Exchange]] = []
        waits: list[tuple[_Place, Exchange]] = []
        for each in sorted(crossings, key=self._first_need):
            home, result = self._homes[each.value], self._homes[each.result] if each.result else None
            exchange = Exchange(each.action, home, each.when, result, each.combine, each.dim)
            if each.action == "allgather":
                starts.append((start := self._gather_start(each, each.value in received), exchange))
                waits.append(self._wait(exchange.target, start, each.when == "every"))
                self._uses[home.buffer.address].append(start.task)
            elif each.action == "send":
                writer = self._writers[each.value]
                starts.append((_Place(writer, True), exchange))
                waits += [(_Place(writer), Exchange("await", home))] * (self._sections[writer] in self._repeated)
            elif each.action != "receive":
                writer = self._writers[each.value]
                readers = [
                    at for at in self._readers(exchange.target, _Place(writer, True)) if at in self._span(writer)
                ]
                start = min(self._after_matmuls(writer, 1), *map(_Place, readers), _Place(len(self._sections)))
                starts.append((start, exchange))
                if each.is_brief:
                    waits.append((self._after_matmuls(start.task, tuning.MATMULS_AHEAD), Exchange("await", home)))
                if self._readers(exchange.target, start):
                    waits.append(self._wait(exchange.target, start, each.when == "every"))
        for each in crossings:
            if each.action == "receive":
                home = self._homes[each.value]
                first, *_, last = sorted(2 * self._uses[home.buffer.address], key=self._moments.__getitem__)
                yield _Place(first), Exchange("receive", home, each.when)
                if each.when == "every" and self._repeated:
                    waits.append((_Place(last, True), Exchange("release", home)))
        yield from starts
        yield from waits

    def _first_need(self, each: Crossing) -> tuple[int, int]:
        """A queue keeps its order, so what is read first must start first."""
        uses = self._uses[self._homes[each.result or each.value].buffer.address]
        return self._moments[uses[0]] if uses else (0, 0)

    def _gather_start(self, gather: Crossing, is_received: bool) -> _Place:
        writer, reader = self._writers.get(gather.value), self._first_need(gather)[1]
        if not (gather.is_brief or is_received):
            return _Place(0) if writer is None else min(self._after_matmuls(writer, 1), _Place(reader))
        earlier = self._matmuls[: bisect_left(self._matmuls, reader)][-tuning.MATMULS_AHEAD :]
        start = _Place(max(min(earlier, default=0), self._span(reader)[0]))
        is_made_here = writer is not None and self._sections[writer] == self._sections[reader]
        return max(start, _Place(writer or 0, True)) if is_made_here else start

    def _wait(self, target: Shards, start: _Place, is_every_run: bool) -> tuple[_Place, Exchange]:
        """One task before the first reader, which can then fetch ahead."""
        reader = self._readers(target, start)[0]
        place = _Place(max(reader - 1, self._span(reader)[0]))
        is_same_section = self._sections[start.task] == self._sections[reader]
        exchange = Exchange("await", target, "every" if is_every_run else "first")
        return max(place, start) if is_same_section else place, exchange

    def _readers(self, target: Shards, start: _Place) -> list[int]:
        since = (self._moments[start.task], start.is_after)
        return [at for at in self._uses[target.buffer.address] if (self._moments[at], False) >= since]

    def _after_matmuls(self, task: int, count: int) -> _Place:
        """After so many more in its section. Where none follows, after as many other tasks."""
        last = self._span(task)[-1]
        later = self._matmuls[bisect_right(self._matmuls, task) : bisect_right(self._matmuls, last)][:count]
        return _Place(max(later, default=min(task + count, last)), True)

    def _span(self, task: int) -> range:
        """The tasks of its section."""
        section = self._sections[task]
        return range(bisect_left(self._sections, section), bisect_right(self._sections, section))
