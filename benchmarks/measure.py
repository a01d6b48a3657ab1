"""Measures work in a process of its own, on one BLAS thread, so that times and peak memory are that work's alone."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

ROOT = Path(__file__).parents[1]
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class FailedError(Exception):
    """Holds what the process wrote to standard error."""


@dataclass(frozen=True)
class Measured:
    result: Any
    seconds: float  # Wall time of the whole process
    peak_bytes: int
    cpu_seconds: float

    @property
    def costs(self) -> dict[str, float]:
        return {"cpu_seconds": self.cpu_seconds, "wall_seconds": self.seconds, "peak_bytes": self.peak_bytes}


def provenance() -> str:
    """The commit and the host of a figure that is measured now."""
    found = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    code = f"at commit {found.stdout.strip()}" if found.returncode == 0 else "outside a checkout"
    return f"{code}, on {os.cpu_count()} {platform.machine()} cores with Python {platform.python_version()}"


def compile_command(model: str, options: Mapping[str, Any], output: Path | None = None) -> Measured:
    """`dojoc compile`, with the flags that stand for these Python keywords. Without `output` no program is kept."""
    repeated = {"overrides": "--set", "dims": "--dim", "args": "--arg"}
    flags = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if name in repeated:
            flags += [f"{repeated[name]}={key}={item}" for key, item in value.items()]
        else:
            flags.append(f"--no-{flag}" if value is False else f"--{flag}={value}")
    with TemporaryDirectory() as folder:
        output = output or Path(folder, "program.dojo")
        return process(sys.executable, "-m", "dojoc", "compile", model, "-o", str(output), "--json", *flags)


def in_process(job: Callable[..., Any], *args: Any) -> Measured:
    """`job` is a function of an importable module. Its arguments and result are JSON."""
    return process(sys.executable, "-m", "benchmarks.measure", job.__module__, job.__name__, json.dumps(args))


def process(*command: str, parse: Callable[[bytes], Any] = json.loads, folder: Path = ROOT) -> Measured:
    """Standard error is shown only if the process fails."""
    started = time.perf_counter()
    with TemporaryFile() as printed, TemporaryFile() as errors:
        child = subprocess.Popen(command, stdout=printed, stderr=errors, cwd=folder, env=os.environ | _ONE_THREAD)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        printed.seek(0)
        errors.seek(0)
        if child.returncode:
            status = os.waitstatus_to_exitcode(child.returncode)
            raise FailedError(errors.read().decode(errors="replace") or f"it ended with status {status}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Measured(parse(printed.read()), seconds, usage.ru_maxrss * RSS_UNIT_BYTES, cpu_seconds)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        answer = getattr(import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3]))
    print(json.dumps(answer))
