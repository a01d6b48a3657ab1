"""Offloading: a result that lies idle for long waits in DRAM, and is in SRAM only for the ops that use it.

It is written out while its first readers run, and brought back before its later ones do.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate, groupby

from dojoc.analysis.roofline import Roofline
from dojoc.ir.graph import Graph, Value
from dojoc.search import tuning
from dojort.machine.model import Machine


@dataclass(frozen=True)
class Visit:
    """One stay in SRAM, as positions among the graph's ops. A result's first visit starts with the op that makes it."""

    first: int
    arrival: int  # It is complete before this op
    last: int


def visits_of(graph: Graph, machine: Machine) -> dict[Value, list[Visit]]:
    """For each result that can be offloaded: a visit per section that uses it, or one each side of its longest wait."""
    roofline = Roofline(machine)
    starts, bounds = [0.0, *accumulate(roofline.of_ops(graph))], (0, *graph.sections, len(graph.ops))
    position = {op.result: at for at, op in enumerate(graph.ops)}
    sections = [graph.section_of[op.result] for op in graph.ops]

    def visit(uses: list[int], seconds: float, is_first: bool) -> Visit:
        low, high = bounds[sections[uses[0]] : sections[uses[0]] + 2]
        if is_first:
            written = bisect_left(starts, starts[uses[0] + 1] + tuning.OFFLOAD_ROOM * seconds) - 1
            return Visit(uses[0], uses[0] + 1, max(min(written, high - 1), uses[-1]))
        first, arrival = (
            min(max(bisect_right(starts, starts[uses[0]] - share * seconds) - 1, low), uses[0])
            for share in (tuning.OFFLOAD_ROOM, tuning.RELOAD_LEAD)
        )
        return Visit(first, arrival, uses[-1])

    found = {}
    for value, made in position.items():
        if value in graph.results or value.size < 2 or not graph.consumers[value]:
            continue
        uses = [made, *(position[reader.result] for reader in graph.consumers[value])]
        groups = [list(group) for _, group in groupby(uses, sections.__getitem__)]
        if len(groups) == 1:
            if uses[-1] - made < len(uses):
                continue
            cut = max(range(1, len(uses)), key=lambda at: starts[uses[at]] - starts[uses[at - 1]])
            groups = [uses[:cut], uses[cut:]]
        visits = [visit(group, value.bytes / roofline.dram, at == 0) for at, group in enumerate(groups)]
        if sections[made] != sections[uses[-1]] or visits[0].last + 1 < visits[1].first:
            found[value] = visits
    return found
