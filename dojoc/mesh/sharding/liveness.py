"""The account of SRAM: how many results of each op class are alive while each class runs.

Each op has a row. But the members of a class that may be the turns of a loop share one, with the most that is alive at
any of them. That is what codegen needs: whatever any turn keeps has its address in all of them.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dojoc.analysis.op_classes import OpClass
from dojoc.ir.graph import Graph, Op, Value
from dojoc.mesh.sharding.offload import visits_of
from dojoc.plan.mesh import OpPlan
from dojoc.search import tuning
from dojort.machine.model import Machine


class Liveness:
    """`running`, `in_use` and `waiting` are (row, class): whether it is the one that runs, and counts of its results.

    Results that could be offloaded are `waiting` between their visits or, if they outlive their section and so would
    otherwise always take memory, during them.
    """

    def __init__(
        self, graph: Graph, class_of: Mapping[Value, OpClass], machine: Machine, pinned: Mapping[OpClass, OpPlan]
    ) -> None:
        self.visits = visits = visits_of(graph, machine)
        number = {each: at for at, each in enumerate(dict.fromkeys(class_of.values()))}
        self.offloadable = {each: self._offloadable(each, machine, pinned.get(each)) for each in number}
        position, spans = {op.result: at for at, op in enumerate(graph.ops)}, []
        for each, column in number.items():
            offloadable, waits = set(self.offloadable[each]), column + len(number)
            for value in (op.result for op in each.members):
                if value not in offloadable:
                    readers = graph.consumers[value]
                    spans.append((column, position[value], position[readers[-1].result if readers else value]))
                    continue
                spans += [(waits if each.copies else column, visit.first, visit.last) for visit in visits[value]]
                spans += [] if each.copies else [(waits, visits[value][0].last + 1, visits[value][1].first - 1)]

        # Each count only rises or falls from turn to turn, so it is greatest at the first member or at the last.
        rows = [(number[each], samples) for each in number for samples in _samples(each)]
        self.running = np.eye(len(number))[[column for column, _ in rows]]
        ends = np.array([[position[op.result] for op in samples] for _, samples in rows], np.int64)
        moments, row = np.unique(ends, return_inverse=True)
        columns, firsts, lasts = np.array(spans, np.int64).reshape(-1, 3).T
        changes = np.zeros((len(moments) + 1, 2 * len(number)))
        np.add.at(changes, (moments.searchsorted(firsts), columns), 1)
        np.add.at(changes, (moments.searchsorted(lasts, "right"), columns), -1)
        most = changes.cumsum(axis=0)[row.reshape(ends.shape)].max(axis=1)
        self.in_use, self.waiting = np.split(most, 2, axis=1)

    def _offloadable(self, of: OpClass, machine: Machine, pinned: OpPlan | None) -> list[Value]:
        results = [op.result for op in of.members if op.result in self.visits]
        if pinned:
            return results if pinned.home == "parked" else []
        size = sum(result.bytes for result in results) * max(of.copies, 1)
        return results if size >= tuning.SLIGHT / 2 * machine.cores * machine.core.sram else []


def _samples(of: OpClass) -> list[list[Op]]:
    """Five for each of its rows. Of turns, two at each end and one between, since each may have two members."""
    if (count := len(of.members)) < tuning.FEWEST_TURNS:
        return [[op] * 5 for op in of.members]
    return [[of.members[at] for at in (0, 1, count // 2, -2, -1)]]
