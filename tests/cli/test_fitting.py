"""A model that does not fit is told what would, and that is true."""

import re

import pytest

from tests.cli.support import dojoc, model, refusal, saved
from tests.rdu.support import SMALL

MESH = ["--set", "die.columns=2", "--set", "die.rows=1", "--strategy", "greedy"]
RDU = ["-t", "sn10", "--strategy", "greedy", *(f"--set={key}={value}" for key, value in SMALL.items())]


def advised(*options):
    """The changes, each of which is seen to compile."""
    saved(model("g (float[batch, 64] x) => (float[batch, 64] y) { y = MatMul(x, w) }", w=(64, 64)))
    changes = re.findall(r"(?m)^  (-.*)  \(", refusal("compile", "model.onnx", *options))
    for change in changes:
        dojoc("compile", "model.onnx", *options, *change.split())
    return changes


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        # 16 KiB of weights, and half a KiB for each sample
        (
            ["--dim=batch=64", "--set=dram.size=28KiB"],
            ["--precision bf16", "-t dojo-tile --slice 1x2", "--dim batch=16"],
        ),
        (["--shape=x=256x64", "--set=dram.size=40KiB"], ["-t dojo-tile --slice 1x4", "--shape x=32x64"]),
        (["--dim=batch=2", "--set=dram.size=6KiB", "--precision=bf16"], ["-t dojo-tile --slice 1x2"]),
    ],
)
def test_each_kind_of_change_is_the_least(options, changes):
    assert advised(*MESH, "--stages=1", "--replicas=1", *options) == changes


def test_an_rdu_is_told_its_sockets():
    assert "--set sockets=2" in advised(*RDU, "--dim=batch=256", "--set=dram.size=100KiB")


def test_it_says_so_if_nothing_alone_will_do():
    saved(model("g (float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=(64, 64)))
    assert "fit it with only a narrower precision or more" in refusal("compile", "model.onnx", "--set=dram.size=16")
