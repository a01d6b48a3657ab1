"""The instruction set. A region's cores share one stream, and each takes part where an instruction's split has it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Annotated, Literal

from pydantic import Field

from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Body, Step
from dojort.mesh.split import Split

Space = Literal["sram", "dram"]
# From SRAM and from DRAM for the running op, the same two for a later op, outward, and to or from DRAM at leisure
Queue = Literal["fetch", "load", "prefetch", "preload", "store", "park"]

Action = Literal["send", "receive", "release", "allreduce", "reducescatter", "allgather", "await"]
When = Literal["every", "first", "last"]  # Of its section's runs in a step

Semaphore = tuple[int, int]

ALIGNMENT = 64
LAUNCH = -1  # A wait for this tag lasts as long as the machine takes to start a kernel.


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Buffer:
    """A row-major array at the same address on every core, or in DRAM.

    Its contents change with the `depth` outermost loops, whose iterations take its `slots` in turn. Micro-batches
    take its `copies` in turn.
    """

    space: Space
    address: int
    shape: tuple[int, ...]
    dtype: DType
    slots: int = 1
    depth: int = 0
    copies: int = 1

    def __hash__(self) -> int:
        return hash((self.address, self.shape))  # The backend keys many tables by buffer.

    def at(self, address: int) -> Buffer:
        return Buffer(self.space, address, self.shape, self.dtype, self.slots, self.depth, self.copies)

    @property
    def slot_bytes(self) -> int:
        return aligned(prod(self.shape) * self.dtype.bytes)

    @property
    def bytes(self) -> int:
        return self.copies * self.slots * self.slot_bytes


@dataclass(frozen=True)
class Shards:
    """A tensor of which each core's `buffer` holds one block. In DRAM at the edge it is one striped block."""

    buffer: Buffer
    layout: Split


@dataclass(frozen=True)
class View:
    """A buffer as a tile's factors index it. One that is `whole` spans the core's block, so loops move within it."""

    buffer: Buffer
    access: Access
    whole: bool = False


@dataclass(frozen=True)
class Fetch:
    """Starts copying into `buffer` the window of `source` that each core's tile reads.

    Cores that read the same window get it by one multicast. Positions outside the tensor are filled locally. With
    `ahead`, it fetches for the next iteration, if there is one; before the loops, for the first. An access with
    lookups takes their positions from `indices`, in order, and leaves one dimension in `buffer` per factor.
    Where cores have DRAM of their own, `buffer` may lie there.
    """

    source: Shards
    split: Split
    access: Access
    buffer: Buffer
    queue: Queue
    tag: int
    ahead: bool = False
    indices: tuple[View, ...] = ()
    origin: int = 0
    kind: Literal["fetch"] = "fetch"


@dataclass(frozen=True)
class Store:
    """Starts sending each core's tile in `buffer` to its place in `target`.

    Where cores hold partial results for the same tile, they are merged on the way by `combine`. If it `is_narrow`,
    they are rounded to the target's type before they leave. With `indices`, which it reads at once, those are the
    places along `dim`, and the rest of `target` stays as it is. A row whose index is out of range is dropped.
    """

    buffer: Buffer
    split: Split
    target: Shards
    combine: str | None
    queue: Queue
    tag: int
    origin: int = 0
    indices: tuple[View, ...] = ()
    dim: int = 0
    is_narrow: bool = False
    kind: Literal["store"] = "store"

    @property
    def access(self) -> Access:
        """The access with which a fetch would read the elements that it writes."""
        plain = Access.plain(range(len(self.buffer.shape))).indexes
        return Access(
            (*plain[: self.dim], Index((self.dim,), lookup=0), *plain[self.dim + 1 :]) if self.indices else plain
        )


@dataclass(frozen=True)
class Ready:
    """Tells the senders of the next transfer with `tag` that `buffer`, where it lands on the cores of `split`, is free.

    That transfer then need not wait for this signal to cross its route. Until it starts, nothing may touch the buffer.
    """

    buffer: Buffer
    split: Split
    tag: int
    origin: int = 0
    kind: Literal["ready"] = "ready"


@dataclass(frozen=True)
class Compute:
    """Evaluates `body` on each core's tile.

    With `accumulate`, the result is combined with that of earlier iterations of the loops deeper than its buffer.
    `scratch` holds intermediates that are too large for registers.
    """

    split: Split
    body: Body
    operands: tuple[View, ...]
    result: View
    accumulate: str | None = None
    scratch: Buffer | None = None
    origin: int = 0
    kind: Literal["compute"] = "compute"


@dataclass(frozen=True)
class Wait:
    """Blocks until every transfer started with `tag` has arrived. Until then its buffers may not be touched.

    A tag has a semaphore for the transfers of even iterations, and one for those of odd ones. Given the `trips` of the
    loops around it, a wait takes only this iteration's, so that the other slot's transfer stays under way.
    """

    tag: int
    origin: int = 0
    trips: tuple[int, ...] = ()
    kind: Literal["wait"] = "wait"

    def semaphores(self, counters: tuple[int, ...]) -> list[Semaphore]:
        if not self.trips:
            return [semaphore(self.tag, 0), semaphore(self.tag, 1)]
        return [semaphore(self.tag, _counted(self.trips, counters))]


@dataclass(frozen=True)
class Loop:
    trips: int
    body: tuple[Instruction, ...]
    origin: int = 0
    kind: Literal["loop"] = "loop"


