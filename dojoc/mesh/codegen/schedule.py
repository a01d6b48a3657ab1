"""Orders the blocks' instructions, spending spare SRAM on reuse and on overlap between ops."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from math import inf

import numpy as np

from dojoc.mesh.codegen.arena import Arena
from dojoc.mesh.codegen.lower import Block
from dojort.machine.model import Machine
from dojort.mesh.instructions import Buffer, Compute, Fetch, Instruction, Queue, Store, Wait, walk

# Every transfer gets these shares of the time that it wants in turn, so that none takes all the spare SRAM.
_ROUNDS = (1 / 32, 1 / 8, 1 / 2, 1)
# Links are slower than a core's port, and shared, so a transfer wants many times what the port alone would take.
_PATIENCE = 16
# DRAM is kept busy this far ahead, as a share of all SRAM.
_DRAM_HORIZON = 0.25


@dataclass(frozen=True)
class Schedule:
    sections: tuple[tuple[Instruction, ...], ...]
    aliases: dict[Buffer, Buffer]  # Buffers that were never fetched, since the other one already held the same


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
    twin: _Incoming | None  # The latest fetch before it of the same contents
    queue: Queue
    is_stuck: bool = False


def schedule(blocks: Sequence[Block], cuts: Sequence[int], memory: Arena, machine: Machine) -> Schedule:
    """Nothing moves across the `cuts` between sections. Lifetimes in `memory` grow to match."""
    sections = list(pairwise([0, *cuts, len(blocks)]))
    overlap = _Overlap(blocks, sections, memory, machine)
    overlap.reuse(patience=4)
    for share in _ROUNDS:
        overlap.stretch(share)
    overlap.reuse(patience=inf)

    starts: list[list[Instruction]] = [[] for _ in blocks]
    early: list[list[Instruction]] = [[] for _ in blocks]
    ends: list[list[Instruction]] = [[] for _ in blocks]
    for each in overlap.incoming:
        if each.start < each.at:
            early[each.start].append(replace(each.fetch, queue=each.queue))
        else:
            starts[each.at].append(each.fetch)
    for sent in overlap.outgoing:
        ends[sent.end].append(Wait(sent.store.tag, sent.store.origin))
    ordered = [(*starts[at], *early[at], *block.main, *ends[at]) for at, block in enumerate(blocks)]
    instructions = tuple(tuple(chain(*ordered[first:end])) for first, end in sections)
    return Schedule(instructions, {twin: overlap.holder(twin) for twin in overlap.aliases})


class _Overlap:
    """The transfers that can run beside other blocks."""

    def __init__(
        self, blocks: Sequence[Block], sections: Sequence[tuple[int, int]], memory: Arena, machine: Machine
    ) -> None:
        self._memory = memory
        self._starts = np.cumsum([0.0, *(block.seconds for block in blocks)])
        self._port_rate = machine.noc.port_rate
        self._latency = machine.noc.setup_cycles / machine.core.clock
        self._latency += (machine.die_rows + machine.die_columns - 2) * machine.die.edge_latency / 4
        self._horizon = _DRAM_HORIZON * machine.cores * machine.core.sram / machine.dram_rate
        self.incoming: list[_Incoming] = []
        self.outgoing: list[_Outgoing] = []
        self.aliases: dict[Buffer, Buffer] = {}
        for first, end in sections:
            self._add_section(blocks, first, end)

    def _add_section(self, blocks: Sequence[Block], first: int, end: int) -> None:
        written: dict[Buffer, tuple[int, _Outgoing | None]] = {}  # The block after its writer, and the writer's store
        fetched: dict[Hashable, _Incoming] = {}
        for at, block in enumerate(blocks[first:end], first):
            for buffer in block.touched:
                if buffer in written and (sent := written[buffer][1]):
                    sent.limit = min(sent.limit, at)
            for fetch in block.first:
                earliest, after = written.get(fetch.source.buffer, (first, None))
                contents = (_contents(fetch), earliest) if not fetch.buffer.depth else fetch.tag
                queue = _early_queue(fetch, self._starts[at] - self._starts[earliest] < self._horizon and bool(after))
                fetched[contents] = _Incoming(fetch, at, at, earliest, after, fetched.get(contents), queue)
                self.incoming.append(fetched[contents])
                written[fetch.buffer] = (at + 1, None)
            for each in walk(block.main):
                if isinstance(each, Compute):
                    written[each.result.buffer] = (at + 1, None)
                elif isinstance(each, Store):
                    self.outgoing.append(_Outgoing(each, at, at, end))
                    written[each.target.buffer] = (at + 1, self.outgoing[-1])

    def holder(self, buffer: Buffer) -> Buffer:
        while buffer in self.aliases:
            buffer = self.aliases[buffer]
        return buffer

    def reuse(self, patience: float) -> None:
        """Keeps a fetched copy for the next fetch of the same, if that comes within `patience` times its own time."""
        for each in self.incoming:
            if each.twin and self._starts[each.at] - self._starts[each.twin.at + 1] <= patience * self._own(each.fetch):
                held = self.holder(each.twin.fetch.buffer)
                if self._memory.merge(held, each.fetch.buffer):
                    self.aliases[each.fetch.buffer] = held
        self.incoming = [each for each in self.incoming if each.fetch.buffer not in self.aliases]

    def stretch(self, share: float) -> None:
        """Ends stores later and starts fetches earlier, until each has that share of the time that it wants."""
        starts, memory = self._starts, self._memory
        for sent in self.outgoing:
            wanted = starts[sent.at + 1] + share * self._wanted(sent.store, sent.store.target.buffer)
            # Half of the way to its reader is left for the reader's fetch.
            wanted = min(wanted, (starts[sent.at + 1] + starts[sent.limit]) / 2)
            latest = min(max(int(starts.searchsorted(wanted)) - 1, sent.at + 1), sent.limit - 1)
            if latest > sent.end and not sent.is_stuck:
                for buffer in (sent.store.buffer, sent.store.target.buffer):
                    reached = memory.end_late(buffer, latest)
                    latest, sent.is_stuck = min(latest, reached), sent.is_stuck or reached < latest
                sent.end = max(sent.end, latest)
        ahead: dict[Queue, int] = {}  # A queue is in order, so what is needed first must start first.
        for each in self.incoming:
            wanted = starts[each.at] - share * self._wanted(each.fetch, each.fetch.source.buffer)
            earliest = max(int(starts.searchsorted(wanted, "right")) - 1, each.earliest, ahead.get(each.queue, 0))
            earliest = max(earliest, each.after.end + 1 if each.after else 0)
            if earliest < each.start and not each.is_stuck:
                each.start = memory.start_early(each.fetch.buffer, earliest)
                each.is_stuck = each.start > earliest
            if each.after:
                each.after.limit = min(each.after.limit, each.start)
            if each.start < each.at:
                ahead[each.queue] = each.start

    def _own(self, transfer: Fetch | Store) -> float:
        return _PATIENCE * (transfer.buffer.slot_bytes / self._port_rate + self._latency)

    def _wanted(self, transfer: Fetch | Store, far_end: Buffer) -> float:
        return self._own(transfer) + self._horizon * (far_end.space == "dram")


def _early_queue(fetch: Fetch, is_fresh: bool) -> Queue:
    """A load of what has just been stored cannot start long before its use, and would hold back those that can."""
    return "park" if fetch.queue == "park" else "preload" if fetch.queue == "load" and not is_fresh else "prefetch"


def _contents(fetch: Fetch) -> Hashable:
    """Equal for fetches that leave the same bytes on the same cores, however their factors are numbered."""
    split = fetch.split

    def part(factor: int) -> Hashable:
        return split.tile[factor], tuple((axis.side, axis.stride) for axis in split.axes_of(factor))

    indexes = tuple((i.dims, i.offset, tuple((c, part(f)) for f, c in i.terms)) for i in fetch.access.indexes)
    return fetch.source, split.grid, indexes, fetch.access.fill
