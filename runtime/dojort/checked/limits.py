"""Whether a program is small enough to run core by core, decided before any of it runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from dojort.checked.bursts import BURST_PACKETS, LEAST_BURSTS
from dojort.checked.routes import mesh_shape
from dojort.errors import DojocError
from dojort.machine.model import Machine
from dojort.machine.units import format_bytes
from dojort.mesh.code import Code, Stage
from dojort.mesh.instructions import (
    Compute,
    Exchange,
    Fetch,
    Instruction,
    Loop,
    Ready,
    Space,
    Store,
    Wait,
    buffers,
    walk,
)

MAX_CORES = 10_000
MAX_EVENTS = 40_000_000  # A few minutes
MAX_BYTES = 4 * 2**30
MAX_ELEMENTS = 2**27  # Of one tensor: transfers list the elements that they move.

# What these cost the host, counted in bursts crossing a link
_COMPUTE_EVENTS, _MESSAGE_EVENTS, _ELEMENT_EVENTS = 30, 20, 1 / 500


def used_bytes(stage: Stage) -> dict[Space, int]:
    """The end of the highest buffer in each memory."""
    homes = (*stage.inputs.values(), *stage.outputs.values(), *stage.images.values(), *stage.zeroed)
    touched = [buffer for each in walk((*stage.setup, *stage.instructions)) for buffer in buffers(each)]
    used: dict[Space, int] = {"sram": 0, "dram": 0}
    for buffer in (*touched, *(home.buffer for home in homes)):
        used[buffer.space] = max(used[buffer.space], buffer.address + buffer.bytes)
    return used


def too_large(excess: str, remedy: str = "Compile for a smaller machine (--slice), model or batch") -> DojocError:
    return DojocError(f"the program is too large for --checked: {excess}. {remedy}, or run it without --checked.")


def require_small(code: Code, has_values: bool) -> None:
    cores = [prod(mesh_shape(stage.regions[0], code.machine)) for stage in code.stages]
    if (total := code.replicas * sum(cores)) > MAX_CORES:
        raise too_large(f"it has {total:,} cores, and the limit is {MAX_CORES:,}")
    if (events := estimated_events(code)) > MAX_EVENTS:
        raise too_large(f"it would take about {events:.1e} events, and the limit is {MAX_EVENTS:.0e}")
    instructions = (each for stage in code.stages for each in walk((*stage.setup, *stage.instructions)))
    transfers = (each for each in instructions if isinstance(each, Fetch | Store))
    homes = [each.source if isinstance(each, Fetch) else each.target for each in transfers]
    if (elements := max((prod(home.layout.sizes) for home in homes), default=0)) > MAX_ELEMENTS:
        raise too_large(f"it has a tensor of {elements:,} elements, and the limit is {MAX_ELEMENTS:,}")
    size = 0
    for count, used in zip(cores, map(used_bytes, code.stages)) if has_values else ():
        size += code.replicas * (count * used["sram"] + (count if code.machine.dram.is_local else 1) * used["dram"])
    if size > MAX_BYTES:
        excess = f"its memories hold {format_bytes(size)}, and the limit is {format_bytes(MAX_BYTES)}"
        raise too_large(excess, "Check it without --inputs")


def estimated_events(code: Code) -> float:
    total = 0.0
    for stage in code.stages:
        shape = mesh_shape(stage.regions[0], code.machine)
        sections = [(stage.setup, 1), *((section, stage.runs[at]) for at, section in enumerate(stage.unrolled))]
        for section, runs in sections:
            for instruction, trips in _with_trips(section, runs):
                total += trips * (prod(shape) + _events(instruction, code.machine, shape))
    return code.replicas * total


def _with_trips(instructions: Sequence[Instruction], trips: int) -> Iterator[tuple[Instruction, int]]:
    for each in instructions:
        yield from _with_trips(each.body, trips * each.trips) if isinstance(each, Loop) else [(each, trips)]


def _events(each: Instruction, machine: Machine, shape: tuple[int, int]) -> float:
    if isinstance(each, Wait | Ready | Loop):
        return 0
    if isinstance(each, Exchange):
        size = prod(each.whole_and_shard[0].layout.sizes) * each.home.buffer.dtype.bytes
        return (each.is_collective or each.action == "send") * size / machine.noc.packet / BURST_PACKETS * sum(shape)
    workers = prod(axis.count for axis in each.split.axes)
    if isinstance(each, Compute):
        return workers * _COMPUTE_EVENTS
    home, access, indices = each.target if isinstance(each, Store) else each.source, each.access, each.indices
    factors = access.factors.union(*(view.access.factors for view in indices))
    tiles = prod(axis.count for axis in each.split.axes if axis.factor in factors)
    owners = prod(axis.count for axis in home.layout.axes)
    elements = prod(each.buffer.shape)
    # A tile meets at least as many blocks as it could fill, and along each dimension as many as it spans.
    spans = dict.fromkeys(range(len(home.layout.sizes)), 1)
    for index in access.indexes:
        first, last = index.bounds(each.split.tile)
        reach = last - first + 1 if index.lookup is None else index.length(home.layout.sizes)
        for dim in reversed(index.dims):
            spans[dim] = -(-min(reach, home.layout.sizes[dim]) // max(home.layout.tile[dim], 1))
            reach = -(-reach // max(home.layout.sizes[dim], 1))
    messages = min(prod(spans.values()), owners, elements)
    packets = elements * each.buffer.dtype.bytes / machine.noc.packet
    is_at_edge = home.buffer.space == "dram" and not machine.dram.is_local
    fine = shape[0] * machine.dram_sides if is_at_edge else LEAST_BURSTS * min(owners / tiles, 1)
    bursts = max(messages, min(packets, fine), packets / BURST_PACKETS)
    hops = sum(shape) / 2 if is_at_edge else sum(each.split.extent(side) for side in ("y", "x")) / 3
    at_worker = messages + 2 * bursts + _MESSAGE_EVENTS + elements * _ELEMENT_EVENTS
    return tiles * (messages * _MESSAGE_EVENTS + bursts * hops) + workers * at_worker
