"""Commands lose no file, and read arrays and text as people save them."""

import hashlib
import os
import shutil
import socket
from pathlib import Path
from zipfile import ZipFile

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import dojort
from dojoc.check.ort import Session
from dojoc.frontend.onnx.files import open_model
from tests.cli.support import SMALL, dense, dojoc, fields, model, refusal, saved
from tests.frontend.onnx.models import run
from tests.paths import VERSION_1

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 6)
TRAIN = ("--train", "sgd", "--loss", "mse", *SMALL)
SWEEP = "sweep model.onnx --vary precision=bf16"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def compiled():
    onnx.save(dense(), "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    np.savez("in.npz", x=X)
    dojoc("compile", "model.onnx", *SMALL)
    return dojort.load("model.dojo").run({"x": X})["y"]


def test_no_command_replaces_a_file_of_another_kind(compiled):
    Path("notes.txt").write_text("Do not lose this.\n")
    Path("config.json").write_text('{"stages": [2, 2]}')
    Path("index.html").write_text("<!doctype html><title>Mine</title>")
    Path("diary.dojo").write_text("Only named like a program.")
    save_file({"w": X}, "model.safetensors")
    with ZipFile("checkpoint.npz", "w") as archive:
        archive.writestr("archive/data.pkl", "as torch.save writes it")
    before = contents()
    for command in [
        "compile model.onnx --force -o",
        "compile model.onnx --save-plan",
        "run model.dojo --inputs in.npz --outputs",
        "run model.dojo --inputs in.npz --save",
        "report model.dojo -o",
        "report model.dojo --trace",
        "report model.dojo --csv",
        f"{SWEEP} -o",
    ]:
        for name in map(str, before.keys() - {Path("model.dojo")}):
            assert "will not write" in refusal(*command.split(), name), (command, name)
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("report model.dojo", "model.html"),
        ("compile model.onnx --dump-ir .", "01-import.txt"),
        (f"{SWEEP} --save-plans .", "row-1.json"),
        (f"{SWEEP} --save-plans .", "row-1.toml"),
    ],
)
def test_nor_does_a_name_that_the_command_chooses(compiled, command, name):
    Path(name).write_text("mine = 1\n")
    before = contents()
    assert f"will not write over {name}" in refusal(*command.split())
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "compile model.onnx --save-plan plan --dump-ir ir --set die.rows=2",
        "compile model.onnx --save-plan plan -t sn10 --slice 1x1",
        "report model.dojo --trace trace --csv layers",
        *(f"run model.dojo --inputs in.npz --outputs out{suffix}" for suffix in ("", ".npy", ".safetensors")),
        f"{SWEEP} --save-plans rows --set die.rows=2 -j 1",
    ],
)
def test_each_command_replaces_what_it_wrote(compiled, command):
    dojoc(*command.split())
    dojoc(*command.split())


def test_the_default_name_keeps_a_trained_program():
    np.savez("batch.npz", x=X, labels=X[:, :5])
    dojoc("compile", saved(dense()), *TRAIN)
    dojort.load("model.dojo").save("model.dojo")
    dojoc("compile", "model.onnx", *TRAIN)
    dojoc("run", "model.dojo", "--inputs", "batch.npz", "--save", "model.dojo")
    dojort.load("model.dojo").save("model.dojo")
    trained = Path("model.dojo").read_bytes()
    for flags in (TRAIN, ["--no-weights"]):
        assert "--force" in refusal("compile", "model.onnx", *flags)
    assert Path("model.dojo").read_bytes() == trained
    for flags in (["--force"], ["-o", "model.dojo"]):
        Path("model.dojo").write_bytes(trained)
        dojoc("compile", "model.onnx", *SMALL, *flags)
        assert not dojort.load("model.dojo").code.facts.is_training


def test_the_default_name_keeps_a_released_training_program():
    steps = [path for path in VERSION_1.rglob("*.dojo") if dojort.load(path).code.facts.is_training]
    assert steps
    for path in steps:
        shutil.copy(path, "model.dojo")
        assert "--force" in refusal("compile", saved(dense()))


