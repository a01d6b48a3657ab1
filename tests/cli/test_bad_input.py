"""Each kind of bad input, as a user meets it: a message that names the cause, and no file changed."""

import pickle
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import onnx
import pytest

import dojoc as api
import dojort
from dojoc import compiler
from dojort.program import archive
from tests.cli.support import SMALL, dense, dojoc, embedding, model, refusal, saved
from tests.dojort.edits import read_code, with_value, write_code

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def unchanged_refusal(*args):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    message = refusal(*args)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    assert not list(Path().glob(".dojoc-*"))
    return message


@pytest.fixture
def files():
    """A good file of each kind, and outputs from earlier."""
    onnx.save(dense(), "model.onnx", save_as_external_data=True, location="model.data", size_threshold=0)
    Path("target.toml").write_text(dojoc("targets", "dojo-d1").stdout)
    np.savez("in.npz", x=np.ones((4, 6), np.float32))
    dojoc("compile", "model.onnx", *SMALL, "--save-plan", "plan.json")
    dojoc("run", "model.dojo", "--inputs", "in.npz", "--outputs", "out.npz")
    Path("model.pt2").write_bytes(Path("in.npz").read_bytes())


@pytest.fixture
def no_planning(monkeypatch):
    """A refusal must come before the slow part."""
    monkeypatch.setattr(compiler, "map_sharing_experts", lambda job: pytest.fail("it began to plan"))


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("model.onnx", "compile model.onnx"),
        ("model.onnx", "check model.onnx"),
        ("model.data", "compile model.onnx"),
        ("model.data", "check model.onnx"),
        ("model.pt2", "compile model.pt2"),
        ("target.toml", "compile model.onnx -t target.toml"),
        ("plan.json", "compile model.onnx --plan plan.json"),
        ("model.dojo", "run model.dojo --inputs in.npz --outputs out.npz"),
        ("model.dojo", "dis model.dojo --core 0,0"),
        ("model.dojo", "report model.dojo"),
        ("in.npz", "run model.dojo --inputs in.npz --outputs out.npz"),
    ],
)
def test_files_that_are_truncated_empty_pointers_or_missing(files, no_planning, file, command):
    whole = Path(file).read_bytes()
    for data, words in [(whole[: len(whole) // 2], ""), (b"", "is empty"), (POINTER, "git lfs pull")]:
        Path(file).write_bytes(data)
        message = unchanged_refusal(*command.split())
        assert file in message and words in message
    Path(file).unlink()
    assert file in unchanged_refusal(*command.split())


def test_a_file_too_large_to_be_a_model_is_not_read():
    with open("weights.onnx", "wb") as file:
        file.truncate(2**40)
    assert "larger than 2 GiB" in refusal("compile", "weights.onnx")
    assert "is a device" in refusal("compile", "/dev/zero")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("location", "../model.data", "outside the model's folder"),
        ("location", "/etc/hostname", "outside the model's folder"),
        ("location", "loop", "loop, which holds 'w', is missing"),
        ("location", "a\0b", "'w' is damaged"),
        ("offset", "-8", "its offset is -8"),
        ("offset", "many", "'w' is damaged"),
        ("length", "4", "it has 4 bytes"),
    ],
)
def test_external_data_that_is_misdescribed(files, no_planning, key, value, words):
    Path("loop").symlink_to("loop")
    proto = onnx.load("model.onnx", load_external_data=False)
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == key).value = value
    Path("model.onnx").write_bytes(proto.SerializeToString())
    for command in ("compile", "check"):
        assert words in unchanged_refusal(command, "model.onnx")
    with pytest.raises(api.DojocError, match=words):
        api.onnx_backend.prepare("model.onnx")


def test_a_cycle():
    path = saved(model("g (float[2] x) => (float[2] y) { [p] a = Add(x, y) [q] y = Neg(a) }"))
    assert all("cycle through the nodes" in unchanged_refusal(command, path) for command in ("compile", "check"))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("core.srma=1MiB", "did you mean 'core.sram'"),
        ("core.sram=0", "core.sram: Input should be greater than 0"),
        ("dram.bandwidth=-1GB/s", "dram.bandwidth: Input should be greater"),
        ("die.rows=0", "die.rows: Input should be greater than 0"),
        ("system.rows=1000000", "more than the limit of 16,777,216"),
    ],
)
def test_bad_target_fields(files, no_planning, setting, words):
    assert words in unchanged_refusal("compile", "model.onnx", "--set", setting)
    key, value = setting.split("=")
    Path("target.toml").write_text(f'extends = "dojo-d1"\n{key} = "{value}"')
    assert words in unchanged_refusal("compile", "model.onnx", "-t", "target.toml")


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"X": np.ones((4, 6))}, "'X' is not an input (did you mean 'x'?)"),
        ({"x": np.ones((6, 4))}, "'x' has the shape [6, 4]"),
        ({"x": np.ones((4, 6), int)}, "'x' has the type int64"),
        ({"x": np.full((4, 6), 1e300)}, "'x' has values that do not fit"),
    ],
)
@pytest.mark.parametrize("command", ["check model.onnx", "run model.dojo --outputs out.npz"])
def test_wrong_inputs_are_refused_before_planning_or_timing(files, no_planning, monkeypatch, command, arrays, words):
    monkeypatch.setattr(dojort.Program, "summary", lambda self: pytest.fail("it began to time"))
    np.savez("in.npz", **arrays)
    assert words in unchanged_refusal(*command.split(), "--inputs", "in.npz")


