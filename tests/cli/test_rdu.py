"""The same commands, on a PCU/PMU machine."""

import csv
import json
import re
from pathlib import Path

import pytest

from tests.cli.support import dojoc, fields, refusal, saved
from tests.rdu.support import SMALL, residual_mlp

TARGET = ("-t", "sn10", *(f"--set={key}={value}" for key, value in SMALL.items()))


@pytest.fixture
def summary():
    return fields("compile", saved(residual_mlp(layers=4)[0]), *TARGET, "--save-plan", "plan.json")


def test_compile_run_and_check_agree(summary):
    assert summary["plan"]["sections"] == len(json.loads(Path("plan.json").read_text())["sections"]) > 1
    assert sum(summary["seconds_by_limit"].values()) == pytest.approx(summary["step_seconds"])
    assert fields("run", "model.dojo")["step_seconds"] == summary["step_seconds"]
    assert fields("check", "model.onnx", *TARGET, "--plan", "plan.json")["step_seconds"] == summary["step_seconds"]
    assert re.search(r"\d+ kernels in \d+ sections.*not validated on silicon", dojoc("run", "model.dojo").stdout, re.S)


@pytest.mark.usefixtures("summary")
def test_dis_lists_each_kind_of_unit():
    def listing(core):
        return dojoc("dis", "model.dojo", f"--core={core}").stdout

    assert re.search(
        r"The PCU at \(0,0\).*# kernel \d+: up0.*counters.*systolic .* = dot.*output", listing("0,0"), re.S
    )
    assert re.search(r"The PMU at \(1,0\).*buffer .* 0x000000:0x.*from load \d+ of ddr", listing("1,0"), re.S)
    assert re.search(r"load .*ddr 0x.*store .*to ddr 0x", listing("-1,0"), re.S)
    assert "X runs from 0 to 7" in refusal("dis", "model.dojo", "--core", "8,0")


def test_the_report_accounts_for_the_whole_step(summary):
    dojoc("report", "model.dojo", "--trace", "trace.json", "--csv", "layers.csv")
    rows = list(csv.DictReader(Path("layers.csv").read_text("utf-8-sig").splitlines()))
    reconfiguration = summary["seconds_by_limit"]["reconfiguration"]
    assert sum(float(row["seconds"]) for row in rows) + reconfiguration == pytest.approx(summary["step_seconds"])
    assert sum(float(row["flops"]) for row in rows) == summary["flops"]
    assert sum(float(row["dram_bytes"]) for row in rows) == summary["dram_bytes"]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    end = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
    assert end == pytest.approx(summary["step_seconds"] * 1e6, rel=0.01)


def test_a_sweep_over_sockets_is_never_slower():
    dojoc("sweep", saved(residual_mlp()[0]), *TARGET, "--vary", "sockets=1,2", "--jobs", "1", "-o", "rows.csv")
    one, two = csv.DictReader(Path("rows.csv").read_text("utf-8-sig").splitlines())
    assert (one["error"], two["error"], one["cores"], two["cores"]) == ("", "", "16", "32")
    assert float(two["step_seconds"]) <= float(one["step_seconds"])
