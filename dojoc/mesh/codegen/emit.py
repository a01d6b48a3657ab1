"""A graph and its plan as one stage of a program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from dojoc.analysis.allocation import Lifetime, allocate
from dojoc.analysis.op_classes import lasting_results
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.codegen.arena import Arena
from dojoc.mesh.codegen.exchanges import with_exchanges
from dojoc.mesh.codegen.listing import Listing
from dojoc.mesh.codegen.schedule import schedule
from dojoc.mesh.codegen.storage import Storage
from dojoc.mesh.codegen.tasks import Task, tasks_of
from dojoc.mesh.sharding.dram import dram_layouts
from dojoc.plan.crossing import Crossing
from dojoc.plan.mesh import Plan
from dojort.errors import DoesNotFitError
from dojort.machine.model import Machine
from dojort.machine.units import format_bytes
from dojort.mesh.code import Stage
from dojort.mesh.instructions import Fetch, Shards, Space, code_bytes, without_idle_waits
from dojort.mesh.turns import Substitution


class SramOverflowError(DoesNotFitError):
    """The plan's buffers could not be given addresses. A plan made for less SRAM may do."""

    def __init__(self, message: str, excess: int) -> None:
        super().__init__(message)
        self.excess = excess


class Planned(NamedTuple):
    """What a plan asks for, in order, before anything has instructions or addresses."""

    tasks: list[Task]
    storage: Storage


def planned_tasks(
    graph: Graph, plan: Plan, machine: Machine, runs: Sequence[tuple[int, int]], crossings: Sequence[Crossing]
) -> Planned:
    storage = Storage(graph.copies, dram_layouts(graph, plan, machine))
    stored = [constant.value for constant in (*graph.constants, *(state.initial for state in graph.state))]
    storage.images = {value: storage.in_dram(value) for value in stored}
    storage.homes = storage.images | {value: storage.in_dram(value) for value in graph.inputs}
    tasks = tasks_of(graph, plan, machine, storage)
    return Planned(with_exchanges(tasks, crossings, storage.homes, graph.sections, runs), storage)