def test_an_index_out_of_range_names_its_layer_and_the_inputs():
    dojoc("compile", saved(embedding()), *SMALL)
    np.savez("in.npz", ids=np.arange(16).reshape(2, 8))
    message = unchanged_refusal("run", "model.dojo", "--inputs", "in.npz", "--outputs", "out.npz")
    assert all(words in message for words in ("'embed'", "of size 11", "'ids' runs from 0 to 15"))


@pytest.mark.parametrize("label", [5, -1])
def test_a_label_out_of_range_keeps_the_training_state(label):
    dojoc("compile", saved(dense()), *SMALL, "--train", "sgd", "--loss", "cross-entropy")
    np.savez("in.npz", x=np.ones((4, 6), np.float32), labels=[0, 1, label, 2])
    message = unchanged_refusal("run", "model.dojo", "--inputs", "in.npz", "--save", "model.dojo")
    assert f"index {label} is out of range" in message and "'labels'" in message


@pytest.mark.parametrize("command", ["run model.dojo --inputs in.npz --outputs out.npz", "dis model.dojo --core 0,0"])
def test_a_newer_or_inconsistent_program(files, monkeypatch, command):
    program = dojort.load("model.dojo")
    write_code("model.dojo", with_value(read_code("model.dojo"), ("stages", 0, "layers"), []), "edited.dojo")
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", archive.VERSION + 1)
        program.save("model.dojo")
    assert "Upgrade dojoc" in unchanged_refusal(*command.split())
    Path("edited.dojo").replace("model.dojo")
    assert "model.dojo is damaged" in unchanged_refusal(*command.split())


@contextmanager
def disk_full_after(size):
    """The kernel then fails each write part of the way through, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("compile model.onnx --strategy greedy", "model.dojo"),
        ("compile model.onnx --dump-ir .", "01-import.txt"),
        ("run model.dojo --inputs in.npz --outputs out.npz", "out.npz"),
        ("run model.dojo --inputs in.npz --save model.dojo", "model.dojo"),
    ],
)
def test_a_full_disk(files, command, file):
    with disk_full_after(100):
        message = unchanged_refusal(*command.split())
    assert f"cannot write {file}" in message and "too large" in message


def test_a_replaced_file_keeps_its_permissions(files):
    Path("model.dojo").chmod(0o600)
    dojoc("compile", "model.onnx", *SMALL)
    assert Path("model.dojo").stat().st_mode & 0o777 == 0o600


def test_ctrl_c_within_the_real_solver(files):
    """SCIP would take the signal for itself unless told not to, and the compile would go on to write its program."""
    script = """
import signal, sys
from dojoc.cli.main import main
from dojoc.search.solvers import LinearProgram
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits that it is ignored.
def for_ever(program, pivots):
    print("solving", file=sys.stderr, flush=True)
    while True:
        program.solve(100, 0.0)
LinearProgram.relax = for_ever
main(["compile", "model.onnx"])"""
    earlier = Path("model.dojo").read_bytes()
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        assert "solving\n" in process.stderr
        process.send_signal(signal.SIGINT)
        try:
            message = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "Interrupted" in message and Path("model.dojo").read_bytes() == earlier


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_loading_runs_no_code(files):
    pickle.loads(pickle.dumps(Payload()))
    Path("ran").unlink()  # So the payload works.
    call = "__import__('pathlib').Path('ran').touch()"
    np.savez("in.npz", x=np.array([Payload()]))
    assert "not an array of numbers" in unchanged_refusal("run", "model.dojo", "--inputs", "in.npz")
    Path("target.toml").write_text(f'extends = "dojo-d1"\ncore.sram = "{call}"')
    assert "not a valid size" in unchanged_refusal("compile", "model.onnx", "-t", "target.toml")
    assert "not a valid size" in unchanged_refusal("compile", "model.onnx", "--set", f"core.sram={call}")
    for name, command in [("model.onnx", "compile"), ("model.dojo", "run")]:
        Path(name).write_bytes(pickle.dumps(Payload()))
        assert "damaged" in unchanged_refusal(command, name)
        with ZipFile(name, "w") as zipped:  # As torch.save writes it
            zipped.writestr("archive/data.pkl", pickle.dumps(Payload()))
        assert "damaged" in unchanged_refusal(command, name)
