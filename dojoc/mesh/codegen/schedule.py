"""Orders the blocks' instructions, spending spare SRAM on reuse and on overlap between ops."""

from __future__ import annotations

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from math import inf
from typing import TypeVar

import numpy as np

from dojoc.mesh.codegen.arena import Arena
from dojoc.mesh.codegen.lower import Block
from dojoc.mesh.sharding.layout import windows_key
from dojoc.mesh.sharding.rates import crossing_seconds
from dojoc.search import tuning
from dojort.machine.model import Machine
from dojort.mesh.instructions import (
    LAUNCH,
    Buffer,
    Compute,
    Exchange,
    Fetch,
    Instruction,
    Queue,
    Ready,
    Store,
    Wait,
    buffers,
    walk,
)


@dataclass(frozen=True)
class Schedule:
    blocks: list[list[Instruction]]
    # By its identity, each fetch of a loop's second turn that also stands in that turn, for the next one
    ahead: set[int]
    aliases: dict[int, int]  # Buffers that were never fetched, since the other one already held the same


@dataclass(eq=False)
class _Outgoing:
    """A block's last store, which is waited for at the end of the block `end`."""

    store: Store
    at: int
    end: int
    limit: int  # The first block that needs it to be over
    is_stuck: bool = False  # For want of SRAM


@dataclass(eq=False)
class _Incoming:
    """A block's first fetch of an operand, which begins with the block `start`."""

    fetch: Fetch
    at: int
    start: int
    earliest: int
    after: _Outgoing | None  # What writes its source
    contents: Hashable
    twin: _Incoming | None  # The latest fetch before it of the same contents
    queue: Queue
    floor: int  # The first block in which anything may be done for it
    is_stuck: bool = False


T = TypeVar("T", _Incoming, _Outgoing)


def schedule(
    blocks: Sequence[Block],
    cuts: Sequence[int],
    bodies: Sequence[range],
    written_like: Mapping[int, int],
    memory: Arena,
    machine: Machine,
) -> Schedule:
    """Nothing moves across the `cuts` between sections. Lifetimes in `memory` grow to match.

    `bodies` are the blocks of each loop's second turn. What crosses into one must cross out of it in the same way, so
    its fetches move together with those of the turn after it, and its stores with those of the turn before. A buffer
    that is `written_like` another is written by a turn that is not among the blocks.
    """
    overlap = _Overlap(blocks, list(pairwise([0, *cuts, len(blocks)])), bodies, written_like, memory, machine)
    starts, early, ends = ([list[Instruction]() for _ in blocks] for _ in range(3))
    if machine.core.runs_kernels:  # A kernel moves its own data, between its launch and its end.
        for start, block in zip(starts, blocks):
            start += [Wait(LAUNCH, block.main[0].origin)] * block.launches
    else:
        overlap.reuse(patience=4)
        for share in tuning.LEAD_SHARES:
            overlap.stretch(share)
        overlap.reuse(patience=inf)

    ahead, signals = set(), [list[Instruction]() for _ in blocks]
    for at, ready, is_for_next_turn in overlap.signals(blocks):
        signals[at].append(ready)
        ahead.update([id(ready)] * is_for_next_turn)
    for group in sorted(overlap.incoming, key=lambda group: group[0].at):
        for each in group:
            if each.start == each.at:
                starts[each.at].append(each.fetch)
            elif each is not group[0] and overlap.is_in_body[each.start]:
                early[each.start].append(replace(group[0].fetch, queue=group[0].queue))
                ahead.add(id(early[each.start][-1]))
            else:
                early[each.start].append(replace(each.fetch, queue=group[0].queue))
    for sent in sorted(chain(*overlap.outgoing), key=lambda sent: sent.at):
        ends[sent.end].append(Wait(sent.store.tag, sent.store.origin))
    needed_first = [sorted(each, key=lambda fetch: id(fetch) in ahead) for each in early]
    ordered = [
        [*starts[at], *needed_first[at], *signals[at], *block.main, *ends[at]] for at, block in enumerate(blocks)
    ]
    return Schedule(ordered, ahead, {twin: overlap.holder(twin) for twin in overlap.aliases})


