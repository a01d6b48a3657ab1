"""The link totals against a count made element by element."""

import itertools
from collections import Counter, defaultdict
from math import prod

import numpy as np
import pytest

from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.machine.load import load_machine
from dojort.machine.mesh import EAST, NORTH, SOUTH, WEST, Fabric, Mesh
from dojort.program.instructions import Buffer, Fetch, Shards
from dojort.program.split import Axis, Split, window
from dojort.timing.traffic import traffic_of

ROWS, COLUMNS = 4, 6
MACHINE = load_machine("dojo-d1", {"die.rows": ROWS, "die.columns": COLUMNS, "die.dead": [], "noc.packet": 1})
FABRIC = Fabric(MACHINE, Mesh.fit(MACHINE, ROWS, COLUMNS))


def random_split(rng, sizes):
    axes = []
    for side, options in [("y", [(), (3,), (4,), (2, 2)]), ("x", [(), (5,), (2, 3), (3, 2)])]:
        counts = options[rng.integers(len(options))]
        axes += [Axis(side, prod(counts[at + 1 :]), n, int(rng.integers(len(sizes)))) for at, n in enumerate(counts)]
    tile = tuple(-(-size // prod(a.count for a in axes if a.factor == f)) for f, size in enumerate(sizes))
    return Split(sizes, tile, tuple(axes))


def cores(split):
    return itertools.product(range(split.extent("y")), range(split.extent("x")))


def counted(layout, split, access):
    owner = {}
    for core in cores(layout):
        box = [
            range(start, min(start + n, size))
            for start, n, size in zip(layout.origin(*core), layout.tile, layout.sizes)
        ]
        owner |= dict.fromkeys(itertools.product(*box), core)
    readers = defaultdict(list)  # By (element, the window that it is in)
    for core in cores(split):
        origin, spans = split.origin(*core), []
        for index, run in zip(access.indexes, window(access, split.tile).runs):
            start = run.start + sum(c * origin[f] for f, c in index.terms)
            at = [start + sum(steps) for steps in itertools.product(*(range(0, s * n, s) for s, n in run.dims))]
            lengths = [layout.sizes[dim] for dim in index.dims]
            spans.append([dict(zip(index.dims, np.unravel_index(p, lengths))) for p in at if 0 <= p < prod(lengths)])
        for parts in itertools.product(*spans):
            element = tuple(at for _, at in sorted(item for part in parts for item in part.items()))
            readers[element, tuple(origin[f] for f in sorted(access.factors))].append(core)
    links, received = FABRIC.no_loads(), Counter()
    for (element, _), group in readers.items():
        y0, x0 = owner[element]
        tree = set()
        for y, x in group:
            tree |= {(EAST if x > x0 else WEST, y0, at + 1) for at in range(min(x, x0), max(x, x0))}
            tree |= {(SOUTH if y > y0 else NORTH, at + 1, x) for at in range(min(y, y0), max(y, y0))}
            received[y, x] += 4
        for link in tree:
            links[link] += 4
    return links, received


ACCESSES = {
    "matmul": ((7, 9), (7, 5, 9), Access.plain([0, 2])),
    "transposed": ((7, 9), (9, 7), Access.plain([1, 0])),
    "halo": ((5, 11), (5, 6, 5), Access((Index((0,), ((0, 1),)), Index((1,), ((1, 2), (2, 1)), -2)))),
    "heads": ((5, 12), (3, 5, 4), Access((Index((0,), ((1, 1),)), Index((1,), ((0, 4), (2, 1)))))),
    "merged": ((3, 4, 5), (4, 15, 2), Access((Index((1,), ((0, 1),)), Index((2, 0), ((1, 1),))))),
    "reversed": ((13,), (6, 3), Access((Index((0,), ((0, -2),), 12),))),
}


@pytest.mark.parametrize("name", ACCESSES)
def test_links_and_ports_carry_what_the_elements_need(name):
    shape, sizes, access = ACCESSES[name]
    rng = np.random.default_rng(0)
    for _ in range(40):
        layout, split = random_split(rng, shape), random_split(rng, sizes)
        source = Shards(Buffer("sram", 0, layout.tile, DType.F32), layout)
        buffer = Buffer("sram", 4096, window(access, split.tile).shape, DType.F32)
        traffic = traffic_of(Fetch(source, split, access, buffer, "fetch", 0), FABRIC)
        links, received = counted(layout, split, access)
        np.testing.assert_allclose(traffic.links, links, atol=1e-6)
        assert {core: round(traffic.received[core]) for core in received} == received
        assert traffic.noc_bytes == pytest.approx(received.total())


@pytest.mark.parametrize("shape", [(20, 17), (19, 18), (16, 22), (22, 16), (1, 354)])
def test_a_mesh_uses_each_live_core_at_most_once(shape):
    machine = load_machine("dojo-d1")
    table = Mesh.fit(machine, *shape).table
    assert len(set(table)) == prod(shape)
    assert set(table).isdisjoint(machine.die.dead)


def test_links_between_dies_and_tiles_are_slower():
    machine = load_machine("dojo-tray")
    fabric = Fabric(machine, Mesh.fit(machine, 20, 17))
    east = fabric.link_rates.reshape(4, fabric.height, -1)[EAST, 0]
    assert (east[1], east[18], east[90], east[0], east[-1]) == (128e9, 2e12 / 20, 900e9 / 20, 900e9 / 20, 900e9 / 20)
