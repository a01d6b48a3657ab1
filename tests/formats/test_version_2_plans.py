"""Plans written at format version 2 must keep pinning their model."""

import json
from pathlib import Path

import pytest

import dojoc

FORMATS = Path(__file__).parent
CNN = FORMATS.parents[1] / "examples" / "tiny_cnn.onnx"


@pytest.mark.parametrize(("prefix", "groups"), [("", "stages"), ("rdu_", "sections")])
def test_the_convolutions_keep_their_entries(prefix, groups):
    path = FORMATS / "version_2" / f"{prefix}plan.json"
    written = dojoc.compile(CNN, target=FORMATS / "version_1" / f"{prefix}target.toml", plan=path).code.plan
    before, after = (plan[groups][0]["ops"] for plan in (json.loads(path.read_bytes()), written))
    assert all(after[name].items() >= before[name].items() for name in ("conv1:forward:0", "conv2:forward:0"))
