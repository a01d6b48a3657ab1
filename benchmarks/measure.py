"""Measures work in a process of its own, on one BLAS thread, so that times and peak memory are that work's alone."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from benchmarks import real_models

ROOT = Path(__file__).parents[1]
BASELINES = ("data", "tensor", "greedy")

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_LATER_RUNS = 3
_MATMUL_SIDE = 4096


class FailedError(Exception):
    """Holds what the process wrote to standard error."""


@dataclass(frozen=True)
class Measured:
    result: Any
    seconds: float  # Wall time of the whole process
    peak_bytes: int
    cpu_seconds: float


def compile_command(model: str, output: Path, options: Mapping[str, Any]) -> Measured:
    """`dojoc compile`, with the flags that stand for these Python keywords."""
    repeated = {"overrides": "--set", "dims": "--dim", "args": "--arg"}
    flags = []
    for name, value in options.items():
        if name in repeated:
            flags += [f"{repeated[name]}={key}={item}" for key, item in value.items()]
        else:
            flags.append(f"--no-{name}" if value is False else f"--{name}={value}")
    return _python("-m", "dojoc", "compile", model, "-o", str(output), "--json", *flags)


def in_process(job: Callable[..., Any], *args: Any) -> Measured:
    """`job` is one of the functions below. Its arguments and result are JSON."""
    return _python("-m", "benchmarks.measure", job.__name__, json.dumps(args))


def _python(*args: str) -> Measured:
    """Standard error is shown only if the process fails."""
    command, started = [sys.executable, *args], time.perf_counter()
    with TemporaryFile() as printed, TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=printed, stderr=errors, cwd=ROOT, env=os.environ | _ONE_THREAD)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        printed.seek(0)
        errors.seek(0)
        if process.returncode:
            raise FailedError(errors.read().decode(errors="replace"))
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Measured(json.load(printed), seconds, peak_bytes, usage.ru_utime + usage.ru_stime)


def fetch(name: str, batch: int) -> str:
    return str(real_models.onnx_file(name, batch))


def write_matmul(path: str) -> str:
    """An input times a weight."""
    import numpy as np
    import onnx

    shape = f"float[{_MATMUL_SIDE}, {_MATMUL_SIDE}]"
    text = f'<ir_version: 10, opset_import: ["": 18]> matmul ({shape} x) => ({shape} y) {{ y = MatMul(x, w) }}'
    model = onnx.parser.parse_model(text)
    weight = np.random.default_rng(0).standard_normal((_MATMUL_SIDE, _MATMUL_SIDE), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, path)
    return path


def baseline_seconds(model: str, options: Mapping[str, Any]) -> dict[str, float | None]:
    """Modelled. None for a baseline that does not fit."""
    import dojoc
    from dojort.errors import DoesNotFitError

    def seconds(strategy: str) -> float | None:
        try:
            return dojoc.compile(model, **{**options, "weights": False}, strategy=strategy).summary()["step_seconds"]
        except DoesNotFitError:
            return None

    return {strategy: seconds(strategy) for strategy in BASELINES}


def execute(name: str, program: str, model: str) -> dict[str, float]:
    """The executor's runs take turns with onnxruntime's, so that both meet the same load on the host."""
    import dojort
    from dojoc.check.compare import compare

    feeds, loaded = real_models.inputs(name), dojort.load(program)
    first_seconds, outputs = _timed(loaded.run, feeds)
    session = real_models.onnxruntime_session(Path(model))
    expected = dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))
    later = [(_timed(loaded.run, feeds)[0], _timed(session.run, None, feeds)[0]) for _ in range(_LATER_RUNS)]
    return {
        "error": max(compare(key, outputs.get(key), array, 0).error for key, array in expected.items()),
        "first_run_seconds": first_seconds,
        "run_seconds": min(ours for ours, _ in later),
        "onnxruntime_seconds": min(theirs for _, theirs in later),
    }


def _timed(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - started, result


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        answer = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
    print(json.dumps(answer))
