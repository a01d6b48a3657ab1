"""The sections of the target file of a mesh or a torus."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from dojort.machine.fields import (
    Bytes,
    Count,
    Cycles,
    Efficiency,
    Grid,
    Hertz,
    Multiplier,
    Overlap,
    Rate,
    Seconds,
    Section,
    Skew,
    Tier,
    Whole,
)

MAX_REPLAY_SIDE = 64

Slice = Annotated[tuple[Count, ...], Field(min_length=2, max_length=3)]


class Core(Section):
    clock: Hertz
    sram: Bytes
    load_width: Bytes
    store_width: Bytes
    vector_lanes: Count
    vector_slots: Count = 1  # Instructions a cycle; a multiply-add takes them all
    vector_efficiency: Efficiency = 1.0
    # Without it, operands are read in any order at no cost.
    transpose_width: Annotated[Bytes | None, BeforeValidator(lambda text: None if text == "free" else text)] = None
    overlap: Overlap = 1.0  # Of the matrix, vector and transpose units
    issue_cycles: Cycles
    instruction_bytes: Annotated[int, Field(ge=0)] = 0  # 0 if instructions have a memory of their own
    code_share: Annotated[float, Field(ge=0, le=1)] = 0.0  # Of the SRAM, for instructions. The others lie in DRAM.
    launch_cycles: Cycles = 0  # Once in each step, before its first instruction
    kernel_cycles: Cycles = 0  # To start a kernel
    fuses_layers: bool = False  # The ops of a norm, or of attention, share one launch.

    @property
    def runs_kernels(self) -> bool:
        """As a GPU does: each op on its own, from DRAM to DRAM, and nothing else while it copies over the links."""
        return self.kernel_cycles > 0


class Matrix(Multiplier):
    rows: Count
    columns: Count
    depth: Count
    units: Count = 1
    # A systolic array holds depth x columns of one operand, loaded in this time, and streams the other's rows past it.
    weight_load_cycles: Count | None = None
    accumulates: bool = False  # An array adds to the sums of its earlier blocks itself. If not, the vector unit does.
    efficiency: Efficiency = 1.0  # Of a lone matmul
    program_efficiency: Efficiency = 1.0  # The share of that which is left in a program of several

    @property
    def sustained(self) -> float:
        return self.efficiency * self.program_efficiency

    @property
    def multiply_adds(self) -> int:
        """What one unit does in a cycle."""
        return self.rows * self.columns * self.depth


class Noc(Section):
    bandwidth: Rate
    port_bandwidth: Rate | None = None
    packet: Bytes
    hop_cycles: Cycles
    setup_cycles: Cycles
    efficiency: Efficiency = 1.0
    # The defaults are those of routers that copy and add whatever passes through them, at no cost.
    multicast_efficiency: Efficiency = 1.0
    reduce_efficiency: Efficiency = 1.0
    relay_latency: Seconds = 0.0  # For each level of a binary tree over the cores that share a message
    lookup_skew: Skew = 1.0
    narrow_sums: bool = False  # Partial sums travel in the type of their result, not in that in which they were summed.
    # Of software that moves messages between devices: to agree on one, and for each chunk that it is cut into
    handshake: Seconds = 0.0
    chunk_latency: Seconds = 0.0

    @property
    def link_rate(self) -> float:
        return self.bandwidth * self.efficiency

    @property
    def port_rate(self) -> float:
        return (self.port_bandwidth or self.bandwidth) * self.efficiency


class Die(Grid):
    shared_edges: bool = False  # Each edge is one link for all the cores along it, instead of an equal link for each


class Tile(Tier):
    topology: Literal["mesh", "torus", "switch"] = "mesh"  # Of its dies
    efficiency: Efficiency | None = None  # Of the links between tiles behind a switch. Default: that of the NoC
    layers: Count = 1  # Dies along a third axis
    block: Count | None = None  # Of a torus: a slice wraps just if its sides are all multiples of this


class System(Section):
    topology: Literal["mesh", "switch"] = (
        "mesh"  # Of its tiles. A switch gives each die a link to its like in the others.
    )
    columns: Count = 1
    rows: Count = 1
    dead: tuple[tuple[StrictInt, StrictInt], ...] = ()  # Dies
    slice: Slice | None = None  # Only so many dies across, down and deep are used (behind a switch, of each tile),
    slice_row: Whole = 0  # from this row of dies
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
    on_host: bool = False  # The machine has none: this is its host's memory, behind the host's link
    efficiency: Efficiency = 1.0
    random_share: Efficiency = 1.0  # Of what it sustains, for rows that are looked up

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
    lane_flits: Whole = 0  # Without them no packet blocks, and links are shared as in a program.
    link_efficiency: Efficiency = 1.0
    sram_width: Bytes | None = None
    launcher: tuple[StrictInt, StrictInt] | None = None
    write_cycles: Cycles = 0
    multicast_cycles: Cycles = 0

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        for x, y in (node for group in self.dram for node in group):
            if not (0 <= x < self.columns and 0 <= y < self.rows):
                raise ValueError(f"replay.dram names [{x}, {y}], outside {self.columns} columns and {self.rows} rows")
        return self
