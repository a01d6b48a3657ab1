import csv
import json
from pathlib import Path

import pytest

from tests.cli.support import SMALL, dense, dojoc, refusal, saved


@pytest.fixture(autouse=True)
def program(in_empty_folder):
    dojoc("compile", saved(dense()), *SMALL, "--no-weights")


def test_writes_the_page_the_trace_and_the_table():
    assert dojoc("report", "model.dojo").stdout == "Wrote model.html.\n"
    dojoc("report", "model.dojo", "-o", "again.html", "--trace", "trace.json", "--csv", "layers.csv")
    assert Path("again.html").read_bytes() == Path("model.html").read_bytes()
    assert "project" in Path("model.html").read_text("utf-8")
    assert any("project" in event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"])
    (row,) = csv.DictReader(Path("layers.csv").read_text().splitlines())
    assert ("project" in row["layer"], float(row["flops"]), float(row["share_of_step"])) == (
        True,
        240,
        pytest.approx(1),
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["missing.dojo"], "missing.dojo"),
        (["model.onnx"], "model.onnx"),
        (["model.dojo", "-o", "model.dojo"], "it is the program"),
        (["model.dojo", "-o", "other.dojo"], "will not write over other.dojo"),
        (["model.dojo", "--trace", "model.html"], "it is the page"),
        (["model.dojo", "--csv", "nowhere/layers.csv"], "nowhere"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(args, cause):
    Path("other.dojo").write_bytes(b"kept")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in refusal("report", *args)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
