"""The blocks that a stage's program lists, and when each buffer is needed among them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, pairwise

import numpy as np

from dojoc.analysis.allocation import Lifetime
from dojoc.analysis.roofline import Roofline
from dojoc.mesh.codegen.lower import Block, lower
from dojoc.mesh.codegen.rolling import Rolled, lowered_tasks, rolled_runs
from dojoc.mesh.codegen.schedule import Schedule
from dojoc.mesh.codegen.storage import Storage
from dojoc.mesh.codegen.tasks import Task
from dojort.machine.model import Machine
from dojort.mesh.instructions import Repeat, Shards, Statement
from dojort.mesh.turns import Substitution


class Listing:
    """A block for each task, but only three turns of a loop. Buffers are known by their serial numbers."""

    def __init__(
        self,
        tasks: Sequence[Task],
        sections: Sequence[int],
        storage: Storage,
        lasting: Collection[int],
        machine: Machine,
    ) -> None:
        """`sections` are the origins with which each after the first starts."""
        self._storage = storage
        section_of = np.searchsorted(sections, np.arange(tasks[-1].origin + 1 if tasks else 0), "right").tolist()
        roofline = Roofline(machine)
        self._seconds = cache(lambda profile: roofline.seconds(profile.op))
        issue, wait = machine.core.issue_cycles / machine.core.clock, 2 * machine.dram.latency
        leads = [(self._seconds(task.profile) + issue) / wait if wait else 1 for task in tasks]
        self._loops = rolled_runs(tasks, section_of, lasting, len(storage.buffers), leads)
        # What hidden turns write: a buffer that is the second turn's, or one of their own that is written as it is
        self.aliases = {old: new for each in self._loops for old, new in each.like_second(each.passing).items()}
        self.written_like = {old: new for each in self._loops for old, new in each.like_second(each.staying).items()}

        positions = lowered_tasks(len(tasks), self._loops)
        self._tasks = [self._aliased(tasks[position]) for position in positions]
        seconds = [bisect_left(positions, each.run.turn(1).start) for each in self._loops]
        self.bodies = [range(start, start + each.run.period) for start, each in zip(seconds, self._loops)]
        self.cuts = [bisect_left(self._tasks, origin, key=lambda task: task.origin) for origin in sections]
        self.labels = [task.op.label for task in self._tasks]
        self.blocks = self._lowered(machine)
        self.lifetimes = self._lifetimes(lasting)
        self.ties = [tie for loop, body in zip(self._loops, self.bodies) for tie in self._ties(loop, body)]
        self._reserve()

    def _aliased(self, task: Task) -> Task:
        buffers, aliases = self._storage.buffers, self.aliases
        serials = (aliases.get(home.buffer.address, home.buffer.address) for home in task.homes)
        return task._replace(homes=tuple(Shards(buffers[serial], h.layout) for serial, h in zip(serials, task.homes)))

    def _lowered(self, machine: Machine) -> list[Block]:
        """A transfer has the same tag in every turn, since the next turn may wait for it."""
        previous = {at + shift: at + shift - len(b) for b in self.bodies for at in b for shift in (0, len(b))}
        blocks, first_tags, unused = [], list[int](), len(self._storage.setup)
        for at, task in enumerate(self._tasks):
            first_tags.append(first_tags[previous[at]] if at in previous else unused)
            tags = count(first_tags[at])
            blocks.append(lower(task, self._storage, tags, self._seconds(task.profile), machine))
            unused = max(unused, next(tags))
        return blocks

    def _lifetimes(self, lasting: Collection[int]) -> dict[int, Lifetime]:
        lifetimes = dict.fromkeys(lasting, (-1, len(self.blocks)))

        def need(buffer: int, start: int, end: int) -> None:
            first, last = lifetimes.get(buffer, (start, end))
            lifetimes[buffer] = (min(first, start), max(last, end))

        for at, block in enumerate(self.blocks):
            for buffer in block.touched:
                need(buffer, at, at)
        for loop, body in zip(self._loops, self.bodies):
            # Whatever else any of the body's turns names must be there in all of them.
            named = np.setdiff1d(loop.columns[1:-1], loop.columns[:, loop.passing])
            for buffer in named.tolist():
                need(buffer, body.start, body.stop - 1)
        return lifetimes

    def _reserve(self) -> None:
        """The planner counted on offloads and reloads having time, so their buffers get it before anything else can."""
        origins, lifetimes = [task.origin for task in self._tasks], self.lifetimes
        ties = {buffer: tie for tie in self.ties for buffer in tie}
        for at, task in enumerate(self._tasks):
            if task.reach and lifetimes[buffer := task.homes[task.kind == "reload"].buffer.address][0] >= 0:
                (first, last), others = lifetimes[buffer], [lifetimes[each] for each in ties.get(buffer, ())]
                if task.kind == "reload":
                    floor = max((end + 1 for _, end in others if end < first), default=0)
                    first = min(first, max(bisect_left(origins, task.origin - task.reach, hi=at), floor))
                else:
                    ceiling = min((start for start, _ in others if start > last), default=len(origins))
                    last = max(last, min(bisect_right(origins, task.origin + task.reach), ceiling) - 1)
                lifetimes[buffer] = first, last

    def _ties(self, loop: Rolled, body: range) -> list[tuple[int, ...]]:
        """The buffers that may be in use where one turn of the body meets the next."""
        ties: list[tuple[int, ...]] = []
        for before, block, after in zip(*(self.blocks[body.start + n * len(body) :][: len(body)] for n in (-1, 0, 1))):
            fetched = {fetch.buffer.address for fetch in block.first}
            ties += [(b, c) if b in fetched else (a, b) for a, b, c in zip(before.own, block.own, after.own)]
        reloaded = {fetch.buffer.address for block in self.blocks[body.start : body.stop] for fetch in block.first}
        for a, b, c in loop.columns[[0, 1, -1]][:, loop.passing].T.tolist():
            ties.append((a, b, c) if b in reloaded else (a, b))
        return ties

    def sections(
        self, scheduled: Schedule, relocation: Substitution, addresses: Mapping[int, int]
    ) -> tuple[tuple[Statement, ...], ...]:
        """The sections, with each loop's body as a repeat and every buffer at its address."""
        blocks: list[list[Statement]] = [
            [] if any(at in body for body in self.bodies) else list(map(relocation.instruction, block))
            for at, block in enumerate(scheduled.blocks)
        ]
        for loop, body in zip(self._loops, self.bodies):
            own = [(each, id(each) in scheduled.ahead) for at in body for each in scheduled.blocks[at]]
            repeat = loop.repeat(own, self._tasks[body.start].origin, self._storage.buffers.__getitem__)
            blocks[body.start] = [_relocated(repeat, relocation, addresses)]
        bounds = pairwise([0, *self.cuts, len(blocks)])
        return tuple(tuple(each for block in blocks[first:end] for each in block) for first, end in bounds)


def _relocated(repeat: Repeat, relocation: Substitution, addresses: Mapping[int, int]) -> Repeat:
    tables = [(relocation.buffer(buffer), tuple(addresses[s] for s in serials)) for buffer, serials in repeat.addresses]
    moving = tuple((buffer, table) for buffer, table in tables if len(set(table)) > 1)
    return replace(repeat, body=tuple(map(relocation.instruction, repeat.body)), addresses=moving)
