"""The planner's estimate of a fetch, beside the clock's count of its traffic."""

import numpy as np
import pytest

from dojoc.analysis.profile import Profile
from dojoc.ir import ops
from dojoc.mesh.sharding.layout import result_layout, split_of
from dojoc.passes.simplify import simplify
from dojoc.plan.mesh import FIRST, Tiling
from dojort.dtypes import DType
from dojort.machine.load import load_machine
from dojort.machine.mesh import Fabric, Mesh
from dojort.mesh.instructions import Buffer, Fetch, Shards, View
from dojort.mesh.split import Axis, Split, window
from dojort.mesh.timing.demand import demand_of
from tests.mesh.sharding.support import estimates_of, fetch_seconds
from tests.passes.graphs import graph_of, weight

MACHINE, MESH = load_machine("dojo-tile", {"die.dead": []}), (20, 18)
TOKENS, WIDTH = 900, 1800
MAKER, READER = map(
    Profile, simplify(graph_of(lambda x, w: ops.matmul(-x, w), x=(TOKENS, WIDTH), w=(WIDTH, WIDTH))).ops
)


def tiling(y, x, outer):
    return np.array([y, x, [1] * len(y), [FIRST if outer and factor == 0 else 1 for factor in range(len(y))]])


@pytest.mark.parametrize(
    ("made", "read", "outer"),
    [
        (([100, 1], [1, 90]), ([100, 1, 1], [1, 90, 1]), False),
        (([100, 1], [1, 90]), ([1, 1, 100], [90, 1, 1]), False),
        (([20, 1], [1, 18]), ([100, 1, 1], [1, 1, 90]), False),
        (([100, 1], [1, 90]), ([100, 1, 1], [9, 1, 10]), False),
        (([5, 20], [5, 18]), ([5, 20, 1], [5, 1, 18]), True),
    ],
    ids=["gathered along rows", "transposed", "from a corner", "shuffled along rows", "within dies"],
)
def test_a_fetch_is_estimated_to_a_fifth(made, read, outer):
    operand, counts = READER.op.operands[0], tiling(*read, outer)
    layout = result_layout(operand.value.shape, split_of(MAKER, Tiling.of(tiling(*made, outer))))
    split = split_of(READER, Tiling.of(counts))
    source = Shards(Buffer("sram", 0, layout.tile, operand.value.dtype), layout)
    buffer = Buffer("sram", 0, window(operand.access, split.tile).shape, operand.value.dtype)
    fabric = Fabric(MACHINE, Mesh.fit(MACHINE, *MESH))
    counted = demand_of(Fetch(source, split, operand.access, buffer, "fetch", 0), fabric)
    estimated = fetch_seconds(estimates_of(READER.op, MACHINE, MESH, counts[None]), 0, layout)
    assert estimated.item() == pytest.approx(counted.seconds + counted.latency - counted.signal, rel=0.2)
    assert (counted.latency < MACHINE.die.edge_latency) == outer


def test_rows_that_are_looked_up_in_small_parts_take_a_packet_for_each():
    graph = graph_of(lambda x: ops.gather(weight(x, 20, 36), ops.cast(x, DType.I32), 0), x=(3600,))
    (op,) = (op for op in simplify(graph).ops if op.operands[-1].access.lookups)
    layout = Split((20, 36), (1, 2), (Axis("y", 1, 20, 0), Axis("x", 1, 18, 1)))
    counts = tiling([20, 1], [18, 1], outer=False)
    split = split_of(Profile(op), Tiling.of(counts))
    indices = View(Buffer("sram", 0, split.tile[:1], DType.I32), op.operands[0].access)
    source, buffer = Shards(Buffer("sram", 0, layout.tile, DType.F32), layout), Buffer("sram", 0, split.tile, DType.F32)
    fetch = Fetch(source, split, op.operands[-1].access, buffer, "fetch", 0, indices=(indices,))
    counted = demand_of(fetch, Fabric(MACHINE, Mesh.fit(MACHINE, *MESH)))
    estimates = estimates_of(op, MACHINE, MESH, counts[None])
    estimated = fetch_seconds(estimates, len(op.operands) - 1, layout)
    assert 1 <= estimated.item() / (counted.seconds + counted.latency) < 2
