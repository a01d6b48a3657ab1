"""The program format. A step is a series of sections, each of which configures the chip as one pipeline and runs it.

Every rank (a socket, a group of its tiles, or a socket for each pipeline stage) runs the same sections, on its own part
of the tensors.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from math import prod
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, with_config

from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.kernel.body import Body, split_epilogue
from dojort.machine.rdu import Rdu
from dojort.mesh.instructions import aligned
from dojort.program.facts import Facts, Port

# The PMUs' store is the top of every PMU of a stage, over which tensors are striped. It outlives sections.
Space = Literal["pmu", "hbm", "ddr"]


def block_of(sizes: tuple[int, ...], shard: int | None, ranks: int) -> tuple[int, ...]:
    return tuple(-(-size // ranks) if at == shard else size for at, size in enumerate(sizes))


@dataclass(frozen=True)
class Tensor:
    """Each rank holds one block along the dimension `shard` or, without it, a whole copy."""

    space: Space
    shape: tuple[int, ...]
    dtype: DType
    shard: int | None = None
    stage: int = 0  # In whose socket it lies

    @property
    def memory(self) -> tuple[Space, int]:
        """Each has addresses of its own."""
        return self.space, self.stage

    def bytes(self, ranks: int) -> int:
        return aligned(prod(block_of(self.shape, self.shard, ranks)) * self.dtype.bytes)


@dataclass(frozen=True)
class Home:
    tensor: Tensor
    address: int


@dataclass(frozen=True)
class Nest:
    """A chain of counters. The ranks divide the factor `shard`, and each walks its block tile by tile."""

    sizes: tuple[int, ...]
    tile: tuple[int, ...]
    loops: tuple[int, ...] = ()  # Factors, outermost first. Reduced ones come last.
    shard: int | None = None

    def trips(self, ranks: int) -> tuple[int, ...]:
        block = block_of(self.sizes, self.shard, ranks)
        return tuple(-(-block[factor] // self.tile[factor]) for factor in self.loops)


@dataclass(frozen=True)
class Buffer:
    """A ring, striped over the PMUs of one kernel, which the node `source` fills. A full ring stops that node."""

    source: int
    bytes: int
    y_first: bool = False  # The route to it
    dtype: DType | None = None  # To which a load converts its tiles for this buffer alone


@dataclass(frozen=True)
class Table:
    """Rows that an address unit looks up in the section's tensor of this number."""

    tensor: int


@dataclass(frozen=True)
class Input:
    access: Access
    feed: Buffer | Table


@dataclass(frozen=True)
class Load:
    """An address unit reads the windows that `nest` and `access` describe, and converts them to `dtype`.

    Where the windows of all ranks slide forward along one dimension (the one in which they do so most often), it leaves
    out what the window before has brought. Loads of one tile take each link and memory in the order of the nodes. One
    that runs `once` does so before the first step.

    The tensor `staging` has a row for each of some tiles. They are spread evenly: of n tiles and r rows, the tile t is
    in the row t * r // n if t * r % n < r. A load takes those from there. A `prefetch`, in an earlier section, brings
    only those, and puts them there instead of in buffers. It starts once the nodes `after` have finished.
    """

    tensor: int
    nest: Nest
    access: Access
    dtype: DType
    once: bool = False
    staging: int | None = None
    prefetch: bool = False
    after: tuple[int, ...] = ()
    kind: Literal["load"] = "load"


