"""A stage's ops as blocks, with the blocks that park results in DRAM and bring them back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from math import prod

from dojoc.analysis.profile import Profile
from dojoc.analysis.roofline import Pace
from dojoc.ir.graph import Graph, Value
from dojoc.mesh.codegen.lower import Block, lower_op
from dojoc.mesh.codegen.storage import Storage
from dojoc.mesh.sharding.layout import result_layout, sharded_layout, split_of
from dojoc.mesh.sharding.offload import visits_of
from dojoc.plan.mesh import Plan
from dojort.kernel.access import Access
from dojort.machine.model import Machine
from dojort.mesh.instructions import Fetch, Shards, Store, Wait


def lower_graph(graph: Graph, plan: Plan, machine: Machine, storage: Storage) -> list[list[Block]]:
    """Per op, in running order. Afterwards a parked result's home in `storage` is the one in DRAM."""
    profiles = [Profile(op) for op in graph.ops]
    for profile in sorted(profiles, key=lambda profile: prod(profile.op.sizes)) if plan.sram_inputs else ():
        _place_sram_inputs(profile, plan, storage)
    changed = {state.update: state.value for state in graph.state if state.update != state.value}
    parked = {value for value in graph.producers if plan.ops[value.name].home == "parked"}
    visits = {value: each for value, each in visits_of(graph, machine).items() if value in parked} if parked else {}
    arrivals: dict[int, list[Value]] = defaultdict(list)
    for value, (_, *later) in visits.items():
        for visit in later:
            arrivals[visit.arrival].append(value)
    in_dram = {value: storage.in_dram(value) for value in visits}
    for origin, profile in enumerate(profiles):
        _place_result(profile, plan, storage, changed, visits, origin)

    pace, blocks = Pace(machine), []
    for origin, profile in enumerate(profiles):
        result = profile.op.result
        own = [_brought_back(value, in_dram[value], storage, origin) for value in arrivals[origin]]
        own.append(replace(lower_op(profile, plan.ops[result.name], storage, origin), seconds=pace.seconds(profile.op)))
        if result in visits:
            home = storage.homes[result]
            store = Store(home.buffer, home.layout, in_dram[result], None, "park", storage.tag(), origin)
            own.append(Block((), (store,)))
        blocks.append(own)
    storage.homes |= in_dram
    return blocks


def _brought_back(value: Value, source: Shards, storage: Storage, origin: int) -> Block:
    storage.homes[value] = home = storage.visiting(value, storage.homes[value].layout)
    access = Access.plain(range(len(value.shape)))
    fetch = Fetch(source, home.layout, access, home.buffer, "park", storage.tag(), origin=origin)
    return Block((fetch,), (Wait(fetch.tag, origin),))


def _place_sram_inputs(profile: Profile, plan: Plan, storage: Storage) -> None:
    """Once, among the op's cores. The heaviest reader comes last, and so decides."""
    split = split_of(profile, plan.ops[profile.op.result.name].tiling)
    for operand in profile.op.operands:
        if operand.value.name in plan.sram_inputs:
            storage.homes[operand.value] = storage.in_sram(operand.value, sharded_layout(operand, split))


def _place_result(
    profile: Profile,
    plan: Plan,
    storage: Storage,
    changed: Mapping[Value, Value],
    parked: Container[Value],
    origin: int,
) -> None:
    """An update shares the home of the state that it has `changed`."""
    result = profile.op.result
    decided, replaced = plan.ops[result.name], changed.get(result)
    if decided.home == "dram":
        storage.homes[result] = storage.homes[replaced] if replaced else storage.in_dram(result)
        return
    layout = result_layout(result.shape, split_of(profile, decided.tiling))
    if replaced:
        storage.homes[result] = storage.homes[replaced] = storage.preload_shards(
            storage.homes[replaced], layout, origin
        )
    else:
        storage.homes[result] = (storage.visiting if result in parked else storage.in_sram)(result, layout)
