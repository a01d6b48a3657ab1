import json
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

from dojoc.report import trace
from dojoc.report.coarse import envelope, fewer_slices
from dojoc.report.text import printable
from tests.report.examples import HOSTILE_NAMES, NAMES, RDU_NAMES, checkerboard, described


def tracks_of(description):
    """Each one's slices, by the names of its process and its thread."""
    events = json.loads(trace.chrome_trace(description))["traceEvents"]
    processes = {e["pid"]: e["args"]["name"].removesuffix(" (modelled)") for e in events if e["name"] == "process_name"}
    threads = {e["tid"]: (processes[e["pid"]], e["args"]["name"]) for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[threads[event["tid"]]].append(event)
    assert all(a["ts"] < a["ts"] + a["dur"] < b["ts"] for slices in tracks.values() for a, b in pairwise(slices))
    return tracks, len(events)


@pytest.mark.parametrize("name", [name for name in NAMES + RDU_NAMES if "empty" not in name])
def test_each_stage_has_tracks_that_end_with_the_step(name):
    program, description = described(name)
    tracks, _ = tracks_of(description)
    assert tracks.keys() >= {(lane.name, each) for lane in description.lanes for each in ("compute", "network", "DRAM")}
    end = max(slices[-1]["ts"] + slices[-1]["dur"] for slices in tracks.values())
    assert end == pytest.approx(program.timing.seconds * 1e6, abs=1e-3)


def test_slices_have_the_layers_names():
    tracks, _ = tracks_of(described("hostile")[1])
    assert {event["name"] for event in tracks["the machine", "compute"]} == set(map(printable, HOSTILE_NAMES))


@pytest.mark.parametrize(("layers", "runs"), [(40, 30), (3000, 2), (2, 3000)])
def test_a_long_step_is_merged_but_keeps_its_work(layers, runs, monkeypatch):
    monkeypatch.setattr(trace, "_MOST_EVENTS", 2000)
    description = checkerboard(layers, lanes=2, runs=runs)
    tracks, events = tracks_of(description)
    assert events <= 2000
    expected = runs * sum(each.seconds * each.load for each in description.details[0]["DRAM"])
    assert sum(e["dur"] * e["args"]["load"] for e in tracks["lane 1", "DRAM"]) == pytest.approx(
        expected * 1e6, rel=1e-3
    )
    if layers == 40:  # The first run keeps its detail.
        assert [e["name"].endswith("and others") for e in tracks["lane 0", "compute"][:40]] == [False] * 40


@pytest.mark.parametrize("most", [1, 2, 7, 100])
def test_merging_keeps_its_bound(most):
    merged = fewer_slices(checkerboard(500).details[0]["compute"], most)
    assert len(merged) <= most and sum(each.parts for each in merged) == 500


def test_an_envelope_keeps_every_peak():
    times, levels = envelope(np.arange(8.0), np.array([1, 9, 2, 3, 3, 3, 7, 0]), width=4)
    assert (times.tolist(), levels.tolist()) == ([0, 3, 4, 7], [9, 3, 7, 0])
