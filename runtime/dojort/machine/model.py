"""The machine: a grid of tiles, of dies, of cores, with DRAM along its edges or on each die. See docs/targets.md."""

from __future__ import annotations

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from dojort.dtypes import Array, DType
from dojort.machine.units import not_boolean, parse_quantity

MAX_CORES = 2**24
MAX_DIE_SIDE = 1024
MAX_REPLAY_SIDE = 64

Bytes = Annotated[int, BeforeValidator(lambda text: round(parse_quantity(text, "size"))), Field(gt=0, lt=2**62)]
Rate = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "rate")), Field(ge=1)]
Hertz = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "frequency")), Field(ge=1)]
Seconds = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "time")), Field(ge=0)]
Joules = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "energy")), Field(ge=0)]
Watts = Annotated[float, BeforeValidator(lambda text: parse_quantity(text, "power")), Field(ge=0)]
Count = Annotated[int, BeforeValidator(not_boolean), Field(gt=0, lt=2**31)]
Cycles = Annotated[int, BeforeValidator(not_boolean), Field(ge=0, lt=2**31)]
Efficiency = Annotated[float, Field(ge=0.001, le=1)]  # The share of a unit's peak that it sustains


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Core(Section):
    clock: Hertz
    sram: Bytes
    load_width: Bytes
    store_width: Bytes
    vector_lanes: Count
    vector_slots: Count = 1  # Instructions a cycle; a multiply-add takes them all
    transpose_width: Bytes | None = None  # Without it, operands are read in any order at no cost
    issue_cycles: Cycles
    launch_cycles: Cycles = 0  # Once in each step, before its first instruction


class Matrix(Section):
    rows: Count
    columns: Count
    depth: Count
    formats: tuple[DType, ...]
    units: Count = 1
    # A systolic array holds depth x columns of one operand, loaded in this time, and streams the other's rows past it.
    weight_load_cycles: Count | None = None
    efficiency: Efficiency = 1.0

    @property
    def multiply_adds(self) -> int:
        """Of one unit in a cycle."""
        return self.rows * self.columns * self.depth


class Noc(Section):
    bandwidth: Rate
    port_bandwidth: Rate | None = None
    packet: Bytes
    hop_cycles: Cycles
    setup_cycles: Cycles
    efficiency: Efficiency = 1.0

    @property
    def link_rate(self) -> float:
        return self.bandwidth * self.efficiency

    @property
    def port_rate(self) -> float:
        return (self.port_bandwidth or self.bandwidth) * self.efficiency


class Tier(Section):
    """A rectangle of units, and what one die edge gets when it crosses this rectangle's border."""

    columns: Count
    rows: Count
    edge_bandwidth: Rate
    edge_latency: Seconds


class Grid(Tier):
    """Of cores, some of them dead."""

    dead: tuple[tuple[StrictInt, StrictInt], ...] = ()

    @model_validator(mode="after")
    def _check_cores(self) -> Self:
        if max(self.columns, self.rows) > MAX_DIE_SIDE:
            raise ValueError(f"die.columns and die.rows are limited to {MAX_DIE_SIDE}")
        for x, y in self.dead:
            if not (0 <= x < self.columns and 0 <= y < self.rows):
                raise ValueError(f"die.dead names [{x}, {y}], outside {self.columns} columns and {self.rows} rows")
        if self.live == 0:
            raise ValueError("die.dead leaves no live core")
        return self

    @property
    def live(self) -> int:
        return self.columns * self.rows - len(set(self.dead))

    def live_cores(self) -> Array:
        """(x, y) of each live core, row by row."""
        alive = np.ones((self.rows, self.columns), bool)
        x, y = np.array(self.dead, int).reshape(-1, 2).T
        alive[y, x] = False
        return np.argwhere(alive)[:, ::-1]


class Die(Grid):
    shared_edges: bool = False  # Each edge is one link for all the cores along it, instead of an equal link for each


