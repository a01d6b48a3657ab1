"""What only a separate process can show."""

import io
import os
import runpy
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import pytest

from dojoc.cli import progress
from dojoc.cli.main import main
from tests.cli.support import SMALL, dense, dojoc, saved
from tests.paths import ROOT

EXAMPLES = ROOT / "examples"


def imported_by(statements):
    script = f"import sys\n{statements}\nprint(*{{name.partition('.')[0] for name in sys.modules}}, file=sys.stderr)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    )


def command(*args):
    return f"from dojoc.cli.main import main; main({list(map(str, args))}, standalone_mode=False)"


def test_help_imports_nothing_heavy():
    assert imported_by(command("--help")) & {"click", "numpy", "pydantic", "rich", "onnx"} == {"click"}


def test_onnx_needs_no_torch():
    assert imported_by(command("check", saved(dense()), *SMALL)) & {"onnx", "torch"} == {"onnx"}


def test_the_runtime_stands_alone():
    dojoc("compile", saved(dense()), *SMALL)
    imported = imported_by("import dojort; p = dojort.load('model.dojo'); p.run({'x': [[1.0] * 6] * 4}); p.summary()")
    assert imported & {"dojort", "dojoc", "onnx", "onnxruntime", "torch", "ortools"} == {"dojort"}


def test_ctrl_c_ends_a_solve_that_never_returns():
    script = f"""
import ctypes, signal, sys, dojoc.compiler
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits that it is ignored.
def solve(*arguments, **keywords):
    print("solving", file=sys.stderr, flush=True)
    while True:
        ctypes.CDLL(None).sleep(1000)
dojoc.compiler.compile_graph = solve
{command("compile", saved(dense()))}"""
    dojoc("compile", saved(dense()), *SMALL)
    earlier = Path("model.dojo").read_bytes()
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        assert "solving\n" in process.stderr
        process.send_signal(signal.SIGINT)
        message = process.stderr.read()
    assert process.returncode == 130 and "Interrupted" in message and "Traceback" not in message
    assert Path("model.dojo").read_bytes() == earlier


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", "dojoc", "targets"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_standard_output():
    with open("/dev/full", "w") as full:
        result = subprocess.run([sys.executable, "-m", "dojoc", "targets"], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1
    assert result.stderr == b"Error: cannot write to standard output: No space left on device\n"


def test_a_script_may_capture_the_output_as_text():
    with redirect_stdout(io.StringIO()) as captured:
        main(["targets"], standalone_mode=False)
    assert "dojo-d1" in captured.getvalue()


def test_only_long_work_shows_progress(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    assert dojoc("compile", saved(dense()), *SMALL).stderr == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert "writing model.dojo" in dojoc("compile", "model.onnx", *SMALL).stderr


def test_the_bundled_model_is_what_its_script_writes():
    runpy.run_path(str(EXAMPLES / "make_tiny_cnn.py"))["write"](Path())
    assert onnx.load("tiny_cnn.onnx") == onnx.load(EXAMPLES / "tiny_cnn.onnx")
    inputs = EXAMPLES / "tiny_cnn_inputs.npz"
    assert np.array_equal(np.load(inputs.name)["images"], np.load(inputs)["images"])
    assert "Passed" in dojoc("check", "tiny_cnn.onnx", "--inputs", inputs, *SMALL).stdout