class _Overlap:
    """The transfers that can run beside other blocks, in groups that move together."""

    def __init__(
        self,
        blocks: Sequence[Block],
        sections: Sequence[tuple[int, int]],
        bodies: Sequence[range],
        written_like: Mapping[int, int],
        memory: Arena,
        machine: Machine,
    ) -> None:
        self._memory, self._written_like = memory, written_like
        self._starts = [0.0, *accumulate(block.seconds for block in blocks)]
        self._port_rate = machine.noc.port_rate
        self._crossing = crossing_seconds(machine)
        self._latency = machine.setup_seconds + self._crossing / 4
        self._horizon = tuning.DRAM_HORIZON * machine.cores * machine.core.sram / machine.dram_rate
        self.aliases: dict[int, int] = {}
        self.is_in_body = np.zeros(len(blocks), bool)
        fetches: list[list[_Incoming]] = [[] for _ in blocks]
        stores: list[list[_Outgoing]] = [[] for _ in blocks]
        for first, end in sections:
            self._add_section(blocks, first, end, fetches, stores)
        for body in bodies:
            self.is_in_body[body.start : body.stop] = True
            for each in chain(*fetches[body.stop + len(body) :]):
                each.earliest, each.floor = max(each.earliest, body.stop), max(each.floor, body.stop)
            for sent in chain(*stores[: body.start - len(body)]):
                sent.limit = min(sent.limit, body.start)
        self.incoming = _grouped(fetches, {at: at + len(body) for body in bodies for at in body})
        self.outgoing = _grouped(stores, {at - len(body): at for body in bodies for at in body})

    def _add_section(
        self,
        blocks: Sequence[Block],
        first: int,
        end: int,
        fetches: list[list[_Incoming]],
        stores: list[list[_Outgoing]],
    ) -> None:
        written: dict[int, tuple[int, _Outgoing | None]] = {}  # The block after its writer, and the writer's store
        fetched: dict[Hashable, _Incoming] = {}

        def writer(buffer: int) -> tuple[int, _Outgoing | None]:
            return written.get(self._written_like.get(buffer, buffer), (first, None))

        for at, block in enumerate(blocks[first:end], first):
            for _, sent in map(writer, block.touched):
                if sent:
                    sent.limit = min(sent.limit, at)
            for fetch in block.first:
                earliest, after = writer(fetch.source.buffer.address)
                contents = (
                    (fetch.source.buffer.address, windows_key(fetch.split, fetch.access), earliest)
                    if not fetch.buffer.depth
                    else object()
                )
                queue = _early_queue(fetch, self._starts[at] - self._starts[earliest] < self._horizon and bool(after))
                twin = fetched.get(contents)
                fetched[contents] = _Incoming(fetch, at, at, earliest, after, contents, twin, queue, first)
                fetches[at].append(fetched[contents])
                written[fetch.buffer.address] = (at + 1, None)
            for each in walk(block.main):
                if isinstance(each, Compute):
                    written[each.result.buffer.address] = (at + 1, None)
                elif isinstance(each, Exchange) and each.action != "send":
                    written[self._written_like.get(at_target := each.target.buffer.address, at_target)] = (at + 1, None)
                elif isinstance(each, Store):
                    stores[at].append(_Outgoing(each, at, at, end))
                    written[each.target.buffer.address] = (at + 1, stores[at][-1])

    def holder(self, buffer: int) -> int:
        while buffer in self.aliases:
            buffer = self.aliases[buffer]
        return buffer

    def reuse(self, patience: float) -> None:
        """Keeps a fetched copy for the next fetch of the same, if that comes within `patience` times its own time."""
        for group in self.incoming:
            each, twins = group[0], self._twins(group)
            if twins and self._starts[each.at] - self._starts[twins[0].at + 1] <= patience * self._own(each.fetch):
                held = {e.fetch.buffer.address: self.holder(t.fetch.buffer.address) for e, t in zip(group, twins)}
                if self._memory.merge(held):
                    self.aliases |= held
        self.incoming = [group for group in self.incoming if group[0].fetch.buffer.address not in self.aliases]

    def _twins(self, group: Sequence[_Incoming]) -> list[_Incoming]:
        """Whose copies they could use. A body's serve only their own turn, and others only if no turn differs."""
        each, twin, mirror = group[0], group[0].twin, group[-1]
        if twin is None:
            return []
        if not self.is_in_body[twin.at]:
            return [twin] * len(group) if each.contents == mirror.contents else []
        is_same_turn = mirror is not each and self.is_in_body[twin.at : each.at].all()
        return [twin, mirror.twin] if is_same_turn and mirror.twin and mirror.twin.at > each.at else []

    def stretch(self, share: float) -> None:
        """Ends stores later and starts fetches earlier, until each has that share of the time that it wants."""
        for stores in self.outgoing:
            if not stores[0].is_stuck:
                self._end_later(stores, share)
        ahead: dict[Queue, int] = {}  # A queue is in order, so what is needed first must start first.
        members = [(each, group) for group in self.incoming for each in group]
        for each, group in sorted(members, key=lambda member: member[0].at):
            if each is group[0] and not each.is_stuck:
                # One that is nearly all latency holds no other back.
                is_brief = tuning.LEAD_WANTED * each.fetch.buffer.slot_bytes / self._port_rate < self._crossing
                self._start_earlier(group, share, 0 if is_brief else ahead.get(each.queue, 0))
            if each.start < each.at:
                ahead[group[0].queue] = max(each.start, ahead.get(group[0].queue, 0))

    def signals(self, blocks: Sequence[Block]) -> Iterator[tuple[int, Ready, bool]]:
        """Ready signals for transfers that would wait for theirs: each one's block, and if it serves the next turn."""
        starts, crossing = self._starts, self._crossing
        matters = [crossing > tuning.SLIGHT * block.seconds for block in blocks]
        for group in self.incoming:
            first = group[0]
            is_hidden = starts[first.at] - starts[first.start] > 2 * crossing
            if not matters[first.at] or is_hidden or first.queue == "park":
                continue
            lead = first.at + 1 - bisect_right(starts, starts[first.start] - crossing)
            lead = min(lead, _period(group) - 1, *(each.at - each.floor for each in group))
            lead -= self._memory.extend({each.fetch.buffer.address: (each.at - lead, each.at) for each in group})
            for each in group if lead > first.at - first.start else ():
                is_for_next_turn = each is not first and bool(self.is_in_body[each.at - lead])
                fetch = (first if is_for_next_turn else each).fetch
                yield each.at - lead, Ready(fetch.buffer, fetch.split, fetch.tag, fetch.origin), is_for_next_turn
        for sent in chain(*self.outgoing):
            store, block = sent.store, blocks[sent.at]
            if matters[sent.at] and store.target.buffer.space == "sram" and not (store.indices or store.buffer.depth):
                uses = (each for instruction in walk((*block.first, *block.main)) for each in buffers(instruction))
                if sum(each.address == store.target.buffer.address for each in uses) == 1:
                    yield sent.at, Ready(store.target.buffer, store.target.layout, store.tag, store.origin), False

    def _end_later(self, group: Sequence[_Outgoing], share: float) -> None:
        starts, sent = self._starts, group[0]
        limit = sent.at + min(_period(group), *(each.limit - each.at for each in group))
        wanted = starts[sent.at + 1] + share * self._wanted(sent.store, sent.store.target.buffer)
        # Half of the way to its reader is left for the reader's fetch.
        wanted = min(wanted, (starts[sent.at + 1] + starts[limit]) / 2)
        delay = min(max(bisect_left(starts, wanted) - 1, sent.at + 1), limit - 1) - sent.at
        if delay > sent.end - sent.at:
            for side in (lambda store: store.buffer, lambda store: store.target.buffer):
                short = self._memory.extend({side(e.store).address: (e.at, e.at + delay) for e in group})
                delay, sent.is_stuck = delay - short, sent.is_stuck or short > 0
            for each in group:
                each.end = max(each.end, each.at + delay)

    def _start_earlier(self, group: Sequence[_Incoming], share: float, earliest: int) -> None:
        first = group[0]
        wanted = self._starts[first.at] - share * self._wanted(first.fetch, first.fetch.source.buffer)
        lead = first.at - max(bisect_right(self._starts, wanted) - 1, earliest)
        lead = min(
            lead, _period(group) - 1, *(e.at - max(e.earliest, e.after.end + 1 if e.after else 0) for e in group)
        )
        if lead > first.at - first.start:
            short = self._memory.extend({each.fetch.buffer.address: (each.at - lead, each.at) for each in group})
            first.is_stuck = short > 0
            for each in group:
                each.start = min(each.start, each.at - lead + short)
                if each.after:
                    each.after.limit = min(each.after.limit, each.start)

    def _own(self, transfer: Fetch | Store) -> float:
        return tuning.LEAD_WANTED * (transfer.buffer.slot_bytes / self._port_rate + self._latency)

    def _wanted(self, transfer: Fetch | Store, far_end: Buffer) -> float:
        return self._own(transfer) + self._horizon * (far_end.space == "dram")


def _period(group: Sequence[T]) -> int:
    """A transfer must be over before its like in the next turn starts, since they share a tag."""
    return group[-1].at - group[0].at or sys.maxsize


def _grouped(by_block: Sequence[list[T]], mirrors: Mapping[int, int]) -> list[list[T]]:
    mirrored = set(mirrors.values())
    return [
        [each, by_block[mirrors[at]][number]] if at in mirrors else [each]
        for at, own in enumerate(by_block)
        if at not in mirrored
        for number, each in enumerate(own)
    ]


def _early_queue(fetch: Fetch, is_fresh: bool) -> Queue:
    """A load of what has just been stored cannot start long before its use, and would hold back those that can."""
    return "park" if fetch.queue == "park" else "preload" if fetch.queue == "load" and not is_fresh else "prefetch"