class System(Section):
    columns: Count = 1
    rows: Count = 1
    dead: tuple[tuple[StrictInt, StrictInt], ...] = ()  # Dies
    slice: tuple[Count, Count] | None = None  # Only so many dies across and down are used,
    slice_row: Cycles = 0  # from this row of dies
    wrap: bool = False  # Opposite sides are joined in a torus


class Dram(Section):
    """One device.

    At the `edge`, each row of dies has `devices` of them at its west end, and with two `sides` as many at its east end;
    tensors are striped over them all. On each `die`, every live core has an equal share of the size and the bandwidth
    as its own.
    """

    size: Bytes
    bandwidth: Rate
    link_bandwidth: Rate | None = None
    latency: Seconds
    sides: Annotated[Count, Field(le=2)] = 1
    place: Literal["edge", "die"] = "edge"
    devices: Count = 1
    efficiency: Efficiency = 1.0

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        if self.is_local and self.devices > 1:
            raise ValueError('dram.devices needs dram.place = "edge"; describe all the DRAM of a die as one device')
        return self

    @property
    def is_local(self) -> bool:
        return self.place == "die"

    @property
    def link_rate(self) -> float:
        return self.link_bandwidth or self.bandwidth

    @property
    def rate(self) -> float:
        """What the device itself sustains."""
        return self.bandwidth * self.efficiency


class Ethernet(Section):
    """A shortcut from each DRAM device to any other."""

    bandwidth: Rate
    latency: Seconds


class Replay(Section):
    """What `dojoc replay` needs beyond the rates: the torus of routers in which a trace's coordinates lie."""

    columns: Annotated[Count, Field(le=MAX_REPLAY_SIDE)]
    rows: Annotated[Count, Field(le=MAX_REPLAY_SIDE)]
    dram: tuple[tuple[tuple[StrictInt, StrictInt], ...], ...]  # Groups of nodes, which share out the devices
    largest_packet: Bytes
    issue_gap: Cycles
    lanes: Count = 1
    multicast_cycles: Cycles = 0

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        for x, y in (node for group in self.dram for node in group):
            if not (0 <= x < self.columns and 0 <= y < self.rows):
                raise ValueError(f"replay.dram names [{x}, {y}], outside {self.columns} columns and {self.rows} rows")
        return self


class Energy(Section):
    matrix_flop: Joules
    vector_op: Joules
    sram_byte: Joules
    link_byte: Joules
    dram_byte: Joules
    core_idle: Watts


def _scaled(section: Section, share: float, *fields: str) -> Section:
    values = {field: getattr(section, field) for field in fields if getattr(section, field)}
    return section.model_copy(update={field: type(value)(value * share) for field, value in values.items()})


