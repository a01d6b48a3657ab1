"""A graph and its plan as one stage of a program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

from dojoc.analysis.op_classes import lasting_results
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.codegen.allocate import Lifetimes, allocate, lifetimes_of, relocate
from dojoc.mesh.codegen.arena import Arena
from dojoc.mesh.codegen.blocks import lower_graph
from dojoc.mesh.codegen.schedule import schedule
from dojoc.mesh.codegen.storage import Storage
from dojoc.mesh.sharding.dram import dram_layouts
from dojoc.plan.mesh import Plan
from dojort.errors import DoesNotFitError
from dojort.machine.model import Machine
from dojort.machine.units import format_bytes
from dojort.mesh.code import Stage, Total
from dojort.mesh.instructions import Fetch, Shards, Space


class SramOverflowError(DoesNotFitError):
    """The plan's buffers could not be given addresses. A plan made for less SRAM may do."""

    def __init__(self, message: str, excess: int) -> None:
        super().__init__(message)
        self.excess = excess


def emit(
    graph: Graph,
    plan: Plan,
    machine: Machine,
    runs: Sequence[tuple[int, int]],
    totals: Sequence[tuple[int, Value, str]],
    dram_size: int,
) -> Stage:
    """For a `machine` the size of one band. The stage is yet to be given its bands.

    `runs` is its schedule, and `totals` holds the (section, value, combine) of each all-reduce. `dram_size` is the
    target's own `dram.size`, of which a band may have only a share.
    """
    storage = Storage(graph.copies, dram_layouts(graph, plan, machine))
    stored = [constant.value for constant in (*graph.constants, *(state.initial for state in graph.state))]
    images = {value: storage.in_dram(value) for value in stored}
    storage.homes = images | {value: storage.in_dram(value) for value in graph.inputs}
    by_op = lower_graph(graph, plan, machine, storage)
    blocks, firsts = list(chain(*by_op)), list(accumulate(map(len, by_op), initial=0))
    labels = [op.label for op, own in zip(graph.ops, by_op) for _ in own]

    homes = storage.homes
    outliving = lasting_results(graph).union(value for _, value, _ in totals)
    kept = [value for value in graph.producers if value in outliving]
    lasting = [homes[value].buffer for value in (*graph.inputs, *graph.outputs.values(), *kept)]
    lasting += [image.buffer for image in images.values()]
    lasting += [fetch.buffer for fetch in storage.setup if isinstance(fetch, Fetch)]
    fetched = {fetch.buffer for block in blocks for fetch in block.first}
    needed_in = lifetimes_of(blocks, lasting)
    sram, sram_bytes = allocate(_within("sram", needed_in), machine.core.sram, fetched)
    if sram_bytes > machine.core.sram:
        message = _shortfall(labels, storage, _within("sram", needed_in), sram_bytes, machine.core.sram, "core.sram", 1)
        raise SramOverflowError(message, sram_bytes - machine.core.sram)
    arena = Arena(needed_in, sram, machine.core.sram)
    scheduled = schedule(blocks, [firsts[at] for at in graph.sections], arena, machine)
    lifetimes = _within("dram", arena.lifetimes)
    dram, dram_bytes = allocate(lifetimes, machine.dram_addresses)
    if dram_bytes > machine.dram_addresses:
        # The cores of a die each address a share of its one device.
        shares, devices = (machine.die.live, 1) if machine.dram.is_local else (1, machine.dram_devices)
        needed = -(-dram_bytes * shares * dram_size // max(machine.dram.size, 1))
        raise DoesNotFitError(_shortfall(labels, storage, lifetimes, needed, dram_size, "dram.size", devices))
    placed = {buffer: replace(buffer, address=address) for buffer, address in (arena.addresses | dram).items()}
    placed |= {twin: placed[held] for twin, held in scheduled.aliases.items()}

    def home(value: Value) -> Shards:
        return relocate(homes[value], placed)

    changed = [state.value for state in graph.state if state.update != state.value]
    zeroed = {state.value for state in graph.state if not state.persistent}
    return Stage(
        bands=(),
        setup=relocate(tuple(storage.setup), placed),
        sections=relocate(scheduled.sections, placed),
        schedule=tuple(runs),
        inputs={value.name: home(value) for value in graph.inputs},
        outputs={name: home(value) for name, value in graph.outputs.items()},
        images={value.name: relocate(image, placed) for value, image in images.items() if value not in zeroed},
        zeroed=tuple(relocate(image, placed) for value, image in images.items() if value in zeroed),
        state={value.name: home(value) for value in changed if value not in zeroed},
        totals=tuple(Total(section, home(value), combine) for section, value, combine in totals),
        layers=tuple(op.layers or (op.label,) for op in graph.ops),
    )


def _within(space: Space, lifetimes: Lifetimes) -> Lifetimes:
    return {buffer: lifetime for buffer, lifetime in lifetimes.items() if buffer.space == space}


def _shortfall(
    labels: Sequence[str],
    storage: Storage,
    lifetimes: Lifetimes,
    needed: int,
    size: int,
    field: str,
    devices: int,
) -> str:
    changes = [0] * (len(labels) + 3)
    for buffer, (first, last) in lifetimes.items():
        changes[max(first, 0)] += buffer.bytes
        changes[last + 1] -= buffer.bytes
    in_use = list(accumulate(changes))
    peak = in_use.index(max(in_use))
    alive = [buffer for buffer, (first, last) in lifetimes.items() if first <= peak <= last]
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
