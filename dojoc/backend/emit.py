"""A graph and its plan as one stage of a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from dojoc.backend.allocate import allocate, relocate
from dojoc.backend.lower import lower_op
from dojoc.backend.schedule import Schedule, schedule
from dojoc.backend.storage import Storage
from dojoc.ir.graph import Graph, Value
from dojoc.plan.dram import dram_layouts
from dojoc.plan.kinds import lasting_results
from dojoc.plan.layout import result_layout, sharded_layout, split_of
from dojoc.plan.plan import Plan
from dojoc.plan.profile import Profile
from dojort.errors import DoesNotFitError
from dojort.machine.model import Machine
from dojort.machine.units import format_bytes
from dojort.program.code import Stage, Total
from dojort.program.instructions import Buffer, Fetch, Shards, Space

# The shares of SRAM that scheduling may fill, tried in turn: gaps between buffers take some of the rest.
_FILLS = (0.97, 0.85, 0.6, 0.0)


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
    profiles = [Profile(op) for op in graph.ops]
    for profile in sorted(profiles, key=lambda profile: prod(profile.op.sizes)) if plan.sram_inputs else ():
        _place_sram_inputs(profile, plan, storage)
    changed = {state.update: state.value for state in graph.state if state.update != state.value}
    for origin, profile in enumerate(profiles):
        _place_result(profile, plan, storage, changed.get(profile.op.result), origin)
    blocks = [lower_op(p, plan.ops[p.op.result.name], storage, origin) for origin, p in enumerate(profiles)]

    homes = storage.homes
    outliving = lasting_results(graph).union(value for _, value, _ in totals)
    kept = [value for value in graph.producers if value in outliving]
    lasting = [homes[value].buffer for value in (*graph.inputs, *graph.outputs.values(), *kept)]
    lasting += [image.buffer for image in images.values()]
    lasting += [fetch.buffer for fetch in storage.setup if isinstance(fetch, Fetch)]
    for fill in _FILLS:
        scheduled = schedule(blocks, graph.sections, lasting, fill * machine.core.sram)
        sram, sram_bytes = allocate(_within("sram", scheduled), machine.core.sram)
        if sram_bytes <= machine.core.sram:
            break
    else:
        message = _shortfall(graph, storage, _within("sram", scheduled), sram_bytes, machine.core.sram, "core.sram", 1)
        raise SramOverflowError(message, sram_bytes - machine.core.sram)
    dram, dram_bytes = allocate(_within("dram", scheduled), machine.dram_addresses)
    if dram_bytes > machine.dram_addresses:
        lifetimes = _within("dram", scheduled)
        # The cores of a die each address a share of its one device.
        shares, devices = (machine.die.live, 1) if machine.dram.is_local else (1, machine.dram_devices)
        needed = -(-dram_bytes * shares * dram_size // max(machine.dram.size, 1))
        raise DoesNotFitError(_shortfall(graph, storage, lifetimes, needed, dram_size, "dram.size", devices))
    placed = {buffer: replace(buffer, address=address) for buffer, address in (sram | dram).items()}
    placed |= {twin: placed[held] for twin, held in scheduled.aliases.items()}

    def home(value: Value) -> Shards:
        return relocate(homes[value], placed)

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
        state={value.name: home(value) for value in changed.values() if value not in zeroed},
        totals=tuple(Total(section, home(value), combine) for section, value, combine in totals),
        layers=tuple(op.layers or (op.label,) for op in graph.ops),
    )


def _place_sram_inputs(profile: Profile, plan: Plan, storage: Storage) -> None:
    """Once, among the op's cores. The heaviest reader comes last, and so decides."""
    split = split_of(profile, plan.ops[profile.op.result.name].tiling)
    for operand in profile.op.operands:
        if operand.value.name in plan.sram_inputs:
            storage.homes[operand.value] = storage.in_sram(operand.value, sharded_layout(operand, split))


def _place_result(profile: Profile, plan: Plan, storage: Storage, replaced: Value | None, origin: int) -> None:
    """An update shares the home of the state that it has `replaced`."""
    result = profile.op.result
    decided = plan.ops[result.name]
    if decided.home == "dram":
        storage.homes[result] = storage.homes[replaced] if replaced else storage.in_dram(result)
        return
    layout = result_layout(result.shape, split_of(profile, decided.tiling))
    if replaced:
        storage.homes[replaced] = storage.preload_shards(storage.homes[replaced], layout, origin)
    storage.homes[result] = storage.homes[replaced] if replaced else storage.in_sram(result, layout)


def _within(space: Space, scheduled: Schedule) -> dict[Buffer, tuple[int, int]]:
    return {buffer: lifetime for buffer, lifetime in scheduled.lifetimes.items() if buffer.space == space}


def _shortfall(
    graph: Graph,
    storage: Storage,
    lifetimes: Mapping[Buffer, tuple[int, int]],
    needed: int,
    size: int,
    field: str,
    devices: int,
) -> str:
    changes = [0] * (len(graph.ops) + 3)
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
    where = f"at the op {graph.ops[peak].label!r} " if graph.ops else ""
    return (
        f"the model does not fit: {where}it needs {format_bytes(needed)}, and {field} is "
        f"{f'{devices} x ' * (devices > 1)}{format_bytes(size)}: {format_bytes(needed - size * devices)} short. "
        f"The largest tensors: {listed}. Raise it with --set {field}={-(-needed // devices)} or more, "
        "or use a larger target, a smaller batch or --precision bf16."
    )