def emit(
    graph: Graph,
    planned: Planned,
    machine: Machine,
    runs: Sequence[tuple[int, int]],
    crossings: Sequence[Crossing],
    dram_size: int,
) -> Stage:
    """A stage's code, for a `machine` the size of one region. Its regions are assigned later.

    `runs` is its schedule. `dram_size` is the target's own `dram.size`, of which a region may have only a share.
    """
    tasks, storage = planned.tasks, planned.storage.copy()
    homes, images = storage.homes, storage.images
    brief = {value for each in crossings if each.is_brief for value in _passing(each, graph)}
    kept = lasting_results(graph).union(each.value for each in crossings)
    given = (*graph.inputs, *graph.outputs.values(), *(value for value in graph.producers if value in kept))
    lasting = [home.buffer.address for home in (*(homes[v] for v in given if v not in brief), *images.values())]
    lasting += [fetch.buffer.address for fetch in storage.setup if isinstance(fetch, Fetch)]
    listing = Listing(tasks, graph.sections, storage, lasting, machine)
    sizes = {buffer: storage.buffers[buffer].bytes for buffer in listing.lifetimes}

    def within(space: Space, lifetimes: Mapping[int, Lifetime]) -> dict[int, Lifetime]:
        return {buffer: lifetime for buffer, lifetime in lifetimes.items() if storage.buffers[buffer].space == space}

    fetched = {fetch.buffer.address for block in listing.blocks for fetch in block.first}
    in_sram = within("sram", listing.lifetimes)
    sram, sram_bytes = allocate(in_sram, sizes, machine.core.sram, fetched, listing.ties)
    if sram_bytes > machine.core.sram:
        message = _shortfall(listing.labels, storage, in_sram, sram_bytes, machine.core.sram, "core.sram", 1)
        raise SramOverflowError(message, sram_bytes - machine.core.sram)
    # Instructions get their room before early fetches do.
    code = code_bytes([each for b in listing.blocks for each in (*b.first, *b.main)], machine.core.instruction_bytes)
    for_data = max(machine.core.sram - min(code, int(machine.core.code_share * machine.core.sram)), sram_bytes)
    arena = Arena(listing.lifetimes, sizes, sram, for_data, listing.ties)
    scheduled = schedule(listing.blocks, listing.cuts, listing.bodies, listing.written_like, arena, machine)

    in_dram = within("dram", arena.lifetimes)
    dram, dram_bytes = allocate(in_dram, sizes, machine.dram_addresses, ties=listing.ties)
    if dram_bytes > machine.dram_addresses:
        # The cores of a die each address a share of its one device.
        shares, devices = (machine.die.live, 1) if machine.dram.is_local else (1, machine.dram_devices)
        needed = -(-dram_bytes * shares * dram_size // max(machine.dram.size, 1))
        raise DoesNotFitError(_shortfall(listing.labels, storage, in_dram, needed, dram_size, "dram.size", devices))
    addresses = arena.addresses | dram
    addresses |= {twin: addresses[held] for twin, held in (scheduled.aliases | listing.aliases).items()}
    placed = {serial: storage.buffers[serial].at(address) for serial, address in addresses.items()}
    relocation = Substitution(lambda buffer: placed[buffer.address])

    def home(value: Value) -> Shards:
        return relocation.shards(homes[value])

    changed = [state.value for state in graph.state if state.update != state.value]
    zeroed = {state.value for state in graph.state if not state.persistent}
    return Stage(
        regions=(),
        setup=tuple(map(relocation.instruction, storage.setup)),
        sections=tuple(map(without_idle_waits, listing.sections(scheduled, relocation, addresses))),
        schedule=tuple(runs),
        inputs={value.name: home(value) for value in graph.inputs if value not in brief},
        outputs={name: home(value) for name, value in graph.outputs.items() if value not in brief},
        images={value.name: relocation.shards(image) for value, image in images.items() if value not in zeroed},
        zeroed=tuple(relocation.shards(image) for value, image in images.items() if value in zeroed),
        state={value.name: home(value) for value in changed if value not in zeroed},
        layers=tuple(op.layers or (op.label,) for op in graph.ops),
    )


def _passing(brief: Crossing, graph: Graph) -> Iterator[Value]:
    """Its whole tensor, and a scattered shard that is added to its sum in the section that made it."""
    yield brief.whole
    if brief.action == "reducescatter" and brief.result:
        readers = {graph.section_of[op.result] for op in graph.consumers[brief.result]}
        if readers == {graph.section_of[brief.value]}:
            yield brief.result


def _shortfall(
    labels: Sequence[str],
    storage: Storage,
    lifetimes: Mapping[int, Lifetime],
    needed: int,
    size: int,
    field: str,
    devices: int,
) -> str:
    changes = [0] * (len(labels) + 3)
    for serial, (first, last) in lifetimes.items():
        buffer = storage.buffers[serial]
        changes[max(first, 0)] += buffer.bytes
        changes[last + 1] -= buffer.bytes
    in_use = list(accumulate(changes))
    peak = in_use.index(max(in_use))
    alive = [storage.buffers[serial] for serial, (first, last) in lifetimes.items() if first <= peak <= last]
    largest = sorted(alive, key=lambda buffer: -buffer.bytes)[:3]
    listed = ", ".join(
        f"{storage.names[b.address]} {b.dtype}{list(b.shape)} ({format_bytes(b.bytes)})" for b in largest
    )
    where = f"at the op {labels[peak]!r} " if labels else ""
    return (
        f"the model does not fit: {where}it needs {format_bytes(needed)}, and {field} is "
        f"{f'{devices} x ' * (devices > 1)}{format_bytes(size)}: {format_bytes(needed - size * devices)} short. "
        f"The largest tensors: {listed}. Raise it with --set {field}={-(-needed // devices)} or more, "
        "or use a larger target, a smaller batch or --precision bf16."
    )
