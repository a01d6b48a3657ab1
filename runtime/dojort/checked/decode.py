"""A stage's instructions as the orders that its cores follow, with the loops unrolled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np

from dojort.checked.between import Await, Collective, Finish, Offer, Receive, Send
from dojort.checked.compute import ComputeOrder
from dojort.checked.core import Core, Order
from dojort.checked.lookups import LookupOrder
from dojort.checked.memory import FaultError
from dojort.checked.notation import compute_text, transfer_text
from dojort.checked.parcels import Home, Manifest, groups, trip_offsets, window_parcels
from dojort.checked.routes import Routes
from dojort.checked.sections import Begin, End
from dojort.checked.transfers import FetchOrder, ReadyOrder, StoreOrder, WaitOrder
from dojort.checked.units import compute_seconds
from dojort.checked.ways import Ways
from dojort.kernel.access import Access
from dojort.mesh.code import Code, Link
from dojort.mesh.instructions import Compute, Exchange, Fetch, Instruction, Loop, Ready, Store, Wait, iteration_number
from dojort.mesh.split import window

Counters = tuple[int, ...]


class Decoder:
    """All of a stage's replicas have meshes of one shape, so `routes` may be any of theirs."""

    def __init__(self, code: Code, number: int, routes: Routes) -> None:
        self._code, self._number, self._stage, self._routes = code, number, code.stages[number], routes
        self._seconds: dict[int, float] = {}
        self._manifests: dict[tuple[int, int], Callable[[], Manifest]] = {}
        self._ways = Ways()

    def setup(self) -> list[Order]:
        return [Begin("setup"), *self._orders(self._stage.setup, (), 0), End()]

    def step(self) -> list[Order]:
        code, stage = self._code, self._stage
        orders: list[Order] = [Begin("the start of the step")]
        for section, exchanges in enumerate(stage.exchanges):
            for entry in (each for each in exchanges if each.action == "receive"):
                slots = range(min(entry.home.buffer.copies, stage.runs[section] if entry.when == "every" else 1))
                orders += [Offer(entry, microbatch, link) for link in self._arriving(entry) for microbatch in slots]
        for section, microbatch in stage.schedule:
            names = [f"stage {self._number}"] * (len(code.stages) > 1)
            names += [f"section {section}", f"micro-batch {microbatch}"] * (len(stage.schedule) > 1)
            orders.append(Begin(", ".join(names)))
            for each in stage.unrolled[section]:
                if not isinstance(each, Exchange):
                    orders += self._orders([each], (), microbatch)
                elif each.acts(microbatch == 0, microbatch == stage.runs[section] - 1):
                    orders += self._exchange(each, microbatch, stage.runs[section])
            orders.append(End())
        return [*orders, Finish()]

    def _arriving(self, each: Exchange) -> list[Link]:
        return [k for k in self._code.links if k.target == self._number and self._stage.inputs[k.name] == each.home]

    def _exchange(self, each: Exchange, microbatch: int, runs: int) -> Sequence[Order]:
        code, later = self._code, microbatch + each.home.buffer.copies
        match each.action:
            case "await":
                return [Await(each, microbatch)]
            case "receive":
                return [Receive(each, microbatch, link) for link in self._arriving(each)]
            case "release":
                return [Offer(each, later, link) for link in self._arriving(each) if later < runs]
            case "send":
                links = (k for k in code.links if k.source == self._number and self._stage.outputs[k.name] == each.home)
                return [Send(each, microbatch, link, code.ends_of(link)[1], self._ways) for link in links]
        return [Collective(each, microbatch, self._ways)]

    def _orders(self, instructions: Sequence[Instruction], counters: Counters, microbatch: int) -> Iterator[Order]:
        for instruction in instructions:
            if isinstance(instruction, Loop):
                for counter in range(instruction.trips):
                    yield from self._orders(instruction.body, (*counters, counter), microbatch)
            elif not isinstance(instruction, Exchange) and (order := self._order(instruction, counters, microbatch)):
                trips = "".join(f", i{level}={counter}" for level, counter in enumerate(counters))
                order.context = f"layer {self._stage.layers[instruction.origin][0]!r}{trips}"
                yield order

    def _order(self, each: Fetch | Store | Ready | Compute | Wait, counters: Counters, microbatch: int) -> Order | None:
        if isinstance(each, Wait):
            return WaitOrder(each, counters)
        if isinstance(each, Ready):
            return ReadyOrder(each, microbatch, self._routes.columns)
        if flaw := self._flaw(each):
            return _Malformed(each, flaw)
        if isinstance(each, Compute):
            if id(each) not in self._seconds:
                self._seconds[id(each)] = compute_seconds(each, self._routes.machine)
            return ComputeOrder(each, counters, microbatch, self._routes.columns, self._seconds[id(each)])
        split, depth = each.split, each.buffer.depth
        iteration = iteration_number(split, counters, depth)
        home = Home.of(each.target if isinstance(each, Store) else each.source, self._routes)
        if each.indices:
            return LookupOrder(each, home, counters, iteration, microbatch)
        if isinstance(each, Store):
            return StoreOrder(each, home, self._manifest(each, home, each.access, iteration), iteration, microbatch)
        iteration += each.ahead
        if iteration == split.iterations(depth):
            return None
        return FetchOrder(each, home, self._manifest(each, home, each.access, iteration), iteration, microbatch)

    def _manifest(self, transfer: Fetch | Store, home: Home, access: Access, iteration: int) -> Callable[[], Manifest]:
        """Made when first needed, and shared by the replicas and the micro-batches."""
        key = (id(transfer), iteration)
        return self._manifests.setdefault(key, cache(partial(_manifest, transfer, home, access, iteration)))

    def _flaw(self, each: Fetch | Store | Compute) -> str | None:
        splits = [each.split]
        if not isinstance(each, Compute):
            home = each.source if isinstance(each, Fetch) else each.target
            splits.append(home.layout)
            if home.buffer.shape != home.layout.tile:
                return "its tensor's buffer does not have the shape of a block"
            if isinstance(each, Store) and each.buffer.shape != each.split.tile[: len(home.buffer.shape)]:
                return "its buffer does not have the shape of a tile"
        if isinstance(each, Fetch):
            is_shaped = each.indices or window(each.access, each.split.tile).shape == each.buffer.shape
            if not is_shaped or each.buffer.dtype != each.source.buffer.dtype:
                return "its buffer does not have the shape and the type of its window"
        if any(split.extent("y") > self._routes.rows or split.extent("x") > self._routes.columns for split in splits):
            return "it needs more cores than the mesh has"
        return None


class _Malformed(Order):
    def __init__(self, instruction: Fetch | Store | Compute, flaw: str) -> None:
        self._instruction, self._flaw = instruction, flaw

    def run(self, core: Core) -> bool:
        raise FaultError("malformed instruction", self._flaw)

    def shown(self, core: Core) -> str:
        each = self._instruction
        return compute_text(each) if isinstance(each, Compute) else transfer_text(each, True)


def _manifest(transfer: Fetch | Store, home: Home, access: Access, iteration: int) -> Manifest:
    split = transfer.split
    trips = [trips for _, trips in split.loops[: transfer.buffer.depth]]
    offsets = trip_offsets(split, [int(at) for at in np.unravel_index(iteration, trips)] if trips else ())
    return Manifest(window_parcels(home, split, access, offsets, groups(split, home.columns, access.factors)))
