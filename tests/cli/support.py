"""Runs the command line on small models."""

import json
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner
from onnx import numpy_helper, parser

from dojoc.cli.main import main

SMALL = ("--set", "die.columns=3", "--set", "die.rows=2")


def dojoc(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "dojoc itself failed" not in result.stderr
    return result


def refusal(*args, status=1):
    result = dojoc(*args, status=status)
    assert result.stdout == ""
    return result.stderr


def fields(*args, status=0):
    def not_json(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(dojoc(*args, "--json", status=status).stdout, parse_constant=not_json)


def model(text, **weights):
    """From ONNX's text form. A weight is an array, or the shape of a random one."""
    proto = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    rng = np.random.default_rng(0)
    for name, weight in weights.items():
        array = rng.standard_normal(weight, np.float32) if isinstance(weight, tuple) else weight
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def saved(proto, name="model.onnx"):
    onnx.save(proto, name)
    return Path(name)


def dense(batch="4"):
    text = f"g (float[{batch}, 6] x) => (float[{batch}, 5] y) {{ [project] h = MatMul(x, w) [squash] y = Tanh(h) }}"
    return model(text, w=(6, 5))


def embedding():
    return model("g (int64[2, 8] ids) => (float[2, 8, 4] y) { [embed] y = Gather(table, ids) }", table=(11, 4))
