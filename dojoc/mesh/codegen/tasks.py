"""A stage's ops, offloads and reloads as tasks, each with the places of all that it reads and writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Literal, NamedTuple

from dojoc.analysis.kernels import launching
from dojoc.analysis.profile import Profile, profiles_of
from dojoc.ir.graph import Graph, Op, Value
from dojoc.ir.update import BASE, base_of, updated_dim, work_done
from dojoc.mesh.codegen.storage import Storage
from dojoc.mesh.sharding.gathers import first_reads, is_worth_gathering, may_gather
from dojoc.mesh.sharding.layout import (
    into_own_windows,
    own_windows,
    result_layout,
    sharded_layout,
    split_of,
    windows_key,
)
from dojoc.mesh.sharding.offload import visits_of
from dojoc.plan.mesh import OpPlan, Plan
from dojort.kernel.access import Access
from dojort.machine.mesh import Fabric, Mesh
from dojort.machine.model import Machine
from dojort.mesh.instructions import Exchange, Shards
from dojort.mesh.split import Split


class Task(NamedTuple):
    """An op, the offload of its result, a reload or a gather that comes before it, or an exchange beside it."""

    kind: Literal["op", "offload", "reload", "gather", "exchange"]
    origin: int
    op: Op
    profile: Profile
    decided: OpPlan
    homes: tuple[Shards, ...]  # Those that it reads, and last the one that it writes
    exchange: Exchange | None = None  # With its homes as they were when it was placed
    reach: int = 0  # The ops before a reload, or after an offload, for which the plan has room for its copy in SRAM
    updated_dim: int | None = None  # Set if `op` gives only some rows of the tensor that it writes
    replicated: tuple[int, ...] = ()  # The operands of which each core has its whole window in its own DRAM
    launches: bool = False  # It starts a kernel.


def tasks_of(graph: Graph, plan: Plan, machine: Machine, storage: Storage) -> list[Task]:
    """The tasks in running order. Afterwards an offloaded result's home in `storage` is the one in DRAM."""
    ops = [
        Task("op", origin, op, profile, plan.ops[op.result.name], ())
        for origin, (op, profile) in enumerate(zip(graph.ops, profiles_of(graph).values()))
    ]
    for task in sorted(ops, key=lambda task: prod(task.op.sizes)) if plan.sram_inputs else ():
        _place_sram_inputs(task, plan, storage)
    changed = {state.update: state.value for state in graph.state if state.update != state.value}
    offloaded = {task.op.result for task in ops if task.decided.home == "parked"}
    visits = {v: each for v, each in visits_of(graph, machine).items() if v in offloaded} if offloaded else {}
    arrivals: dict[int, list[tuple[Value, int]]] = defaultdict(list)
    for value, (_, *later) in visits.items():
        for visit in later:
            arrivals[visit.arrival].append((value, visit.arrival - visit.first))
    in_dram = {value: storage.in_dram(value) for value in visits}
    for task in ops:
        _place_result(task, storage, changed, visits)

    tasks, homes, gathered = [], storage.homes, dict[Hashable, Shards]()
    kernels = launching(graph, machine.core)
    fabric = cache(lambda: Fabric(machine, Mesh.fit(machine, *plan.mesh)))
    is_remote = cache(lambda layout, split, access: is_worth_gathering(layout, split, access, fabric()))
    for task in ops:
        result = task.op.result
        for value, lead in arrivals.get(task.origin, ()):
            homes[value] = storage.visiting(value, homes[value].layout)
            tasks.append(task._replace(kind="reload", homes=(in_dram[value], homes[value]), reach=lead))
        if base_of(task.op):
            task = task._replace(op=replace(work_done(task.op), result=result), updated_dim=updated_dim(task.op))
        first = len(tasks)
        sources = [_source(task, number, storage) for number in range(len(task.op.operands))]
        replicated = [at for at, residence in enumerate(task.decided.weights) if residence == "replicated"]
        for number, key in _gathers(task, sources, graph, is_remote) if machine.core.runs_kernels else ():
            if key not in gathered:
                gathered[key] = _own_windows(task, number, storage)
                tasks.append(task._replace(kind="gather", homes=(sources[number], gathered[key]), replicated=(number,)))
            sources[number] = gathered[key]
            replicated.append(number)
        tasks.append(task._replace(homes=(*sources, homes[result]), replicated=tuple(replicated)))
        if result in kernels:  # Its gathers are part of it.
            tasks[first] = tasks[first]._replace(launches=True)
        if result in visits:
            lag = visits[result][0].last - task.origin
            tasks.append(task._replace(kind="offload", homes=(homes[result], in_dram[result]), reach=lag))
    homes |= in_dram
    return tasks