@dataclass(frozen=True)
class Kernel:
    """A body on `sites` pairs of a PCU and a PMU, from `first_site` on. Its PCUs cut each tile into `parts`.

    The first `rank` factors are the result's dimensions. With `shares`, every rank gets the whole result: the ranks'
    tiles are gathered or, where they divide a reduced factor, combined. A sum that is cut among its own firings or PCUs
    may have an epilogue, which runs once that sum is whole.
    """

    nest: Nest
    body: Body
    inputs: tuple[Input, ...]
    rank: int
    dtype: DType
    parts: tuple[int, ...]
    first_site: int
    sites: int
    scratch_bytes: int = 0  # For its sums, and for what the body holds between two reductions
    shares: bool = False
    kind: Literal["kernel"] = "kernel"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.nest.sizes[: self.rank]

    @property
    def pcus(self) -> int:
        return prod(self.parts)

    @cached_property
    def sum_and_epilogue(self) -> tuple[Body, Body]:
        """The whole body and nothing, unless the sum is cut."""
        if self.nest.tile[self.rank :] == self.nest.sizes[self.rank :] and prod(self.parts[self.rank :]) == 1:
            return self.body, ()
        return split_epilogue(self.body, self.rank, len(self.inputs))

    @property
    def computing_sites(self) -> list[int]:
        """Those whose PCUs take the parts, in order. They lie evenly among its sites, so all PMUs are near one."""
        pcus = self.pcus
        return [self.first_site + part * self.sites // pcus for part in range(pcus)]


@dataclass(frozen=True)
class Store:
    """An address unit empties a buffer in its source's PMUs into a tensor, once the nodes `after` have finished.

    With `dim`, the tiles are rows, and the source's first input gives their positions along that dimension. The rest
    of the tensor stays as it is. A rank drops the rows that lie outside its block.
    """

    tensor: int
    buffer: Buffer
    after: tuple[int, ...] = ()
    dim: int | None = None
    kind: Literal["store"] = "store"


Node = Annotated[Load | Kernel | Store, Field(discriminator="kind")]


def buffers_of(node: Node) -> dict[int, Buffer]:
    """Those that it reads, by the number of the input."""
    if isinstance(node, Kernel):
        return {at: each.feed for at, each in enumerate(node.inputs) if isinstance(each.feed, Buffer)}
    return {0: node.buffer} if isinstance(node, Store) else {}


@dataclass(frozen=True)
class Configuration:
    """What is resident at once. Each node comes after those that feed it."""

    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]

    @cached_property
    def kernels(self) -> dict[int, Kernel]:
        return {number: node for number, node in enumerate(self.nodes) if isinstance(node, Kernel)}

    @cached_property
    def held(self) -> dict[int, list[tuple[int, int, Buffer]]]:
        """By kernel, the buffers in its PMUs in the order of their addresses, as (reader, input, buffer)."""
        found: dict[int, list[tuple[int, int, Buffer]]] = {number: [] for number in self.kernels}
        for number, node in enumerate(self.nodes):
            for at, buffer in buffers_of(node).items():
                found[buffer.source if isinstance(node, Store) else number].append((number, at, buffer))
        return found

    @cached_property
    def read(self) -> set[int]:
        """The numbers of tensors, as are those that are `written`."""
        loads = [node for node in self.nodes if isinstance(node, Load)]
        feeds = [each.feed for kernel in self.kernels.values() for each in kernel.inputs]
        staged = {load.staging for load in loads if load.staging is not None and not load.prefetch}
        return staged.union(each.tensor for each in (*loads, *feeds) if not isinstance(each, Buffer))

    @cached_property
    def written(self) -> set[int]:
        loads = (node for node in self.nodes if isinstance(node, Load) and node.prefetch)
        stored = {node.tensor for node in self.nodes if isinstance(node, Store)}
        return stored.union(load.staging for load in loads if load.staging is not None)

    def bytes(self, machine: Rdu) -> int:
        """That it takes at the top of the DDR of each socket."""
        pcu = machine.pcu
        return sum(kernel.sites for kernel in self.kernels.values()) * pcu.lanes * pcu.stages * pcu.configuration

    def stripes(self, number: int, row_bytes: int) -> list[int]:
        """What each buffer of a kernel, and last its scratch, takes in each of its PMUs."""
        kernel = self.kernels[number]
        sizes = [*(buffer.bytes for _, _, buffer in self.held[number]), kernel.scratch_bytes]
        return [-(-size // (kernel.sites * row_bytes)) * row_bytes for size in sizes]


# Where the loads of some tensors count from, as (tensor, corner). The steps of a recurrence differ in these.
Origins = tuple[tuple[int, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Section:
    """One launch. Identical layers share a configuration, and differ in their addresses."""

    configuration: int
    addresses: tuple[int, ...]  # Per tensor
    layers: tuple[tuple[str, ...], ...]  # Per kernel, the user's names for what it computes
    origins: Origins = ()


@dataclass(frozen=True)
class Loop:
    """Launches the configurations of its `body` in order, again and again, until its table has no more rows."""

    body: tuple[int, ...]
    table: tuple[tuple[tuple[int, ...], tuple[tuple[str, ...], ...], Origins], ...]  # The rest of each `Section`

    @property
    def sections(self) -> list[Section]:
        return [Section(configuration, *row) for configuration, row in zip(cycle(self.body), self.table)]


@with_config(ConfigDict(ser_json_inf_nan="constants", extra="forbid"))
@dataclass(frozen=True)
class RduCode:
    machine: Rdu
    sockets: int  # In use
    copies: int  # Ranks in each of them
    store_bytes: int  # The part of each PMU that belongs to the store
    configurations: tuple[Configuration, ...]
    schedule: Annotated[tuple[Section | Loop, ...], Field(validation_alias=AliasChoices("schedule", "sections"))]
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    input_homes: dict[str, Home]
    output_homes: dict[str, Home]
    images: dict[str, Home]  # Where each of the program's arrays is put before the first step
    state: tuple[str, ...]  # The arrays that steps change, in place
    state_dict: dict[str, str]  # The user's keys for arrays
    replicas: int  # The ranks, if they mostly divide the batch, and else 1
    facts: Facts
    plan: dict[str, Any]
    stages: int = 1  # Sockets in each rank. Their sites are numbered on, so that one section is a pipeline over all.

    @property
    def ranks(self) -> int:
        return self.sockets * self.copies // self.stages

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        """All launches, in order."""
        return tuple(each for item in self.schedule for each in (item.sections if isinstance(item, Loop) else [item]))

    def homes(self) -> set[Home]:
        homes = {*self.input_homes.values(), *self.output_homes.values(), *self.images.values()}
        return homes.union(
            *(map(Home, self.configurations[s.configuration].tensors, s.addresses) for s in self.sections)
        )
