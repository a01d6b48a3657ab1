"""A reconfigurable dataflow machine: sockets, of tiles, of PCUs and PMUs in a checkerboard. See docs/rdu.md."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

from dojort.dtypes import DType
from dojort.kernel.body import Step
from dojort.machine.cautious import Uncertain
from dojort.machine.costs import Area, Idle, Parts, Price
from dojort.machine.fields import (
    Bytes,
    Count,
    Cycles,
    Efficiency,
    Energy,
    Grid,
    Hertz,
    Multiplier,
    Overlap,
    Rate,
    Seconds,
    Section,
    Skew,
)

MAX_SOCKETS = 1024
MAX_UNITS_IN_A_SOCKET = 2**15

TAIL_FUNCTIONS = frozenset(
    "div pow sqrt exp expm1 log log1p sigmoid tanh erf sin cos tan asin acos atan sinh cosh asinh acosh atanh".split()  # noqa: SIM905
)


def runs_in_the_tail(step: Step) -> bool:
    return step.fn in TAIL_FUNCTIONS and step.dtype.is_float and step.dtype.bytes <= 4


class Core(Section):
    clock: Hertz
    sram: Bytes  # Of one PMU


class Pcu(Multiplier):
    """`lanes` x `stages` of 32-bit units: a SIMD pipeline, or an output-stationary systolic array."""

    lanes: Count
    stages: Count
    tail_lanes: Count
    issue_cycles: Cycles
    configuration: int = Field(0, ge=0)  # Bytes for each unit, with its share of a PMU's and of their switches'
    efficiency: Efficiency = 1.0
    overlap: Overlap = 1.0  # Of the tail with the stages
    sum_cycles: Cycles = 0  # For each level of a binary tree over the PCUs that share a sum

    def products(self, dtype: DType) -> float:
        """That one unit adds up in a cycle: two of its formats, at a rate of 1."""
        return 2 * self.rate(dtype) or 4 / max(dtype.bytes, 4)


class Pmu(Section):
    banks: Count
    bandwidth: Rate
    lookup_skew: Skew = 1.0
    remote_share: float = Field(0.0, ge=0, le=1)  # Of what only one PCU reads, that does not lie in the PMUs beside it

    @property
    def row_bytes(self) -> int:
        return 4 * self.banks


class Noc(Section):
    bandwidth: Rate
    hop_cycles: Cycles
    efficiency: Efficiency = 1.0

    @property
    def link_rate(self) -> float:
        return self.bandwidth * self.efficiency


class Socket(Section):
    columns: Count  # Of tiles
    rows: Count
    reconfiguration: Seconds
    launch_latency: Seconds = 0.0  # Its last part, which loads the arguments and starts the units
    bandwidth: Rate  # To all other sockets together, in each direction
    latency: Seconds

    def start_seconds(self, sections: int) -> float:
        """Before each section of a program of so many. An only one stays configured, and is just launched."""
        return self.reconfiguration if sections > 1 else min(self.launch_latency, self.reconfiguration)


class System(Section):
    slice: tuple[Count, Count] | None = None  # Only so many of each socket's tiles are used, across and down


class Memory(Section):
    """Of one socket."""

    size: Bytes
    bandwidth: Rate
    random_share: float = Field(gt=0, le=1)  # Of the bandwidth, for rows that are looked up
    latency: Seconds
    efficiency: Efficiency = 1.0
    burst: Bytes = 1  # The least that it reads or writes at one address


class Rdu(Uncertain):
    format: Literal[1] = 1
    kind: Literal["rdu"] = "rdu"
    name: str
    description: str = ""
    caveat: str = ""
    sockets: Count = Field(1, le=MAX_SOCKETS)
    core: Core
    pcu: Pcu
    pmu: Pmu
    noc: Noc
    die: Grid  # One tile. A unit is a PCU where x + y is even, and a PMU elsewhere.
    socket: Socket
    system: System = System()
    dram: Memory
    hbm: Memory | None = None
    energy: Energy
    area: Area | None = None
    idle: Idle | None = None
    price: Price | None = None

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        (columns, rows), socket = self.tiles, self.socket
        if columns > socket.columns or rows > socket.rows:
            raise ValueError(f"the slice {columns}x{rows} is larger than its {socket.columns}x{socket.rows} tiles")
        if (units := columns * rows * self.die.columns * self.die.rows) > MAX_UNITS_IN_A_SOCKET:
            raise ValueError(f"its {units:,} units in a socket are more than the limit of {MAX_UNITS_IN_A_SOCKET:,}")
        if not 0 < self.tile_pcus < self.die.live:
            raise ValueError("a tile needs a live PCU and a live PMU; change die.columns, die.rows or die.dead")
        if self.core.sram < self.pmu.row_bytes:
            raise ValueError(f"core.sram is less than one word in each of the {self.pmu.banks} pmu.banks")
        return self

    @property
    def tiles(self) -> tuple[int, int]:
        """In use in each socket, across and down."""
        return self.system.slice or (self.socket.columns, self.socket.rows)

    @property
    def tile_pcus(self) -> int:
        return int((self.die.live_cores().sum(axis=1) % 2 == 0).sum())

    @property
    def cores(self) -> int:
        """Live PCUs."""
        return self.sockets * self.tiles[0] * self.tiles[1] * self.tile_pcus

    @property
    def sram_total(self) -> int:
        return self.sockets * self.tiles[0] * self.tiles[1] * (self.die.live - self.tile_pcus) * self.core.sram

    @property
    def memories(self) -> dict[Literal["hbm", "ddr"], Memory]:
        """Nearest first."""
        return {"hbm": self.hbm, "ddr": self.dram} if self.hbm else {"ddr": self.dram}

    @property
    def dram_bytes(self) -> int:
        return self.sockets * sum(memory.size for memory in self.memories.values())

    @property
    def dram_rate(self) -> float:
        return self.sockets * sum(memory.bandwidth for memory in self.memories.values())

    @property
    def parts(self) -> Parts:
        """A socket counts as a die, and a PCU with its PMU as a core."""
        pairs = self.sockets * self.tiles[0] * self.tiles[1] * self.die.columns * self.die.rows / 2
        return Parts(
            die=self.sockets,
            core=pairs,
            sram_mib=pairs * self.core.sram / 2**20,
            port_byte=pairs * self.pmu.bandwidth / self.core.clock,
            multiply_add=pairs * self.pcu.lanes * self.pcu.stages,
            vector_lane=pairs * self.pcu.tail_lanes,
            noc_gb_s=2 * pairs * self.noc.bandwidth / 1e9,
            edge_gb_s=self.sockets * self.socket.bandwidth / 1e9,
            dram_gb=self.dram_bytes / 1e9,
            dram_gb_s=self.dram_rate / 1e9,
        )

    def peak_flops(self, dtype: DType) -> float:
        return 2 * self.pcu.lanes * self.pcu.stages * self.pcu.products(dtype) * self.core.clock * self.cores
