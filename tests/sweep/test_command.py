import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

from dojoc.cli.vary import axes_of
from dojoc.frontend.onnx import import_onnx
from dojoc.sweep import processes, workers
from dojoc.sweep.plot import _costs, pareto_front
from tests.cli.support import SMALL, dense, dojoc, fields, model, refusal, saved
from tests.sweep.support import TABLES, InProcess, read_rows, swept

OPERATORS = """
import os, dojort

def cost(d):
    if d == 7:
        os.kill(os.getpid(), 9)
    return 3 * d

cube = dojort.operator("sweep::cube", "b[d] -> b[d]", cost=cost)(lambda x: x**3)
cube.gradient("x", cost=lambda d: 50 * d)(lambda x, dy: 3 * x * x * dy)
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workers.Workers, "close", lambda self: None)  # Later tests reuse the processes.


@pytest.fixture(autouse=True, scope="module")
def no_process_left():
    yield
    processes.stop_idle()


def sweep(proto, *args, status=0):
    return dojoc("sweep", saved(proto).resolve(), "-j", 1, *SMALL, *args, status=status)


def with_operator(text, **weights):
    Path("cubes.py").write_text(OPERATORS)
    proto = model(text, **weights)
    proto.opset_import.add(domain="sweep", version=1)
    return proto


def test_rows_are_in_order_and_agree_with_compile():
    result = sweep(dense("n"), "--vary", "n=8,2", "--vary", "core.sram=64 KiB, 8, =1+1", "--precision", "bf16")
    rows = read_rows()
    assert [(row["n"], row["core.sram"]) for row in rows] == [(n, s) for n in "82" for s in ("64 KiB", "8", "'=1+1")]
    assert "does not fit" in rows[1]["error"] and "not a valid size" in rows[2]["error"] and not rows[1]["step_seconds"]
    summary = fields("compile", "model.onnx", *SMALL, "--dim", "n=2", "--set", "core.sram=64KiB", "--precision", "bf16")
    numbers = {key: value for key, value in summary.items() if isinstance(value, int | float)}
    assert {key: float(rows[3][key]) for key in numbers} == numbers and not rows[3]["error"]
    assert "Row 2 failed" in result.stdout and Path("model.png").read_bytes().startswith(b"\x89PNG")


def test_it_resumes_and_reuses_only_what_is_the_same(monkeypatch):
    timed, time_point = [], workers.Workers.time

    async def counted(self, options, workload):
        timed.append(options)
        return await time_point(self, options, workload)

    def timings(proto, *args):
        timed.clear()
        sweep(proto, "--vary", "strategy=auto,data,greedy", "-t", "mine.toml", *args)
        return len(timed)

    monkeypatch.setattr(workers.Workers, "time", counted)
    monkeypatch.setattr("dojoc.sweep.plot.write_plot", lambda *args: None)
    Path("base.toml").write_text('extends = "dojo-d1"')
    Path("mine.toml").write_text('extends = "base.toml"')
    assert timings(dense()) == 3
    rows, journal = read_rows(), Path("model.csv.journal")
    journal.write_bytes(journal.read_bytes()[:-20])
    assert (timings(dense()), timings(dense()), read_rows()) == (1, 0, rows)
    assert timings(dense(), "--precision", "bf16") == timings(dense("5")) == 3
    Path("base.toml").write_text('extends = "dojo-d1"\ncore.clock = "1GHz"')
    assert timings(dense()) == 3 and read_rows() != rows


def test_a_point_that_kills_its_process_is_a_row():
    proto = with_operator("g (float[4, d] x) => (float[4, d] y) { y = sweep.cube(x) }")
    sweep(proto, "--ops", Path("cubes.py").resolve(), "--vary", "dim.d=6,7,8", "--plot", "front.svg")
    assert ["killed by signal 9" in row["error"] for row in read_rows()] == [False, True, False]
    assert [bool(row["step_seconds"]) for row in read_rows()] == [True, False, True]


@pytest.mark.parametrize("name", ["model.csv", "model.png", "model.csv.journal"])
def test_unrelated_files_are_kept(name):
    Path(name).write_text("name,error\n")
    assert f"will not write over {name}" in refusal("sweep", saved(dense()), "--vary", "precision=bf16")
    assert Path(name).read_text() == "name,error\n"


@pytest.mark.parametrize(("targets", "size"), [("dojo-d1,dojo-tile", "cores"), ("dojo-d1,sn10", "peak in bf16")])
def test_unlike_machines_are_sized_by_their_peak(targets, size, tmp_path):
    rows = swept(InProcess(import_onnx(dense())), tmp_path, f"target={targets}")
    assert [cost.label for cost in _costs([], rows)] == [size, "energy of a step"]


def test_refusals(monkeypatch):
    assert "did you mean 'core.sram'" in refusal("sweep", saved(dense()), "--vary", "core.srma=1,2")
    for vary in ("core.sram", "core.sram=1,,2", "die.dead=[[1,2]", "slice=2", "dim.n=x"):
        assert "--vary" in refusal("sweep", "model.onnx", "--vary", vary, status=2)
    assert "varied twice" in refusal("sweep", "model.onnx", "--vary", "n=1", "--vary", "dim.n=2", status=2)
    Path("absent.csv").write_text(earlier := "n,bottleneck,own_step_seconds,borrowed,error\n1,,,,\n")
    assert "cannot read" in dojoc("sweep", Path("absent.onnx").resolve(), "--vary", "n=1", status=1).stderr
    assert Path("absent.csv").read_text() == earlier
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "dojoc[cluster]" in refusal("sweep", "model.onnx", "--vary", "n=1", "--scheduler", "tcp://127.0.0.1:1")


@pytest.mark.parametrize(
    ("text", "file", "expected"),
    [
        ("die.dead=[], [[1,2],[0,0]]", "m.onnx", ("overrides", "die.dead", ([], [[1, 2], [0, 0]]))),
        ("sockets=1,8", "m.py:f", ("overrides", "sockets", (1, 8))),
        ("slice=2x1,default", "m.onnx", ("slice", None, ((2, 1), None))),
        ("time-limit=1,2", "m.onnx", ("time_limit", None, ("1", "2"))),
        ("shape.in.0=1x3,(2,3)", "m.onnx", ("shapes", "in.0", ((1, 3), (2, 3)))),
        ("size='a,b',small,3", "m.py:f", ("args", "size", ("a,b", "small", 3))),
        ("dim.target=3", "m.py:f", ("dims", "target", (3,))),
    ],
)
def test_keys_and_values(text, file, expected):
    (axis,) = axes_of([text], TABLES, file)
    assert (axis.keyword, axis.entry, axis.values) == expected


def test_the_pareto_front():
    assert pareto_front([(2, 5), (1, 9), (3, 5), (2, 6), (4, 1), (1, 9)]) == [1, 5, 0, 4]


def test_a_cluster_without_the_files_loses_a_worker_and_no_row(monkeypatch):
    from distributed import LocalCluster

    monkeypatch.setattr(workers.Workers, "close", lambda self: processes.stop_idle())
    processes.stop_idle()  # They are in other folders.
    proto = with_operator("g (float[4, 6] x) => (float[4, 5] y) { h = MatMul(x, w) y = sweep.cube(h) }", w=(6, 5))
    onnx.save(proto, "model.onnx", save_as_external_data=True, size_threshold=0)
    Path("base.toml").write_text('extends = "dojo-d1"\ndie.columns = 3\ndie.rows = 2')
    Path("mine.toml").write_text('extends = "base.toml"')
    Path("elsewhere").mkdir()
    options = ["model.onnx", "-t", "mine.toml", "--ops", "cubes.py", "--train", "sgd", "--loss", "mse"]
    rates = ["0.1", "0.2", "0.3", "0.4", "0.5", "0.6"]
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=0, **local) as cluster, ThreadPoolExecutor(1) as background:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--no-nanny"]
        command += ["--nthreads=1", "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        both = [subprocess.Popen([*command, f"--name=w{n}"], cwd="elsewhere", env=environment) for n in range(2)]

        def kill_one_at_work():
            deadline = time.monotonic() + 120
            while time.monotonic() < deadline:
                for worker in list(cluster.scheduler.workers.values()):
                    if any(str(task.key).startswith("run_job") for task in list(worker.processing)):
                        time.sleep(0.1)
                        return both[int(worker.name[1:])].kill()
                time.sleep(0.01)
            raise TimeoutError

        try:
            cluster.wait_for_workers(2, timeout=120)
            killed = background.submit(kill_one_at_work)
            dojoc("sweep", *options, "--vary", f"lr={','.join(rates)}", "--scheduler", cluster.scheduler_address)
            killed.result()
            assert {worker.poll() for worker in both} == {None, -signal.SIGKILL}
        finally:
            for worker in both:
                worker.kill()
                worker.wait()
    seconds = fields("compile", *options)["step_seconds"]
    assert [(row["lr"], float(row["step_seconds"]), row["error"]) for row in read_rows()] == [
        (lr, seconds, "") for lr in rates
    ]