@dataclass(frozen=True)
class Exchange:
    """What a region does with others. It stands outside loops, and may outlast its section.

    `send` starts sending `home` along each of its links, as soon as the target has a free slot. `receive` blocks until
    it has arrived there, and `release` frees its slot. The collectives start among a stage's replicas: `allreduce` in
    place, and the other two into `result`, with shards along `dim`. `await` blocks until those that use `home` end.
    """

    action: Action
    home: Shards
    when: When = "every"
    result: Shards | None = None
    combine: str | None = None
    dim: int = 0
    origin: int = 0
    kind: Literal["exchange"] = "exchange"

    @property
    def target(self) -> Shards:
        return self.result or self.home

    @property
    def is_collective(self) -> bool:
        return self.action in ("allreduce", "reducescatter", "allgather")

    @property
    def replaces_target(self) -> bool:
        return self.action == "receive" or self.result is not None

    @property
    def whole_and_shard(self) -> tuple[Shards, Shards]:
        return (self.target, self.home) if self.action == "allgather" else (self.home, self.target)

    def acts(self, is_first_run: bool, is_last_run: bool) -> bool:
        return self.when == "every" or (is_first_run if self.when == "first" else is_last_run)


# `origin` numbers an instruction's entry in its stage's table of layers.
Instruction = Annotated[Fetch | Store | Ready | Compute | Wait | Loop | Exchange, Field(discriminator="kind")]


@dataclass(frozen=True)
class Repeat:
    """A loop over layers, or over the steps of a recurrence. `body` is its first turn.

    Each later turn has origins that are `stride` further on, and reads from tables what differs in it. A table has an
    entry for each turn, and stands for every use of its first.
    """

    turns: int
    body: tuple[Instruction, ...]
    stride: int
    addresses: tuple[tuple[Buffer, tuple[int, ...]], ...] = ()
    accesses: tuple[tuple[int, tuple[Access, ...]], ...] = ()  # These two hold for one origin each.
    constants: tuple[tuple[int, tuple[Step, ...]], ...] = ()
    origin: int = 0
    kind: Literal["repeat"] = "repeat"


# What a section is made of
Statement = Annotated[Fetch | Store | Ready | Compute | Wait | Loop | Exchange | Repeat, Field(discriminator="kind")]


def walk(statements: Iterable[Statement]) -> Iterator[Instruction]:
    """Each instruction once, as it is stored. Of a repeat, that is the first turn."""
    for each in statements:
        if not isinstance(each, Repeat):
            yield each
        if isinstance(each, Loop | Repeat):
            yield from walk(each.body)


def code_bytes(statements: Sequence[Statement], instruction_bytes: int) -> int:
    """A repeat holds its body once, and a word for each entry of its tables."""
    repeats = [each for each in statements if isinstance(each, Repeat)]
    words = sum(each.turns * (len(each.addresses) + len(each.accesses) + len(each.constants)) for each in repeats)
    return sum(1 for _ in walk(statements)) * instruction_bytes + min(instruction_bytes, 4) * words


def idle_tags(statements: Iterable[Statement]) -> set[int]:
    """The tags that are waited for, but that no transfer has."""
    found = list(walk(statements))
    started = {i.tag for i in found if isinstance(i, Fetch | Store)}
    return {i.tag for i in found if isinstance(i, Wait)} - started - {LAUNCH}


def without_idle_waits(section: Sequence[Statement]) -> tuple[Statement, ...]:
    """A fetch that reuse has made needless leaves its wait behind, outside its op's loops."""
    found: list[Statement] = []
    for each in section:
        if isinstance(each, Repeat):  # Only its first turn can find such a transfer under way.
            idle = idle_tags([each])
            found += [inner for inner in each.body if _awaits(inner, idle)]
            found.append(replace(each, body=tuple(inner for inner in each.body if not _awaits(inner, idle))))
        else:
            found.append(each)
    idle = idle_tags(found)
    return tuple(each for each in found if not _awaits(each, idle))


def _awaits(statement: Statement, tags: set[int]) -> bool:
    return isinstance(statement, Wait) and statement.tag in tags


def buffers(instruction: Instruction) -> list[Buffer]:
    """The buffers that it touches itself; a loop touches none."""
    match instruction:
        case Fetch():
            return [instruction.source.buffer, instruction.buffer, *(view.buffer for view in instruction.indices)]
        case Store():
            return [instruction.buffer, instruction.target.buffer, *(view.buffer for view in instruction.indices)]
        case Ready():
            return [instruction.buffer]
        case Exchange():
            return [instruction.home.buffer, instruction.target.buffer]
        case Compute():
            viewed = [view.buffer for view in (*instruction.operands, instruction.result)]
            return [*viewed, instruction.scratch] if instruction.scratch else viewed
    return []


def landing(transfer: Fetch | Store) -> Buffer:
    return transfer.target.buffer if isinstance(transfer, Store) else transfer.buffer


def wire_type(transfer: Fetch | Store) -> DType:
    """The type in which its elements travel."""
    return (transfer.target if isinstance(transfer, Store) and transfer.is_narrow else transfer).buffer.dtype


def looked_up_factors(transfer: Fetch | Store) -> frozenset[int]:
    """The factors with which the positions of its rows vary. In a store, each row has its own."""
    own = {transfer.dim} if isinstance(transfer, Store) and transfer.indices else set()
    return frozenset(own).union(*(view.access.factors for view in transfer.indices))


def semaphore(tag: int, iteration: int) -> Semaphore:
    """That of a transfer for this iteration of its buffer's loops."""
    return tag, iteration % 2


def iteration_number(split: Split, counters: tuple[int, ...], depth: int) -> int:
    """Which iteration of the `depth` outermost loops this is. A loop that has not begun counts as at its start."""
    return _counted([trips for _, trips in split.loops[:depth]], counters)


def _counted(loops: Iterable[int], counters: tuple[int, ...]) -> int:
    number = 0
    for level, trips in enumerate(loops):
        number = number * trips + (counters[level] if level < len(counters) else 0)
    return number
