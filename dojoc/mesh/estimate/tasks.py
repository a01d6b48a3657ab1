"""What each task of a plan computes and moves, by the closed forms that the ILP's costs come from."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dojoc.ir.update import BASE
from dojoc.mesh.codegen.tasks import Task
from dojoc.mesh.sharding.cost import Estimates
from dojoc.mesh.sharding.layout import is_in_place, split_of, windows_key
from dojoc.mesh.sharding.op_table import product
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojort.dtypes import Array
from dojort.mesh.instructions import Shards
from dojort.mesh.split import Split


class Stream(NamedTuple):
    """The tiles of an operand or of the result. Seconds are those of one tile, with the machine to itself."""

    home: int  # Its place among the task's homes
    in_dram: bool
    is_lookup: bool
    windows: int  # Equal for fetches that bring the same parts of a tensor
    tiles: float
    buffer_bytes: float
    drain: float
    on_links: float
    latency: float
    signal: float


class Work(NamedTuple):
    fetches: list[Stream]  # Whose first tiles it waits for
    seconds: float  # From then until its last store starts
    store: Stream | None
    buffer_bytes: float


class _Move(NamedTuple):
    task: int
    home: int
    far_end: Shards
    flow: int
    is_store: bool = False
    is_whole: bool = False  # All its tiles go as one.
    is_own: bool = False  # Each core has its part in its own DRAM.
    is_summed: bool = False
    is_lookup: bool = False
    windows: Hashable = None  # The same for fetches that would bring the same of one tensor


def work_of(facts: StageFacts, tasks: Sequence[Task]) -> list[Work]:
    """Tasks that are alike are priced once."""
    firsts: dict[Hashable, int] = {}
    alike = [firsts.setdefault(_key(facts, task), at) for at, task in enumerate(tasks)]
    tilings = {facts.class_of[tasks[at].op.result]: tasks[at].decided.tiling for at in firsts.values()}
    estimates = Estimates.of(facts.table, facts.rates, {each: tilings[each].counts[None] for each in facts.classes})
    rows = {at: facts.table.number[facts.class_of[tasks[at].op.result]] for at in firsts.values()}
    moves = [move for at, row in rows.items() for move in _moves(at, tasks[at], int(estimates.flows.firsts[row]))]
    fetches: dict[int, list[Stream]] = {at: [] for at in rows}
    stores: dict[int, Stream] = {}
    numbers: dict[Hashable, int] = {}
    for move, figures in zip(moves, _figures(estimates, moves).T.tolist() if moves else ()):
        windows = numbers.setdefault(move.windows or object(), len(numbers))
        stream = Stream(move.home, move.far_end.buffer.space == "dram", move.is_lookup, windows, *figures)
        if move.is_store:
            stores[move.task] = stream
        else:
            fetches[move.task].append(stream)
    compute, core = estimates.compute.tolist(), facts.machine.core
    works = {
        at: _work(compute[row] * (tasks[at].kind == "op"), fetches[at], stores.get(at), core.runs_kernels)
        for at, row in rows.items()
    }
    return [works[at] for at in alike]


def _work(compute: float, fetches: list[Stream], store: Stream | None, runs_kernels: bool) -> Work:
    """A stream has two buffers, so a tile starts when the one two before it has been used. Nothing hides a lookup."""
    ahead = [each for each in fetches if not each.is_lookup]
    seconds = compute + sum(each.tiles * (each.drain + each.latency) for each in fetches if each.is_lookup)
    looped = sorted((each for each in (*ahead, store) if each and each.tiles > 1), key=lambda each: -each.tiles)
    seconds += runs_kernels * sum((each.tiles - 1) * each.on_links for each in looped)
    for tiles, alike in groupby(looped, lambda each: each.tiles):
        (pairs, odd), trip = divmod(tiles - 1, 2), seconds / tiles
        slowest = max(each.drain + each.latency for each in alike)
        seconds = max(seconds, pairs * (trip + slowest) + (1 + odd) * trip)
    for in_dram in (False, True) if looped else ():
        draining = sum((each.tiles - 1) * each.drain for each in looped if each.in_dram == in_dram)
        seconds = max(seconds, draining + compute / looped[0].tiles)
    return Work(ahead, seconds, store, sum(each.buffer_bytes for each in (*fetches, store) if each))


def _key(facts: StageFacts, task: Task) -> Hashable:
    homes = ((home.layout, home.buffer.space) for home in task.homes)
    return facts.class_of[task.op.result], task.kind, task.decided.weights, task.replicated, *homes


def _moves(at: int, task: Task, first_flow: int) -> Iterator[_Move]:
    op, homes, split = task.op, task.homes, split_of(task.profile.executed, task.decided.tiling)
    result = first_flow + len(op.operands)
    if task.kind == "gather":
        yield _Move(at, 0, homes[0], first_flow + task.replicated[0], is_whole=True)
    elif task.kind == "reload":
        yield _Move(at, 0, homes[0], result, is_whole=True)
    elif task.kind == "offload":
        yield _Move(at, 1, homes[1], result, is_store=True, is_whole=True)
    elif task.kind == "op":
        for number, (operand, home) in enumerate(zip(op.operands[: None if task.updated_dim is None else BASE], homes)):
            is_resident = task.decided.weights[number] == "resident"
            if home.buffer.space == "dram" or not (is_resident or is_in_place(home.layout, split, operand.access)):
                is_own, is_lookup = number in task.replicated, bool(operand.access.lookups)
                windows = windows_key(split, operand.access)
                yield _Move(at, number, home, first_flow + number, is_own=is_own, is_lookup=is_lookup, windows=windows)
        is_partial = any(axis.factor >= op.rank for axis in split.axes)
        if is_partial or homes[-1].buffer.space == "dram" or task.updated_dim is not None:
            yield _Move(at, len(homes) - 1, homes[-1], result, is_store=True, is_summed=is_partial)


def _figures(estimates: Estimates, moves: Sequence[_Move]) -> Array:
    """(figure of a stream, move)"""
    flows, rates, machine, noc = estimates.flows, estimates.rates, estimates.rates.machine, estimates.rates.machine.noc
    at, is_whole, is_own = map(np.array, zip(*((move.flow, move.is_whole, move.is_own) for move in moves)))
    in_dram = np.array([move.far_end.buffer.space == "dram" for move in moves])
    layouts = [Split.whole(()) if move.is_own else move.far_end.layout for move in moves]
    owners, way = estimates.paired(at, layouts, np.arange(len(moves)))
    figures = np.array(estimates.transit(at, owners, way, in_dram))
    if not machine.dram.is_local:
        at_ends, on_links, latency = (each[at] for each in estimates.from_edge[:3])
        padding, trip = estimates.padding(at, owners.read_parts), latency - machine.dram.latency
        signal = np.where([move.is_store for move in moves], rates.signal(trip), rates.early_signal(trip))
        at_ends = np.maximum(at_ends, flows.tile_bytes[at] * padding / rates.port)
        figures = np.where(in_dram, [at_ends, on_links * padding, latency, signal], figures)
    at_ends, on_links, latency, signal = figures
    wire_bytes, tiles = flows.tile_bytes[at] * flows.narrowing[at], np.where(is_whole, 1, flows.count[at])
    joined = product(estimates.trips[:, flows.row[at]], flows.varies[:, at] & is_whole)

    # What follows seldom decides between tilings, so the ILP's tables do without it.
    sharers = np.where(is_own, 1, flows.sharers[:, at].prod(0))
    is_summed = np.array([move.is_summed for move in moves])
    efficiency = np.where(sharers > 1, np.where(is_summed, noc.reduce_efficiency, noc.multicast_efficiency), 1)
    adding = is_summed * flows.tile_bytes[at] / (4 * machine.core.vector_lanes * machine.core.clock)
    at_ends = np.where(is_own, flows.tile_bytes[at] / min(rates.own_dram, rates.port), np.maximum(at_ends, adding))
    on_links = on_links * ~is_own * joined / efficiency
    latency = np.where(is_own, machine.dram.latency + rates.latency(np.array(1), np.array(1)), latency)
    latency += np.ceil(np.log2(sharers)) * noc.relay_latency
    latency += (on_links > 0) * machine.software_seconds(wire_bytes * joined)
    drain = np.maximum(at_ends * joined, on_links)
    held = np.where(is_whole, flows.tile_bytes[at] * joined, flows.buffer_bytes[at])
    return np.array([tiles, held, drain, on_links, latency, signal])
