from pathlib import Path

import pytest

from dojoc.cli.vary import axes_of
from dojoc.sweep import goals, workers
from dojoc.sweep.goals import Goal, Limit
from dojoc.sweep.run import Row, screened
from dojoc.sweep.search import Search
from dojoc.sweep.workload import load
from tests.cli.support import dense, dojoc, fields, refusal, saved
from tests.sweep.support import TABLES, InProcess, read_rows

GRID = ["--vary", "die.rows=1,2,3", "--vary", "core.sram=4MiB,64KiB,1MiB", "--set", "die.columns=2"]
SWEEP = ["sweep", "model.onnx", *GRID, "--strategy", "greedy"]


@pytest.fixture(autouse=True)
def compiled(tmp_path, monkeypatch):
    """The machines that were compiled for, in this process."""
    monkeypatch.chdir(tmp_path)
    saved(dense())
    machines = []

    async def loading(self, *arguments):
        return load(*arguments)

    async def timing(self, options, workload):
        machines.append(options.resolved)
        return await InProcess(None).time(options, workload)

    monkeypatch.setattr(workers.Workers, "load", loading)
    monkeypatch.setattr(workers.Workers, "time", timing)
    return machines


def test_points_beyond_a_limit_of_area_are_not_compiled_and_the_best_meets_every_limit(compiled):
    limits = ["--where", "area_mm2<=108", "--where", "flops_per_watt>3.25e7"]
    text = dojoc(*SWEEP, *limits, "--minimize", "step_seconds", "--save-plans", "plans").stdout
    rows = read_rows()
    within = [float(row["area_mm2"]) <= 108 for row in rows]
    assert 0 < sum(within) < 9 and [bool(row["step_seconds"]) for row in rows] == within
    assert all(machine.area.total(machine.parts) <= 108 for machine in compiled)
    meeting = [row for row in rows if row["step_seconds"] and float(row["flops_per_watt"]) > 3.25e7]
    assert [row for row in rows if not row["breaks"]] == meeting and len(meeting) < sum(within)
    number = 1 + rows.index(best := min(meeting, key=lambda row: float(row["step_seconds"])))
    assert f"Best: row {number} " in text and f"breaking a limit: {9 - sum(within)} of 9 points" in text
    again = fields("compile", "model.onnx", "-t", f"plans/row-{number}.toml", "--plan", f"plans/row-{number}.json")
    assert again["step_seconds"] == float(best["step_seconds"])
    assert set(goals.FIGURES) >= {key for key, value in again.items() if isinstance(value, int | float)}


def test_a_search_resumes_and_goes_on(compiled):
    search = [*SWEEP, "--where", "area_mm2<=112", "--maximize", "flops_per_watt", "--points"]
    assert "Searched 3 of 9 points." in dojoc(*search, 3).stdout
    first, count = read_rows(), len(compiled)
    assert len({(row["die.rows"], row["core.sram"]) for row in first if float(row["area_mm2"]) <= 112}) == 3
    assert "Resumed" in dojoc(*search, 3).stdout and (read_rows(), len(compiled)) == (first, count)
    dojoc(*search, 8)
    rows = read_rows()
    assert len(rows) == 7
    assert [row["own_step_seconds"] for row in rows[:3]] == [row["own_step_seconds"] for row in first]


def searched(seed):
    """A bowl on a million points, whose bottom lies beyond a limit."""
    keys = ["noc.hop_cycles", "noc.setup_cycles", "core.issue_cycles"]
    axes = axes_of([f"{key}={','.join(map(str, range(100)))}" for key in keys], TABLES, "model.onnx")
    limits, rows = [Limit.parse("noc.hop_cycles<60", keys)], []
    search = Search(TABLES, axes, limits, Goal("step_seconds", False), 30, seed)
    while points := search.next_points(rows):
        for point in points:
            assert not isinstance(screened(point, limits), Row)
            rows.append(Row(point, summary={"step_seconds": sum((int(n) - 65) ** 2 for n in point.cells.values())}))
    return [row.seconds for row in rows]


def test_a_search_is_seeded_and_closes_in():
    costs = searched(1)
    assert len(costs) == 30 and costs == searched(1) != searched(2)
    assert sum(costs[-10:]) < sum(costs[:10]) / 2


@pytest.mark.parametrize(
    ("text", "cell", "is_met"),
    [
        ("step_seconds <= 5ms", 0.005, True),
        ("step_seconds<5 ms", 0.005, False),
        ("price_dollars\N{LESS-THAN OR EQUAL TO}$20,000", 19_000.0, True),
        ("area_mm2<=645mm2", None, False),
        ("utilization>=50%", 0.6, True),
        ("core.sram>1MiB", "1.25MiB", True),
        ("core.sram==1024KiB", "1MiB", True),
        ("bottleneck!=DRAM", "DRAM", False),
    ],
)
def test_limits_as_people_write_them(text, cell, is_met):
    limit = Limit.parse(text, ["core.sram"])
    assert (limit.excess({limit.key: cell}) is None) == is_met


@pytest.mark.parametrize(
    ("args", "cause", "status"),
    [
        (["--where", "area<=645"], "area_mm2", 2),
        (["--where", "area_mm2"], "KEY<=VALUE", 2),
        (["--where", "watts<=4ms"], "suits watts", 2),
        (["--where", "area_mm2<=6,45"], "not a number", 2),
        (["--where", "watts<=nan"], "not a number", 2),
        (["--points", "3"], "needs a goal", 2),
        (["--minimize", "watts", "--maximize", "flops"], "not both", 2),
        (["--minimize", "run_dollars"], "--steps", 2),
        (["--where", "area_mm2<=1"], "the nearest breaks area_mm2<=1 (it is 104.", 1),
        (["--where", "area_mm2<=1", "--minimize", "watts", "--points", "2"], "the nearest breaks", 1),
        (["--where", "price_dollars<1e9", "-t", "wormhole"], "it is unknown", 1),
    ],
)
def test_a_refusal_comes_before_any_work(args, cause, status, compiled):
    assert cause in refusal(*SWEEP, *args, status=status)
    assert not compiled and [path.name for path in Path().iterdir()] == ["model.onnx"]


@pytest.mark.slow
def test_a_cluster_searches_the_same_points():
    from distributed import LocalCluster

    search = [*SWEEP, "--vary", "matrix.units=1,2", "--minimize", "energy_joules", "--points", "10"]
    dojoc(*search, "-o", "here.csv")
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0", "processes": False}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster:
        dojoc(*search, "-o", "there.csv", "--scheduler", cluster.scheduler_address)
    assert read_rows("there.csv") == read_rows("here.csv") and len(read_rows("here.csv")) == 10
