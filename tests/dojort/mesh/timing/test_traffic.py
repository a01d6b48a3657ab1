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
from dojort.mesh.instructions import Buffer, Fetch, Shards, Store
from dojort.mesh.split import Axis, Split, window
from dojort.mesh.timing.demand import demand_of
from dojort.mesh.timing.traffic import traffic_of

ROWS, COLUMNS = 4, 6
MACHINE = load_machine("dojo-d1", {"die.rows": ROWS, "die.columns": COLUMNS, "die.dead": [], "noc.packet": 1})
FABRIC = Fabric(MACHINE, Mesh.fit(MACHINE, ROWS, COLUMNS))


def torus(rows, columns, **overrides):
    """Of so many chips."""
    machine = load_machine("tpu-v2", {"tile.rows": rows, "tile.columns": columns, "noc.packet": 1, **overrides})
    return Fabric(machine, Mesh.fit(machine, 1, 2))


# Each with the space that is read
FABRICS = {
    "mesh": (FABRIC, "sram"),
    "torus": (torus(4, 3), "dram"),
    "odd torus": (torus(5, 4, **{"die.shared_edges": False}), "sram"),
    "cylinder": (torus(6, 3, **{"system.slice": (3, 4)}), "dram"),
}


def random_split(rng, sizes):
    axes = []
    for side, options in [("y", [(), (3,), (4,), (2, 2)]), ("x", [(), (5,), (2, 3), (3, 2)])]:
        counts = options[rng.integers(len(options))]
        axes += [Axis(side, prod(counts[at + 1 :]), n, int(rng.integers(len(sizes)))) for at, n in enumerate(counts)]
    tile = tuple(-(-size // prod(a.count for a in axes if a.factor == f)) for f, size in enumerate(sizes))
    return Split(sizes, tile, tuple(axes))


def cores(split):
    return itertools.product(range(split.extent("y")), range(split.extent("x")))


def walk(start, end, ring, ties_ahead):
    """(whether it points to higher positions, its number) of each link on the way. `ring` is a length, or None."""
    hops = end - start
    if ring:
        hops %= ring
        hops -= ring * (2 * hops > ring or (2 * hops == ring and not ties_ahead))
    links = range(start + 1, start + hops + 1) if hops > 0 else range(start + hops + 1, start + 1)
    return [(hops > 0, link % ring if ring else link) for link in links]


def counted(layout, split, access, fabric):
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
    links, received, read = fabric.no_loads(), Counter(), np.zeros((fabric.rows, fabric.columns))
    down, across = (side if wraps else None for side, wraps in zip(read.shape, fabric.machine.wraps))
    for (element, _), group in readers.items():
        y0, x0 = owner[element]
        read[y0, x0] += 4
        received.update(dict.fromkeys(group, 4))
        for ties_ahead in (False, True):
            tree = set()
            for y, x in group:
                tree |= {(EAST if ahead else WEST, y0, at) for ahead, at in walk(x0, x, across, ties_ahead)}
                if not (fabric.machine.die.shared_edges and x % 2 and (y, x - 1) in group):
                    tree |= {(SOUTH if ahead else NORTH, at, x) for ahead, at in walk(y0, y, down, ties_ahead)}
            for link in tree:
                links[link] += 2
    return links, received, read


ACCESSES = {
    "matmul": ((7, 9), (7, 5, 9), Access.plain([0, 2])),
    "transposed": ((7, 9), (9, 7), Access.plain([1, 0])),
    "halo": ((5, 11), (5, 6, 5), Access((Index((0,), ((0, 1),)), Index((1,), ((1, 2), (2, 1)), -2)))),
    "heads": ((5, 12), (3, 5, 4), Access((Index((0,), ((1, 1),)), Index((1,), ((0, 4), (2, 1)))))),
    "merged": ((3, 4, 5), (4, 15, 2), Access((Index((1,), ((0, 1),)), Index((2, 0), ((1, 1),))))),
    "reversed": ((13,), (6, 3), Access((Index((0,), ((0, -2),), 12),))),
}


@pytest.mark.parametrize("name", ACCESSES)
@pytest.mark.parametrize(("kind", "as_wafer"), [*((kind, False) for kind in FABRICS), ("mesh", True), ("torus", True)])
def test_links_and_ports_carry_what_the_elements_need(name, kind, as_wafer, monkeypatch):
    if as_wafer:
        monkeypatch.setattr("dojort.mesh.timing.traffic._LARGEST_TABLE", 0)
    (shape, sizes, access), (fabric, space) = ACCESSES[name], FABRICS[kind]
    rng = np.random.default_rng(0)
    for _ in range(25):
        layout, split = random_split(rng, shape), random_split(rng, sizes)
        source = Shards(Buffer(space, 0, layout.tile, DType.F32), layout)
        buffer = Buffer("sram", 4096, window(access, split.tile).shape, DType.F32)
        traffic = traffic_of(Fetch(source, split, access, buffer, "fetch", 0), fabric)
        links, received, read = counted(layout, split, access, fabric)
        np.testing.assert_allclose(traffic.dram.reshape(read.shape) if space == "dram" else traffic.sent, read)
        np.testing.assert_allclose(traffic.links, links, atol=1e-6)
        assert {core: round(traffic.received[core]) for core in received} == received
        assert traffic.noc_bytes == pytest.approx(received.total())


@pytest.mark.parametrize("shape", [(20, 17), (19, 18), (16, 22), (22, 16), (1, 354)])
def test_a_mesh_uses_each_live_core_at_most_once(shape):
    machine = load_machine("dojo-d1")
    table = Mesh.fit(machine, *shape).table
    assert len(set(table)) == prod(shape)
    assert set(table).isdisjoint(machine.die.dead)


def test_a_slice_is_a_ring_only_where_it_spans_the_pod():
    def wraps(columns, rows):
        return load_machine("tpu-v2", {"system.slice": (columns, rows)}).wraps

    assert (wraps(16, 16), wraps(16, 4), wraps(4, 16), wraps(15, 15)) == (
        (True, True),
        (False, True),
        (True, False),
        (False, False),
    )


def reduction(fabric, side, count):
    """`count` cores along `side` each hold a partial sum of 8 MB, and end with a part of the total."""
    length = 2**21
    split = Split((length, count), (length, 1), (Axis(side, 1, count, 1),))
    layout = Split((length,), (length // count,), (Axis(side, 1, count, 0),))
    target = Shards(Buffer("sram", 0, layout.tile, DType.F32), layout)
    return demand_of(Store(Buffer("sram", 0, (length,), DType.F32), split, target, "add", "store", 0), fabric)


@pytest.mark.parametrize(("side", "count", "on_a_line"), [("y", 16, 15 / 16), ("x", 32, 30 / 32)])
def test_a_ring_halves_a_reduction(side, count, on_a_line):
    ring, line = (reduction(torus(16, 16, **{"system.wrap": wrap}), side, count) for wrap in (True, False))
    assert line.seconds == pytest.approx(2**23 * on_a_line / 62e9)
    assert ring.seconds == pytest.approx(2**23 * (count - 1) / count / 2 / 62e9)
    setup, chip = 200 / 700e6, 500e-9 + (side == "x") * 20 / 700e6
    assert (ring.latency - setup, line.latency - setup) == pytest.approx((2 * 8 * chip, 2 * 15 * chip), rel=0.01)


@pytest.mark.parametrize(("columns", "copies"), [(1, 1), (2, 2)])
def test_the_cores_of_a_chip_share_its_link(columns, copies):
    """Each core of the first chip swaps a megabyte with the one below it."""
    axes = (Axis("y", 1, 2, 0), *[Axis("x", 1, 2, 1)] * (columns - 1))
    layout = Split((2, columns, 2**18), (1, 1, 2**18), axes)
    flipped = Access((Index((0,), ((0, -1),), 1), *Access.plain(range(3)).indexes[1:]))
    buffer = Buffer("sram", 0, layout.tile, DType.F32)
    demand = demand_of(Fetch(Shards(buffer, layout), layout, flipped, buffer, "fetch", 0), torus(4, 4))
    assert demand.seconds == pytest.approx(copies * 2**20 / 62e9)


def test_a_core_reads_its_own_dram_without_the_links():
    layout = Split((8, 2**18), (1, 2**18), (Axis("y", 1, 2, 0), Axis("x", 1, 4, 0)))
    home, buffer = (Buffer(space, 0, layout.tile, DType.F32) for space in ("dram", "sram"))
    fetch = Fetch(Shards(home, layout), layout, Access.plain(range(2)), buffer, "load", 0)
    demand = demand_of(fetch, torus(4, 4))
    assert (demand.limit, demand.seconds) == ("DRAM", pytest.approx(2**20 / 350e9))
    assert not traffic_of(fetch, torus(4, 4)).links.any()


def test_links_between_dies_and_tiles_are_slower():
    machine = load_machine("dojo-tray")
    fabric = Fabric(machine, Mesh.fit(machine, 20, 17))
    east = fabric.link_rates.reshape(4, fabric.height, -1)[EAST, 0]
    assert (east[1], east[18], east[90], east[0], east[-1]) == (128e9, 2e12 / 20, 900e9 / 20, 900e9 / 20, 900e9 / 20)
