"""The description of a mesh program, against its summary and against sums worked out here."""

from itertools import pairwise

import numpy as np
import pytest

import dojoc
from dojoc.report.describe import describe
from dojoc.report.description import Kind
from tests.dojort.programs import ONE_STAGE
from tests.frontend.onnx.models import parse
from tests.machines import small
from tests.report.examples import NAMES, chain, described


def covered(cells, grid):
    nodes = np.zeros(grid.kinds.shape, int)
    for patch in cells:
        nodes[patch.y : patch.y + len(patch.mask), patch.x : patch.x + patch.mask.shape[1]] += patch.mask
    return nodes


def heat(description, name):
    return next(each.shares for each in description.scenes[0].heat_maps if each.name == name)


def work(description, track):
    """Busy seconds on a track of the first lane."""
    runs = [run for run in description.lanes[0].runs if run.detail is not None]
    return sum(each.seconds * each.load for run in runs for each in description.details[run.detail].get(track, ()))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "training"])
def test_the_layers_add_up_to_the_summary(name):
    program, description = described(name)
    summary, launch = program.summary(), program.code.machine.launch_seconds

    def total(key):
        return sum(getattr(layer, key) for layer in description.layers)

    assert total("seconds") + launch == pytest.approx(summary["step_seconds"])
    assert total("flops") == summary["flops"] + summary["plan"]["recomputed_flops"]
    assert (total("dram_bytes"), total("noc_bytes")) == pytest.approx(
        (summary["dram_bytes"], summary["noc_bytes"]), abs=1
    )
    assert total("energy_joules") + summary["joules_by_unit"].get("idle", 0) == pytest.approx(summary["energy_joules"])


@pytest.mark.parametrize("name", NAMES)
def test_the_placement_is_the_cores_that_compute(name):
    program, description = described(name)
    grid, summary = description.grid, program.summary()
    regions = covered([patch for region in description.scenes[0].regions for patch in region.cells], grid)
    layers = covered([patch for layer in description.layers for patch in layer.cells], grid)
    assert (grid.kinds == Kind.CORE).sum() == summary["cores"]
    assert regions.sum() == summary["cores_used"] == regions[grid.kinds == Kind.CORE].astype(bool).sum()
    np.testing.assert_array_equal(layers > 0, regions > 0)
    np.testing.assert_array_equal(heat(description, "Compute") > 0, regions > 0)


@pytest.mark.parametrize("name", NAMES)
def test_nothing_overlaps_or_exceeds_its_capacity(name):
    program, description = described(name)
    summary = program.summary()
    slack = 1e-9 * summary["step_seconds"]
    tracks = [track for detail in description.details for track in detail.values()]
    for items in (*tracks, *(lane.runs for lane in description.lanes)):
        assert all(a.start + a.seconds <= b.start + slack for a, b in pairwise(items))
    assert all(0 < each.load <= 1 + 1e-9 for track in tracks for each in track)
    ends = [run.start + run.seconds for lane in description.lanes for run in lane.runs]
    assert max(ends, default=0) == pytest.approx(summary["step_seconds"])
    assert all(np.nanmax(each.shares) <= 1 for each in description.scenes[0].heat_maps)
    sram, dram = (max(lane.memory[at].used.max() for lane in description.lanes) for at in (0, 1))
    assert 0.5 * summary["sram_peak_bytes"] <= sram <= summary["sram_peak_bytes"]
    assert np.nanmax(heat(description, "SRAM")) == pytest.approx(sram / summary["sram_bytes"])
    assert dram <= summary["dram_peak_bytes"]
    assert all(curve.used[0] == curve.used[-1] == curve.lasting for lane in description.lanes for curve in lane.memory)


def test_the_busiest_stage_idles_for_the_bubble():
    program, description = described("training")
    summary, lane = program.summary(), description.lanes[program.timing.stage]
    idle = summary["step_seconds"] - sum(run.seconds for run in lane.runs)
    assert idle == pytest.approx(summary["seconds_by_limit"]["pipeline bubble"])
    assert {"all-reduce", "links between stages"} < {run.name for run in lane.runs}
    assert len(description.scenes[0].regions) == 4
    assert sum(layer.flops for layer in description.layers) == summary["flops"] + summary["plan"]["recomputed_flops"]


def test_a_stream_through_a_row_of_cores_by_hand():
    """Each of four cores negates a quarter, in a loop that the clock extrapolates. Data enters from the west."""
    elements, link, dram = 2**18, 1e9, 4e9
    model = parse(f"g (float[{elements}] x) => (float[{elements}] y) {{ y = Neg(x) }}")
    overrides = small(4, 1, noc__bandwidth=link, dram__bandwidth=dram, core__clock=1e8, core__sram=8192)
    plan = dojoc.compile(model, overrides=overrides, **ONE_STAGE).code.plan
    for op in plan["stages"][0]["ops"].values():
        op |= {"y": [1], "x": [4], "trips": [256]}
    description = describe(dojoc.compile(model, overrides=overrides, plan=plan))
    step, size = description.summary["step_seconds"], 4 * elements
    assert heat(description, "Links")[0] * step == pytest.approx(np.array([4, 3, 2, 1]) / 4 * size / link)
    assert heat(description, "Network ports")[0] * step == pytest.approx([size / 4 / link] * 4)
    assert heat(description, "Compute")[0] * step == pytest.approx([elements / 4 / 1e8] * 4)
    assert heat(description, "SRAM")[0] * 8192 == pytest.approx([4 * 1024] * 4)  # Two double buffers
    assert work(description, "compute") == pytest.approx(elements / 4 / 1e8)
    assert work(description, "DRAM") == pytest.approx(2 * size / dram, rel=0.01)
    assert len(description.details[0]["compute"]) < 30


def test_sram_is_counted_only_where_and_while_it_is_live():
    """The activations take turns at two addresses, on the first core alone."""
    model, overrides = chain("abcdef", 64, 16), small(2, 1)
    plan = dojoc.compile(model, overrides=overrides, **ONE_STAGE).code.plan
    for op in plan["stages"][0]["ops"].values():
        op |= {"y": [1, 1, 1], "x": [1, 1, 1], "trips": [1, 1, 1]}
    description = describe(dojoc.compile(model, overrides=overrides, plan=plan))
    curve = description.lanes[0].memory[0]
    assert (curve.lasting, curve.used.max() - curve.lasting) == (6 * 16 * 16 * 4, 2 * 64 * 16 * 4)
    assert heat(description, "SRAM")[0, 1] == 0


def test_dead_cores_and_dies_are_marked():
    overrides = small(2, 2, [[1, 0]], tile__columns=2, tile__rows=2, system__dead=[[0, 1]])
    kinds = describe(dojoc.compile(chain("a"), overrides=overrides)).grid.kinds
    assert (kinds == Kind.DEAD).astype(int).tolist() == [[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 0, 1], [1, 1, 0, 0]]
