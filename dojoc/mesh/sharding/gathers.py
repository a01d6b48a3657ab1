"""Where kernels run, what a device reads from others is first gathered into its own DRAM.

Reads that lie close together share the copy, as the three projections of attention do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod

from dojoc.analysis.caching import per_graph
from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.mesh.sharding.layout import is_in_place
from dojoc.search import tuning
from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.machine.mesh import Fabric
from dojort.mesh.instructions import Buffer, Fetch, Shards
from dojort.mesh.split import Split, window
from dojort.mesh.timing.traffic import traffic_of

Read = tuple[Value, int]  # An op's result, and the number of one of its operands


def may_gather(operand: Operand) -> bool:
    """A row that is looked up, or picked by its number, may be another in each turn of a repeat."""
    return not any(index.lookup is not None or (index.offset and not index.terms) for index in operand.access.indexes)


def is_worth_gathering(layout: Split, split: Split, access: Access, fabric: Fabric) -> bool:
    """Whether much of what the cores of an unlooped `split` read lies with others."""
    if is_in_place(layout, split, access):
        return False
    source = Shards(Buffer("dram", 0, layout.tile, DType.F32), layout)
    copy = Buffer("dram", 0, window(access, split.tile).shape, DType.F32)
    crossing = traffic_of(Fetch(source, split, access, copy, "load", 0), fabric).links.max()
    return bool(crossing >= tuning.WORTH_GATHERING * prod(copy.shape) * DType.F32.bytes)


@per_graph
def first_reads(graph: Graph) -> dict[Read, Read]:
    """For each read, the first of those that it may share a copy with."""
    found: dict[Read, Read] = {}
    for ops in graph.section_ops:
        latest: dict[Value, tuple[int, Read]] = {}
        for at, op in enumerate(ops):
            for number, operand in enumerate(op.operands):
                value, read = operand.value, (op.result, number)
                last, first = latest.get(value, (at, read))
                is_kept = at - last <= tuning.OPS_SHARING_A_GATHER or value.bytes <= tuning.SMALL_GATHER
                found[read] = first if is_kept else read
                latest[value] = at, found[read]
    return found


def gather_shares(graph: Graph, ops: Sequence[Op], splits: Mapping[Value, Split] | None = None) -> list[list[float]]:
    """For each operand of those ops, its share of a gather, or 0 if it is never gathered.

    It shares with the others that want it on several devices. Until the ops' `splits` are known, those are taken to be
    all matmuls, and all readers of what is small.
    """
    firsts = first_reads(graph)

    def is_sharing(result: Value, number: int) -> bool:
        op = graph.producers[result]
        if splits is None:
            return op.has_dot or op.operands[number].value.bytes <= tuning.SMALL_GATHER
        return any(axis.factor not in op.operand_factors[number] for axis in splits[result].axes)

    sharers = Counter(first for read, first in firsts.items() if is_sharing(*read))
    return [
        [
            may_gather(operand) / (sharers[firsts[op.result, at]] + (not is_sharing(op.result, at)))
            for at, operand in enumerate(op.operands)
        ]
        for op in ops
    ]