class Machine(Section):
    format: Literal[1] = 1
    name: str
    description: str = ""
    caveat: str = ""
    core: Core
    matrix: Matrix
    noc: Noc
    die: Die
    tile: Tier
    system: System = System()
    dram: Dram
    ethernet: Ethernet | None = None
    replay: Replay | None = None
    energy: Energy

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        columns, rows = self._all_dies
        if self.cores > MAX_CORES:
            raise ValueError(f"its {self.cores:,} cores are more than the limit of {MAX_CORES:,}")
        if self.die_columns > columns or self.system.slice_row + self.die_rows > rows:
            raise ValueError(f"the slice {self.die_columns}x{self.die_rows} is larger than its {columns}x{rows} dies")
        for x, y in self.system.dead:
            if not (0 <= x < columns and 0 <= y < rows):
                raise ValueError(f"system.dead names [{x}, {y}], outside its {columns}x{rows} dies")
        if not self.whole_die_rows:
            raise ValueError("system.dead leaves no whole row of dies")
        if self.system.wrap and not self.dram.is_local:
            raise ValueError('system.wrap joins the edges at which the DRAM lies; set dram.place = "die"')
        return self

    @property
    def _all_dies(self) -> tuple[int, int]:
        return self.system.columns * self.tile.columns, self.system.rows * self.tile.rows

    @property
    def die_columns(self) -> int:
        return (self.system.slice or self._all_dies)[0]

    @property
    def die_rows(self) -> int:
        return (self.system.slice or self._all_dies)[1]

    @property
    def tile_edges(self) -> tuple[bool, ...]:
        """Between each two rows of dies, whether a tile ends there."""
        return tuple((self.system.slice_row + row) % self.tile.rows == 0 for row in range(1, self.die_rows))

    @property
    def dead_dies(self) -> set[tuple[int, int]]:
        """Within the slice, and counted from its corner."""
        moved = {(x, y - self.system.slice_row) for x, y in self.system.dead}
        return {(x, y) for x, y in moved if x < self.die_columns and 0 <= y < self.die_rows}

    @property
    def whole_die_rows(self) -> list[int]:
        broken = {y for _, y in self.dead_dies}
        return [row for row in range(self.die_rows) if row not in broken]

    @property
    def cores(self) -> int:
        return self.die.live * (self.die_columns * self.die_rows - len(self.dead_dies))

    @property
    def wraps(self) -> tuple[bool, bool]:
        """Down and across. A slice is a ring only where it spans the machine."""
        columns, rows = self._all_dies
        return self.system.wrap and self.die_rows == rows > 1, self.system.wrap and self.die_columns == columns > 1

    @property
    def dram_sides(self) -> int:
        """A slice reaches the east edge only if it is as wide as the machine."""
        return self.dram.sides if self.die_columns == self._all_dies[0] else 1

    @property
    def dram_devices(self) -> int:
        if self.dram.is_local:
            return self.cores // self.die.live
        return self.die_rows * self.dram_sides * self.dram.devices

    @property
    def dram_bytes(self) -> int:
        return self.dram.size * self.dram_devices

    @property
    def dram_addresses(self) -> int:
        """The bytes that a program addresses: all of the DRAM, or each core's own share."""
        return self.dram.size // self.die.live if self.dram.is_local else self.dram_bytes

    @property
    def dram_rate(self) -> float:
        return min(self.dram.rate, self.dram.link_rate) * self.dram_devices

    def band(self, first_row: int, rows: int) -> Machine:
        """So many rows of cores, at full width, as a machine: whole rows of dies, or a part of one row.

        A part of a die gets that share of the links along the die's side, and of the DRAM behind them.
        """
        die, dram = self.die, self.dram
        die_row, within = divmod(first_row, die.rows)
        assert within + rows <= die.rows or (within == 0 and rows % die.rows == 0)
        dies = {"slice": (self.die_columns, -(-rows // die.rows)), "slice_row": self.system.slice_row + die_row}
        changes: dict[str, Section] = {"system": self.system.model_copy(update=dies)}
        if rows < die.rows:
            dead = tuple((x, y - within) for x, y in die.dead if within <= y < within + rows)
            changes |= {
                "die": _scaled(die, rows / die.rows, "edge_bandwidth").model_copy(update={"rows": rows, "dead": dead}),
                "tile": _scaled(self.tile, rows / die.rows, "edge_bandwidth"),
                "dram": _scaled(dram, rows / die.rows, "size", "bandwidth", "link_bandwidth"),
            }
        return self.model_copy(update=changes)

    @property
    def launch_seconds(self) -> float:
        return self.core.launch_cycles / self.core.clock

    def lanes(self, dtype: DType) -> float:
        """Lanes are 32 bits wide."""
        return self.core.vector_lanes * 4 / max(dtype.bytes, 4)

    def peak_flops(self, dtype: DType) -> float:
        """Of all cores, multiplying operands of `dtype`."""
        matrix = self.matrix.units * self.matrix.multiply_adds if dtype in self.matrix.formats else 0
        return 2 * max(matrix, self.lanes(dtype)) * self.core.clock * self.cores
