"""Fetches tiles of the next section's loads into the store, while this section leaves the DRAM idle."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from dojoc.rdu.codegen.configure import Clock, Timed
from dojoc.rdu.codegen.homes import MemoryMap
from dojoc.rdu.codegen.kernels import Segment
from dojoc.search import tuning
from dojort.mesh.instructions import aligned
from dojort.rdu.code import Configuration, Home, Load, Origins, Tensor
from dojort.rdu.floor import Floor
from dojort.rdu.tiles import loaded


@dataclass(frozen=True)
class Launch:
    timed: Timed
    addresses: tuple[int, ...]
    origins: Origins

    def home(self, tensor: int) -> Home:
        return Home(self.timed.configuration.tensors[tensor], self.addresses[tensor])


def launches_of(segments: Sequence[Segment], timed: Sequence[Timed], memory: MemoryMap, clock: Clock) -> list[Launch]:
    """With the prefetches that the clock finds to gain."""
    launches = [
        Launch(each, tuple(memory.homes[value].address for value in segment.values), segment.origins)
        for segment, each in zip(segments, timed)
    ]
    floor, (first, last, _, _), staging = clock.floor, memory.lifetimes, dict[int, Home]()
    held = [(first[at], last[at], *_extent(h, floor)) for at, h in memory.homes.items() if h.tensor.space == "pmu"]
    stored, paired = np.array(held, int).reshape(-1, 5), cache(partial(_paired, clock))
    for at in range(1, len(launches) if memory.store_bytes else 0):
        earlier, later = launches[at - 1 : at + 1]
        taken = stored[(stored[:, 0] <= at) & (stored[:, 1] >= at - 1), 2:].tolist()
        taken += [_extent(home, floor) for home in staging.values()]
        staging = dict(_staging(earlier, later, taken, floor.capacity("pmu", memory.store_bytes), floor))
        pair = paired(earlier.timed, later.timed, tuple((number, home.tensor) for number, home in staging.items()))
        if not pair:
            staging = {}
            continue
        addresses, origins = list(earlier.addresses), list(earlier.origins)
        for load, home in ((_load(later.timed.configuration, number), home) for number, home in staging.items()):
            origins += [(len(addresses), origin) for tensor, origin in later.origins if tensor == load.tensor]
            addresses += later.addresses[load.tensor], home.address
        launches[at - 1] = Launch(pair[0], tuple(addresses), tuple(origins))
        launches[at] = Launch(pair[1], (*later.addresses, *(home.address for home in staging.values())), later.origins)
    return launches


def _staging(
    earlier: Launch, later: Launch, taken: list[list[int]], capacity: int, floor: Floor
) -> Iterator[tuple[int, Home]]:
    """By load, from the first on: as many tiles as the idle time brings and the widest gap in the store holds."""
    before, after = earlier.timed, later.timed
    least, changed = tuning.SLIGHT * after.seconds, set(map(earlier.home, before.configuration.written))
    idle = {
        space: before.seconds - before.memory_seconds[space]
        for space, seconds in after.memory_seconds.items()
        if seconds >= tuning.MATTERS * after.seconds
    }
    for number, load in enumerate(after.configuration.nodes if max(idle.values(), default=0) > least else ()):
        if not isinstance(load, Load) or (home := later.home(load.tensor)) in changed or home.tensor.space not in idle:
            continue
        tensor, boxes = home.tensor, loaded(load.nest, load.access, home.tensor.shape, floor.ranks)[0]
        length = max(int(boxes.elements.max()), 1)
        seconds = length * tensor.dtype.bytes / floor.memory_rate(tensor.space)
        extents = sorted([[0, 0], *(each[1:] for each in taken if each[0] == tensor.stage), [capacity, capacity]])
        starts, ends = np.array(extents).T
        gaps = starts[1:] - (ends := np.maximum.accumulate(ends)[:-1])
        rows = min(
            boxes.count, int(idle[tensor.space] / seconds), int(gaps.max()) // aligned(length * load.dtype.bytes)
        )
        if rows * seconds > least:
            staging = Home(Tensor("pmu", (rows, length), load.dtype, None, tensor.stage), int(ends[gaps.argmax()]))
            idle[tensor.space] -= rows * seconds
            taken.append(_extent(staging, floor))
            yield number, staging


def _paired(clock: Clock, earlier: Timed, later: Timed, staging: Sequence[tuple[int, Tensor]]) -> list[Timed]:
    """The two sections with those loads staged, or nothing if they are no faster so."""
    first, second = earlier.configuration, later.configuration
    # Where the memory is idle mostly at the end, as behind a barrier, an earlier start would only delay the section.
    busy = max(earlier.memory_seconds.values())
    after = (earlier.heaviest,) if earlier.seconds - busy < 2 * min(earlier.seconds_after_heaviest, busy) else ()
    for number, rows in staging:
        load, at = _load(second, number), len(first.tensors)
        prefetch = replace(load, tensor=at, staging=at + 1, prefetch=True, after=after)
        first = Configuration((*first.tensors, second.tensors[load.tensor], rows), (*first.nodes, prefetch))
        nodes = (*second.nodes[:number], replace(load, staging=len(second.tensors)), *second.nodes[number + 1 :])
        second = Configuration((*second.tensors, rows), nodes)
    pair = [clock.timed(first), clock.timed(second)] if staging else []
    return pair if sum(each.seconds for each in pair) < earlier.seconds + later.seconds else []


def _load(configuration: Configuration, number: int) -> Load:
    load = configuration.nodes[number]
    assert isinstance(load, Load)
    return load


def _extent(home: Home, floor: Floor) -> list[int]:
    return [home.tensor.stage, home.address, home.address + home.tensor.bytes(floor.ranks)]
