"""Where each tensor lies between sections: in the PMUs' store, in HBM or in DDR."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

import numpy as np

from dojoc.analysis.allocation import allocate
from dojoc.ir.graph import Graph, Value
from dojort.errors import DoesNotFitError, OptionError
from dojort.machine.units import format_bytes
from dojort.rdu.code import Home, Space, Tensor
from dojort.rdu.floor import Floor

_LOOKUP_COST = 8  # A byte that is looked up is worth about so many that stream.


@dataclass
class Span:
    """In sections. What is there before the step, and stays, starts at -1."""

    first: int
    last: int
    traffic: float = 0.0


def lifetimes(graph: Graph, cuts: Sequence[int]) -> dict[Value, Span]:
    """Of the values that do not stay within one section. An update lies in its state's place, and is not listed."""
    end = max(len(cuts) - 2, 0)
    old = {state.update: state.value for state in graph.state}
    stored = [*(each.value for each in graph.constants), *(each.value for each in graph.state), *graph.weight_inputs]
    spans = {value: Span(-1, end) for value in sorted(stored, key=lambda value: value.name)}
    spans |= {value: Span(0, 0) for value in graph.inputs if value not in spans}
    made: dict[Value, int] = {}
    for section, (start, stop) in enumerate(pairwise(cuts)):
        read: dict[tuple[Value, bool], float] = {}  # An update shares no load with the other readers.
        for op in graph.ops[start:stop]:
            made[op.result] = section
            for operand, factors in zip(op.operands, op.operand_factors):
                if made.get(value := operand.value) != section:
                    looked_up = _LOOKUP_COST * prod(op.sizes[factor] for factor in factors) * value.dtype.bytes
                    size = min(looked_up, value.bytes) if operand.access.lookups else value.bytes
                    read[value, old.get(op.result) == value] = size
        for (value, _), moved in read.items():
            span = spans.get(old.get(value, value)) or spans.setdefault(value, Span(made[value], section, value.bytes))
            span.last, span.traffic = max(span.last, section), span.traffic + moved
    for update, value in old.items():
        spans[value].traffic += value.bytes * (update != value)
    for value in graph.outputs.values():
        (spans.get(value) or spans.setdefault(value, Span(made[value], end, value.bytes))).last = end
    return spans


class Homes:
    def __init__(self, graph: Graph, dims: Mapping[Value, int], floor: Floor) -> None:
        self._dims, self._floor = dims, floor
        self._ports = {*graph.inputs, *graph.outputs.values()} - graph.weight_inputs
        self._bytes: dict[Value, int] = {}

    def tensor(self, value: Value, space: Space) -> Tensor:
        return Tensor(space, value.shape, value.dtype, self._dims.get(value))

    def bytes(self, value: Value) -> int:
        """On one rank."""
        if value not in self._bytes:
            self._bytes[value] = self.tensor(value, "ddr").bytes(self._floor.ranks)
        return self._bytes[value]

    def spaces(
        self, spans: Mapping[Value, Span], store_bytes: int, barred: Collection[Value] = ()
    ) -> dict[Value, Space]:
        """Each memory, nearest first, takes what saves most traffic for its bytes and its lifetime.

        Inputs start and outputs end in DRAM, and what is `barred` stays off the chip too.
        """

        def worth(value: Value) -> float:
            span = spans[value]
            return span.traffic / max(value.bytes, 1) / (span.last - span.first + 1)

        found: dict[Value, Space] = dict.fromkeys(spans, "ddr")
        left = sorted(spans, key=worth, reverse=True)
        for space in self._floor.spaces[:-1]:
            room = np.full(
                max((span.last for span in spans.values()), default=0) + 1, self._floor.capacity(space, store_bytes)
            )
            for value in left:
                during, size = room[max(spans[value].first, 0) : spans[value].last + 1], self.bytes(value)
                if (space != "pmu" or (value not in self._ports and value not in barred)) and 0 < size <= during.min():
                    during -= size
                    found[value] = space
            left = [value for value in left if found[value] != space]
        return found

    def pinned(self, spans: Mapping[Value, Span], spaces: Mapping[Value, Space], store_bytes: int) -> dict[Value, Home]:
        """Exactly where a plan says."""
        if on_chip := [value.name for value in self._ports if spaces[value] == "pmu"]:
            raise OptionError(f"{min(on_chip)!r} is an input or an output, so its home must be in DRAM")
        return self.placed(spans, spaces, store_bytes, may_move=False)

    def placed(
        self, spans: Mapping[Value, Span], spaces: Mapping[Value, Space], store_bytes: int, may_move: bool = True
    ) -> dict[Value, Home]:
        """With addresses. What gaps push past the end of a memory moves to the next."""
        homes: dict[Value, Home] = {}
        moved: set[Value] = set()
        for space in self._floor.spaces:
            capacity = self._floor.capacity(space, store_bytes)
            values, moved = [value for value in spans if spaces[value] == space or value in moved], set()
            while True:
                sizes = {value: self.bytes(value) for value in values}
                addresses, end = allocate({v: (spans[v].first, spans[v].last) for v in values}, sizes, capacity)
                if end <= capacity:
                    break
                if space == "ddr" or not may_move:
                    raise DoesNotFitError(
                        f"the tensors that pass between sections need {format_bytes(end)} of {space.upper()} on each "
                        f"rank, which has {format_bytes(capacity)}. Use more sockets (--set sockets=N), a narrower "
                        "--precision or a smaller batch"
                    )
                moved |= {value for value in values if addresses[value] + sizes[value] > capacity}
                values = [value for value in values if value not in moved]
            homes |= {value: Home(self.tensor(value, space), addresses[value]) for value in values}
        return homes
