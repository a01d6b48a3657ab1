"""The description of a program for PCUs and PMUs, against its summary."""

from itertools import pairwise

import numpy as np
import pytest

from dojoc.report.page.colours import colour_of
from tests.report.examples import RDU_NAMES, described


@pytest.mark.parametrize("name", RDU_NAMES)
def test_the_layers_add_up_to_the_summary(name):
    program, description = described(name)
    summary = program.summary()
    seconds, flops, dram, noc = (
        sum(getattr(layer, key) for layer in description.layers)
        for key in ("seconds", "flops", "dram_bytes", "noc_bytes")
    )
    starting = sum(summary["seconds_by_limit"].get(limit, 0) for limit in ("reconfiguration", "launch"))
    assert seconds + starting == pytest.approx(summary["step_seconds"])
    assert flops == summary["flops"] + summary["plan"]["recomputed_flops"]
    assert (dram, noc) == pytest.approx((summary["dram_bytes"], summary["noc_bytes"]), abs=1)
    assert all(map(colour_of, summary["seconds_by_limit"]))


@pytest.mark.parametrize("name", RDU_NAMES)
def test_nothing_overlaps_or_exceeds_its_capacity(name):
    _, description = described(name)
    (lane,), roofs = description.lanes, description.roofline
    assert all(a.start + a.seconds == pytest.approx(b.start) for a, b in pairwise(lane.runs))
    assert all((curve.lasting <= curve.used).all() and (curve.used <= curve.capacity).all() for curve in lane.memory)
    assert all(np.nanmax(heat.shares) <= 1 + 1e-6 for scene in description.scenes for heat in scene.heat_maps)
    for layer in description.layers:
        assert layer.span_seconds >= max(layer.flops / roofs.peak_flops, layer.dram_bytes / roofs.dram_rate)
