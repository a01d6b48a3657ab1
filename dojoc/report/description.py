"""All that a report shows of a program, in terms that suit any kind of machine.

An adaptor builds it from a program. The page, the trace and the CSV read nothing else. Units are SI. Arrays over the
grid are indexed [y, x], at full resolution: the readers bin what is too large.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from dojoc.report.remedies import Remedy
from dojoc.report.sentences import Summary, Topics
from dojort.dtypes import Array


class Kind(IntEnum):
    CORE = 0
    PCU = 1
    PMU = 2
    DEAD = 3


@dataclass(frozen=True)
class Block:
    """The grid is a whole number of these, such as dies, and their borders are drawn."""

    name: str
    columns: int
    rows: int


@dataclass(frozen=True)
class Device:
    """Memory that lies beside the grid and is not one of its nodes."""

    name: str
    is_east: bool
    first_row: int
    rows: int


@dataclass(frozen=True)
class Grid:
    kinds: Array  # Each node's Kind
    blocks: Sequence[Block] = ()  # Smallest first
    devices: Sequence[Device] = ()
    note: str = ""  # For the legend: what the drawing does not show


@dataclass(frozen=True, eq=False)
class Patch:
    """The nodes where `mask` is true, with its corner at (x, y). Patches that are alike should share one mask."""

    mask: Array
    x: int = 0
    y: int = 0


Cells = Sequence[Patch]


@dataclass(frozen=True)
class Region:
    name: str
    cells: Cells
    group: str  # Regions in one group, such as a stage's replicas, share a colour and an entry in the legend.


@dataclass(frozen=True)
class HeatMap:
    name: str
    caption: str
    shares: Array  # From 0 to 1, and NaN where it does not apply


@dataclass(frozen=True)
class Route:
    nodes: Sequence[tuple[int, int]]  # The (x, y) of its ends and corners
    layer: int  # It is drawn when this layer is selected.


@dataclass(frozen=True)
class Scene:
    """One configuration of the grid. A machine that is reconfigured during a step has several."""

    name: str
    regions: Sequence[Region]
    heat_maps: Sequence[HeatMap]
    routes: Sequence[Route] = ()


@dataclass(frozen=True, slots=True)
class Place:
    """When an op is under way, within each run that has this detail."""

    detail: int = 0
    start: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Layer:
    """One op, which may fuse several of the user's layers. Figures are for a step, and for all replicas together."""

    names: Sequence[str]
    where: str  # Such as its stage or section
    work: str  # Such as "product"
    layout: str
    seconds: float
    limit: str
    flops: float
    dram_bytes: float
    noc_bytes: float
    energy_joules: float
    cells: Cells
    scene: int = 0
    lane: int = 0
    span_seconds: float | None = None  # Where ops run side by side, the time over which the roofline spreads its FLOPs
    kind: str = "other"
    phase: str = "forward"  # Empty where the program does not say
    place: Place = Place()


@dataclass(frozen=True, slots=True)
class Slice:
    start: float  # From its run's start
    seconds: float
    layer: int | None
    limit: str
    load: float = 1.0  # The mean share of the track's resource that is in use
    parts: int = 1  # More where neighbours were merged to save space; `layer` and `limit` are then the largest one's


# Slices by track, such as "compute", "network" and "DRAM". On a track they are in order and do not overlap.
# The page writes the layers' names on the first track.
Detail = Mapping[str, Sequence[Slice]]


@dataclass(frozen=True, slots=True)
class Run:
    start: float
    seconds: float
    name: str
    detail: int | None = None  # Its place in the description's `details`; runs that are alike share one
    microbatch: int | None = None
    phase: str = ""  # That of nearly all of its time, if any


@dataclass(frozen=True)
class Curve:
    """From each of the ascending `times` until the next, so many bytes are in use."""

    name: str
    capacity: float
    times: Array
    used: Array
    lasting: float = 0.0  # The part that is held throughout, such as weights


@dataclass(frozen=True)
class Lane:
    """A part of the machine that does one thing at a time, such as a pipeline's stage. Gaps between runs are idle."""

    name: str
    runs: Sequence[Run]  # In order
    memory: Sequence[Curve]

    @property
    def busy_seconds(self) -> float:
        return sum(run.seconds for run in self.runs)


@dataclass(frozen=True)
class Roofline:
    """The peak rates of the part of the machine that one layer may use."""

    peak_flops: float
    dram_rate: float
    noc_rate: float
    caption: str


@dataclass(frozen=True)
class Captions:
    """The words that differ from one kind of machine to another."""

    units: str = "cores"
    slowest: str = "Select one, here or anywhere below, to see its cores."
    timeline: str = (
        "The top rows are the schedule, with each micro-batch's number. In the tracks below them, colour is the limit, "
        "and height is the load on the busiest unit, link or DRAM device."
    )
    memory: str = (
        "The solid part is held throughout: weights, state, inputs and outputs. The allocated figure also counts the "
        "gaps between buffers."
    )


@dataclass(frozen=True)
class Description:
    summary: Summary  # With the keys that docs/cli.md lists
    topics: Topics  # The summary in words
    grid: Grid
    scenes: Sequence[Scene]
    layers: Sequence[Layer]
    lanes: Sequence[Lane]
    details: Sequence[Detail]
    roofline: Roofline
    captions: Captions = Captions()
    slowest_lane: int = 0  # The one that the summary's limits describe
    remedies: Sequence[Remedy] = ()