def test_arrays_in_each_format(compiled):
    np.save("anything.npy", np.asfortranarray(X.astype(">f8")))
    save_file({"x": X}, "in.safetensors")
    dojoc("run", "model.dojo", "--inputs", "anything.npy", "--outputs", "y.safetensors")
    dojoc("run", "model.dojo", "--inputs", "in.safetensors", "--outputs", "y.NPY")
    np.testing.assert_array_equal(load_file("y.safetensors")["y"], compiled, strict=True)
    np.testing.assert_array_equal(np.load("y.NPY"), compiled, strict=True)
    for name in ("anything.npy", "in.safetensors"):
        assert fields("check", "model.onnx", *SMALL, "--inputs", name)["inputs"] == "given"


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_narrow_floats_in_and_out(dtype):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    name = onnx.TensorProto.DataType.Name(code).lower()
    dojoc("compile", saved(model(f"g ({name}[2, 2] x) => (y) {{ y = Transpose(x) }}")), *SMALL)
    save_file({"x": np.array([[1.5, -2], [0.25, 3]], dtype)}, "in.safetensors")
    dojoc("run", "model.dojo", "--inputs", "in.safetensors", "--outputs", "y.npy", "--json")
    assert np.load("y.npy").tolist() == [[1.5, 0.25], [-2, 3]]


def test_npy_files_for_several_inputs_and_outputs():
    dojoc("compile", saved(model("g (float[4, 6] a, float[4, 6] b) => (y, z) { y = Sub(a, b) z = Neg(a) }")), *SMALL)
    np.save("a.npy", X)
    np.save("b.npy", X * X)
    both = ("run", "model.dojo", "--inputs", "b.npy", "--inputs", "a.npy")
    dojoc(*both, "--outputs", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["y"], X - X * X)
    assert "the outputs are y, z" in refusal(*both, "--outputs", "out.npy")
    assert "the inputs are a, b" in refusal(*both[:4])
    assert "a second time" in refusal(*both, "--inputs", "a.npy")


@pytest.mark.parametrize("size", ["1.25", "0.5", "1.25 B"])
def test_a_fraction_of_a_byte_lacks_its_unit(size):
    message = refusal("compile", saved(dense()), "--set", f"core.sram={size}")
    assert "core.sram" in message and f"{size.split()[0]}MiB" in message


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("command", "name", "text"),
    [
        ("compile model.onnx -t", "mine.toml", 'extends = "dojo-d1"\n'),
        ("compile model.onnx --ops", "mine.py", "import dojort\n"),
        ("gate", "cases.toml", '[cases.a]\nmodel = "model.onnx"\n'),
    ],
)
def test_utf_16_is_named(command, name, text, encoding):
    saved(dense())
    Path(name).write_text(text, encoding)
    message = refusal(*command.split(), name)
    assert name in message and "UTF-16" in message


@pytest.mark.parametrize("is_model_shared", [False, True])
def test_a_model_in_the_hub_cache(is_model_shared):
    """Large files take two links, to a store that all repositories share."""
    snapshot = Path("hub/models--org--net/snapshots/main/onnx")
    snapshot.mkdir(parents=True)
    onnx.save(dense(), snapshot / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for link in sorted(snapshot.iterdir()):
        digest = hashlib.sha256(link.read_bytes()).hexdigest()
        folders = [Path("hub/models--org--net/blobs"), Path("hub/blobs", digest[:2])]
        for folder in folders if is_model_shared or link.name == "data" else folders[:1]:
            folder.mkdir(parents=True, exist_ok=True)
            blob = link.rename(folder / digest)
            link.symlink_to(os.path.relpath(blob, link.parent))
            link = blob
    assert fields("check", snapshot / "model.onnx", *SMALL)["passed"]
    # As `check` does with a quantised model, which it edits first
    edited = Session(open_model(snapshot / "model.onnx"), is_edited=True)
    np.testing.assert_allclose(edited.run({"x": X})["y"], run(dense(), {"x": X})[0], atol=1e-5)


@pytest.mark.parametrize(("scheme", "words"), [("tls", "certificates"), ("http", "dashboard"), ("tpc", "tpc")])
def test_a_scheduler_address_that_dask_cannot_use(scheme, words):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{reserved.getsockname()[1]}"
        message = refusal(*SWEEP.split(), "--scheduler", address)
    assert f"cannot reach a Dask scheduler at {address}" in message and words in message


def test_results_to_which_a_column_was_added_are_kept():
    Path("model.csv").write_text("precision,own_step_seconds,borrowed,error,my remarks\n")
    assert "will not write over model.csv" in refusal(*SWEEP.split())
