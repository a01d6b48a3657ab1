"""Where each tensor lies between sections: in the PMUs' store, in HBM or in DDR. Arrays are by `Liveness` number."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from dojoc.analysis.allocation import allocate
from dojoc.analysis.liveness import Lifetimes, Liveness
from dojoc.ir.graph import Graph, Value
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.errors import DoesNotFitError
from dojort.machine.units import format_bytes
from dojort.rdu.code import Home, Tensor
from dojort.rdu.floor import Floor

STORE = 0  # The first of the floor's spaces


@dataclass(frozen=True, eq=False)
class MemoryMap:
    store_bytes: int
    lifetimes: Lifetimes
    homes: Mapping[int, Home]  # Of the values that are held


class Homes:
    def __init__(self, graph: Graph, liveness: Liveness, dims: Mapping[Value, int], floor: Floor) -> None:
        self._liveness, self._dims, self._floor = liveness, dims, floor
        self.sizes = np.array(
            [Tensor("ddr", v.shape, v.dtype, dims.get(v)).bytes(floor.ranks) for v in liveness.values]
        )
        self.is_port = liveness.among(value for value in graph.inputs if value not in graph.weight_inputs)
        self.is_port |= liveness.is_output
        slower = 1 / floor.machine.dram.random_share
        shares = [
            min(
                slower**operand.access.looks_up_rows
                * prod(op.sizes[f] for f in op.operand_factors[at])
                / (operand.value.size or 1),
                1,
            )
            if operand.access.lookups
            else 1
            for op in graph.ops
            for at, operand in enumerate(op.operands)
        ]
        self._shares = np.array(shares, float)  # Of its value's traffic, per operand

    def passes(self, lifetimes: Lifetimes) -> Array:
        """How often each value is read from its home or written there."""
        live, part_of = self._liveness, lifetimes.part_of
        is_loaded = (live.read >= live.ops) | (lifetimes.first[live.read] < part_of[live.reader])
        _, loads = np.unique((live.read * (live.ops + 1) + part_of[live.reader]) * is_loaded - ~is_loaded * 1, True)
        reads = np.bincount(live.place[live.read[loads]], (self._shares * is_loaded)[loads], len(self.sizes))
        return (reads + np.bincount(live.place[: live.ops], minlength=len(reads))) * lifetimes.is_held

    def stages(self, stage_of: Array) -> Array:
        """A value lies where it is made, or else where it is first read. `stage_of` is per op."""
        live = self._liveness
        stages = np.zeros(len(self.sizes), int)
        read, firsts = np.unique(live.read, return_index=True)
        stages[read], stages[: live.ops] = stage_of[live.reader[firsts]], stage_of
        return stages

    def spaces(
        self, lifetimes: Lifetimes, stages: Array, store_bytes: int, weights_only: bool = False, by_bytes: bool = False
    ) -> Array:
        """Each memory, nearest first, takes what saves most traffic for its bytes and lifetime, or `by_bytes` alone.

        Inputs start and outputs end in DRAM. What stays within a section has no traffic, and gets what room is left.
        """
        live, floor, sizes, passes = self._liveness, self._floor, self.sizes, self.passes(lifetimes)
        firsts, stops, spans = lifetimes.first.clip(0), lifetimes.last + 1, lifetimes.last + 1 - lifetimes.first
        # Every eighth large weight comes first, then every fourth, and so on. Each one left in DRAM can then be fetched
        # while its neighbour computes.
        is_large = live.is_lasting & (sizes > tuning.OP_SHARE * floor.capacity("pmu", floor.machine.core.sram))
        spread = is_large / ((counts := is_large.cumsum().clip(1)) & -counts)
        order = np.lexsort((spread, spans, ~is_large, -passes) if by_bytes else (spread, -passes / spans))
        order = order[(live.place[order] == order) & (sizes[order] > 0)]
        is_barred = self.is_port | (weights_only & ~(live.is_lasting & (np.bincount(live.place, None, len(sizes)) < 2)))
        found = np.full(len(sizes), ddr := len(floor.spaces) - 1)
        for number, space in enumerate(floor.spaces[:-1]):
            room = np.full((floor.stages, stops.max(initial=1)), capacity := floor.capacity(space, store_bytes))
            left = order[(found[order] == ddr) & (sizes[order] <= capacity) & ~(is_barred[order] & (number == STORE))]
            if sizes[left].sum() <= capacity:
                found[left] = number
                continue
            rows = np.c_[left, stages[left], firsts[left], stops[left], sizes[left]]
            for value, stage, first, stop, size in rows.tolist():
                if size <= room[stage, first] and size <= (during := room[stage, first:stop]).min():
                    during -= size
                    found[value] = number
        return found[live.place]

    def placed(
        self, lifetimes: Lifetimes, stages: Array, spaces: Array, store_bytes: int, may_move: bool = True
    ) -> MemoryMap:
        """With addresses. What gaps push past the end of a memory moves to the next."""
        floor, spaces, homes = self._floor, spaces.copy(), dict[int, Home]()
        spans, sizes = (
            list(zip(lifetimes.first.tolist(), lifetimes.last.tolist())),
            dict(enumerate(self.sizes.tolist())),
        )
        for number, stage in np.ndindex(len(floor.spaces), floor.stages):
            capacity = floor.capacity(space := floor.spaces[number], store_bytes)
            while True:
                held = np.flatnonzero(lifetimes.is_held & (spaces == number) & (stages == stage)).tolist()
                addresses, end = allocate({value: spans[value] for value in held}, sizes, capacity)
                if end <= capacity:
                    break
                if space == "ddr" or not may_move:
                    raise out_of_memory("the tensors that pass between sections", end, space, capacity)
                spaces[[value for value in held if addresses[value] + sizes[value] > capacity]] += 1
            for at in held:
                value = self._liveness.values[at]
                homes[at] = Home(Tensor(space, value.shape, value.dtype, self._dims.get(value), stage), addresses[at])
        return MemoryMap(store_bytes, lifetimes, homes)


def out_of_memory(what: str, size: int, space: str, capacity: int) -> DoesNotFitError:
    return DoesNotFitError(
        f"{what} need {format_bytes(size)} of {space.upper()} on each rank, which has {format_bytes(capacity)}. Use "
        "more sockets (--set sockets=N), a narrower --precision or a smaller batch"
    )