def _source(task: Task, number: int, storage: Storage) -> Shards:
    """Where an op finds that operand. A weight may have been moved there before the first step."""
    operand, residence = task.op.operands[number], task.decided.weights[number]
    home = storage.homes[operand.value]
    if residence in (None, "streamed"):
        return home
    profile = task.profile.executed
    access, split = operand.access, split_of(profile, task.decided.tiling)
    if residence == "sharded":
        return storage.preload_shards(home, sharded_layout(profile.op.operands[number], split), task.origin)
    if residence == "resident":
        return Shards(storage.preload(home, split.unlooped, access, task.origin), split.unlooped)
    buffer = storage.preload(home, split.unlooped, into_own_windows(split, access), task.origin, "dram")
    return Shards(buffer, own_windows(split, access)[0])


def _gathers(
    task: Task, sources: Sequence[Shards], graph: Graph, is_remote: Callable[[Split, Split, Access], bool]
) -> Iterator[tuple[int, Hashable]]:
    """The operands that it reads from gathered copies, each with what tells its copy from others."""
    split = split_of(task.profile.executed, task.decided.tiling).unlooped
    for number, operand in enumerate(task.op.operands[: None if task.updated_dim is None else BASE]):
        is_streamed = task.decided.weights[number] in (None, "streamed")
        if is_streamed and may_gather(operand) and is_remote(sources[number].layout, split, operand.access):
            yield number, (first_reads(graph)[task.op.result, number], windows_key(split, operand.access))


def _own_windows(task: Task, number: int, storage: Storage) -> Shards:
    operand = task.op.operands[number]
    layout = own_windows(split_of(task.profile.executed, task.decided.tiling), operand.access)[0]
    return Shards(storage.buffer(operand.value.name, "dram", layout.tile, operand.value.dtype), layout)


def _place_sram_inputs(task: Task, plan: Plan, storage: Storage) -> None:
    """Once, among the op's cores. The heaviest reader comes last, and so decides."""
    split = split_of(task.profile, task.decided.tiling)
    for operand in task.op.operands:
        if operand.value.name in plan.sram_inputs:
            storage.homes[operand.value] = storage.in_sram(operand.value, sharded_layout(operand, split))


def _place_result(task: Task, storage: Storage, changed: Mapping[Value, Value], offloaded: Container[Value]) -> None:
    """An update shares the home of the state that it has `changed`."""
    result, homes = task.op.result, storage.homes
    replaced = changed.get(result)
    if not replaced and (base := base_of(task.op)):  # An input, which lies in the front of what extends it
        homes[result] = home = storage.in_dram(result, base)
        homes[base] = Shards(home.buffer, replace(home.layout, sizes=base.shape))
        return
    if task.decided.home == "dram":
        homes[result] = homes[replaced] if replaced else storage.in_dram(result)
        return
    layout = result_layout(result.shape, split_of(task.profile, task.decided.tiling))
    if replaced:
        homes[result] = homes[replaced] = storage.preload_shards(homes[replaced], layout, task.origin)
    else:
        homes[result] = (storage.visiting if result in offloaded else storage.in_sram)(result, layout)
