from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from tests.cli.support import SMALL, dense, dojoc, embedding, fields, model, refusal, saved
from tests.paths import ROOT

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 6)


def compiled(proto, *flags):
    dojoc("compile", saved(proto), *SMALL, *flags)
    return "model.dojo"


def test_computes_with_inputs_and_only_times_without():
    program = compiled(dense())
    np.savez_compressed("in.npz", x=X)
    timed, ran = fields("run", program), fields("run", program, "--inputs", "in.npz", "--outputs", "out")
    assert (timed["outputs"], ran["outputs"]) == ({}, {"y": {"dtype": "float32", "shape": [4, 5]}})
    assert timed["step_seconds"] == ran["step_seconds"] > 0
    weight = numpy_helper.to_array(dense().graph.initializer[0])
    np.testing.assert_allclose(np.load("out")["y"], np.tanh(X @ weight), atol=1e-6)


def test_any_name_and_type_loads_with_plain_numpy():
    text = """g (float[2] x) => (float[2] file, bfloat16[2] allow_pickle, float[2] "/a/b:0", float nan) {
        file = Neg(x)  allow_pickle = Cast<to = 16>(x)  "/a/b:0" = Abs(x)
        logs = Log(x)  nan = ReduceSum<keepdims = 0>(logs) }"""
    np.savez("in.npz", x=[-1.5, 2.0])
    summary = fields("run", compiled(model(text)), "--inputs", "in.npz", "--outputs", "out.npz")
    outputs = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert np.isnan(outputs.pop("nan")) and summary["outputs"]["nan"]["value"] is None
    assert outputs == {"file": [1.5, -2], "allow_pickle": [-1.5, 2], "/a/b:0": [1.5, 2]}


def test_outputs_need_inputs_unless_there_are_none():
    assert "--inputs" in refusal("run", compiled(dense()), "--outputs", "out.npz", status=2)
    dojoc("run", compiled(model("g () => (float[2] y) { y = Neg(w) }", w=np.float32([1, 2]))), "--outputs", "out.npz")
    assert np.load("out.npz")["y"].tolist() == [-1, -2]


def test_save_advances_training():
    program = compiled(dense(), "--train", "sgd", "--loss", "mse", "--lr", "0.1")
    np.savez("in.npz", x=X, labels=np.zeros((4, 5)))

    def loss(*flags):
        return fields("run", program, "--inputs", "in.npz", *flags)["outputs"]["loss"]["value"]

    assert loss() == loss("--save", program) > loss()


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda: None, "cannot read in.npz"),
        (lambda: Path("in.npz").write_text(""), "in.npz is empty"),
        (lambda: np.savez("in.npz", ids=np.array([{}])), "not an array of numbers"),
        (lambda: np.savez("in.npz", np.zeros((2, 8), int)), "'arr_0' is not an input"),
        (lambda: np.savez("in.npz", ids=np.zeros((2, 7), int)), "[2, 8]"),
        (lambda: np.savez("in.npz", ids=np.zeros((2, 8))), "int64"),
        (lambda: np.savez("in.npz", ids=np.full((2, 8), 11)), "11 is out of range"),
        (lambda: np.savez("in.npz", ids=np.full((2, 8), -12)), "out of range"),
    ],
)
def test_bad_inputs_keep_the_earlier_outputs(write, words):
    write()
    np.savez("out.npz", earlier=1)
    assert words in refusal("run", compiled(embedding()), "--inputs", "in.npz", "--outputs", "out.npz")
    assert list(np.load("out.npz")) == ["earlier"]


def test_refuses_to_lose_its_sources_or_to_run_without_weights():
    program = compiled(dense(), "--no-weights")
    np.savez("in.npz", x=X)
    assert "it is the program" in refusal("run", program, "--inputs", "in.npz", "--outputs", program)
    assert "it is the inputs" in refusal("run", program, "--inputs", "in.npz", "--outputs", "in.npz")
    assert "--no-weights" in refusal("run", program, "--inputs", "in.npz")
    assert "not a .dojo program" in refusal("run", "model.onnx")


def test_checked_gives_its_own_values_and_time():
    program = compiled(dense())
    np.savez("in.npz", x=X)
    timed = fields("run", program, "--checked")
    ran = fields("run", program, "--checked", "--inputs", "in.npz", "--outputs", "out.npz")
    assert timed["checked"] == ran["checked"] | {"executor_value_error": None}
    assert ran["checked"]["executor_value_error"] < 1e-6
    assert ran["checked"]["step_seconds"] == pytest.approx(ran["step_seconds"], rel=0.1)
    weight = numpy_helper.to_array(dense().graph.initializer[0])
    np.testing.assert_allclose(np.load("out.npz")["y"], np.tanh(X @ weight), atol=1e-6)
    assert "no race" in dojoc("run", program, "--checked").stdout


def test_checked_runs_the_example_on_a_whole_die():
    examples = ROOT / "examples"
    dojoc("compile", examples / "tiny_cnn.onnx", "--strategy", "greedy")
    checked = fields("run", "tiny_cnn.dojo", "--checked", "--inputs", examples / "tiny_cnn_inputs.npz")["checked"]
    assert checked["cores"] > 300
    assert checked["executor_value_error"] < 1e-5
    assert abs(checked["executor_time_error"]) < 0.1


def test_checked_refuses_what_is_too_large_and_values_without_weights():
    program = compiled(dense(), "--no-weights")
    np.savez("in.npz", x=X)
    assert "--no-weights" in refusal("run", program, "--checked", "--inputs", "in.npz")
    dojoc("compile", saved(dense("4000000000")), *SMALL, "--set", "dram.size=1TB", "--microbatches", 1)
    assert "events, and the limit" in refusal("run", program, "--checked")
    whole = ("--strategy", "greedy", "--stages", 1, "--replicas", 1, "--microbatches", 1, "--no-weights")
    dojoc("compile", saved(dense("4000000")), "-t", "dojo-tile", "--set", "die.columns=40", *whole)
    assert "cores, and the limit" in refusal("run", program, "--checked")


def test_only_a_program_replaces_a_program():
    program = compiled(dense())
    np.savez("in.npz", x=X)
    dojoc("run", program, "--inputs", "in.npz", "--save", "kept.dojo")
    kept = Path("kept.dojo").read_bytes()
    assert "will not write over kept.dojo" in refusal("run", program, "--inputs", "in.npz", "--outputs", "kept.dojo")
    assert "will not write over kept.dojo" in refusal("compile", "model.onnx", *SMALL, "--save-plan", "kept.dojo")
    assert Path("kept.dojo").read_bytes() == kept
    dojoc("run", program, "--inputs", "in.npz", "--save", "kept.dojo")
    dojoc("compile", "model.onnx", *SMALL, "-o", "kept.dojo")
