"""Regions in two dimensions: the memory that they reach, and where they are placed."""

import itertools

import numpy as np
import pytest

import dojoc
from benchmarks.real_models import dims, onnx_file
from dojoc.mesh.pipeline.placement import Placement, packed, room_for
from dojort.machine.load import load_machine
from dojort.machine.mesh import EAST, Fabric, Mesh
from dojort.machine.region import Floorplan, Rectangle, faults_of

TRAY = load_machine("dojo-tray")


def dies(x, y, columns=1, rows=1):
    return Rectangle(18 * x, 20 * y, 18 * columns, 20 * rows)


def test_a_region_in_the_corner_is_the_slice_of_its_size():
    own = Floorplan(TRAY, [area := dies(0, 0, 7, 6)]).machine_of(area)
    part = load_machine("dojo-tray", {"system.slice": (7, 6)})
    assert (own.cores, own.dram_bytes, own.dram, own.setting) == (part.cores, part.dram_bytes, part.dram, part.setting)


def test_regions_in_a_row_share_its_dram_and_the_inner_one_loads_its_neighbours_links():
    areas = [dies(x, 0, 5, 5) for x in (0, 5, 10)]
    west, middle, east = map(Floorplan(TRAY, areas).machine_of, areas)
    alone = Floorplan(TRAY, areas[:1]).machine_of(areas[0])
    assert [own.setting.dram_ends for own in (west, middle, east)] == [(0,), (0, 1), (1,)]
    for own in (west, middle, east):
        assert own.dram_rate == pytest.approx(10 * 800e9 / 3)
    assert middle.dram.latency > west.dram.latency + 2 * (4 * 100e-9 + 200e-9)

    def across_an_edge(own):
        fabric = Fabric(own, Mesh.fit(own, 20, 17))
        return fabric.link_rates.reshape(4, fabric.height, -1)[EAST, :20, 18].sum()

    assert across_an_edge(middle) == across_an_edge(alone) == pytest.approx(2e12)
    assert across_an_edge(west) == pytest.approx(2e12 - 800e9 / 3, rel=1e-3)


@pytest.mark.parametrize("dead", [[0, 0], [2, 2], [4, 1]])
def test_a_dead_die_costs_only_itself(dead):
    tile = load_machine("dojo-tile", {"system.dead": [dead]})
    assert room_for(tile, (18, 20)) == 24
    areas = packed(tile, [(18, 20)] * 24)
    assert not list(faults_of(tile, areas))
    assert sum(Floorplan(tile, areas).machine_of(area).dram_bytes for area in areas) <= tile.dram_bytes


def test_a_region_is_a_ring_where_it_spans_a_torus():
    pod = load_machine("tpu-v2")
    areas = [Rectangle(0, 0, pod.width, 4), Rectangle(0, 4, 4, 4)]
    assert [Floorplan(pod, areas).machine_of(area).wraps for area in areas] == [(False, True), (False, False)]


@pytest.mark.parametrize("seed", range(9))
def test_placement_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    target, overrides = [
        ("dojo-tile", {"tile.columns": 3, "tile.rows": 2}),
        ("dojo-tile", {"tile.columns": 3, "tile.rows": 3, "system.dead": [[1, 1]], "dram.sides": 2}),
        ("tpu-v3", {"tile.columns": 4, "tile.rows": 2}),
    ][seed % 3]
    machine = load_machine(target, overrides)
    width, height = machine.die.columns, machine.die.rows
    start = packed(machine, [(width * (1 + seed % 2), height), *[(width, height)] * 3])
    flows = [(rng.choice(4, rng.integers(2, 4), replace=False).tolist(), 10.0 * rng.integers(1, 11)) for _ in range(5)]
    problem = Placement.around(machine, start, [([0, 1], 100.0), *flows], (10.0 * rng.integers(0, 6, 4)).tolist())
    sound = (areas for areas in itertools.product(*problem.places) if len(set(areas)) == 4)
    best = next(areas for areas in sorted(sound, key=problem.cost) if not any(faults_of(machine, areas)))
    found = problem.solved(start, effort=1000)
    assert not list(faults_of(machine, found))
    assert problem.cost(found) == pytest.approx(problem.cost(best))


def test_faster_dram_does_not_slow_the_regions_that_its_traffic_crosses():
    shape = {"replicas": 32, "stages": 1, "microbatches": 1, "precision": "bf16", "dims": dims("minilm", 32)}
    program = dojoc.compile(onnx_file("minilm"), target="dojo-tile", weights=False, **shape)
    assert any(any(program.code.machine_of(each).setting.passing) for each in program.code.stages[0].regions)
    summary = program.summary()
    assert summary["seconds_if_doubled"]["dram"] <= 1.005 * summary["step_seconds"]
