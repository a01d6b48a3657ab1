"""Compiles a case and compares its modelled step with the baseline's."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dojoc.api import compile_source, open_source
from dojoc.gate.files import Case, Cases
from dojort.errors import DojocError

Verdict = Literal["same", "faster", "slower", "new", "refused"]


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    step_seconds: float | None
    baseline_seconds: float | None
    cpu_seconds: float  # The host's, which no verdict depends on
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.verdict in ("same", "faster")


def judge(case: Case, folder: Path, baseline_seconds: float | None, tolerance: float) -> Outcome:
    """The case's paths start from `folder`."""
    started = time.process_time()
    try:
        with chdir(folder):
            source = open_source(case.model, case.options, args=case.args)
            seconds = compile_source(source, case.options).summary()["step_seconds"]
    except DojocError as error:
        return Outcome("refused", None, baseline_seconds, time.process_time() - started, str(error))
    finally:
        if torch := sys.modules.get("torch"):  # The model may have set it. Its other defaults end with its thread.
            torch.set_default_dtype(torch.float32)
    return Outcome(
        _verdict(seconds, baseline_seconds, tolerance), seconds, baseline_seconds, time.process_time() - started
    )


def updated(cases: Cases, baseline: Mapping[str, float], outcomes: Mapping[str, Outcome]) -> dict[str, float]:
    """A case that was refused or not run keeps its time. One that has left the file loses it."""
    measured = {name: each.step_seconds for name, each in outcomes.items() if each.step_seconds is not None}
    known = {**baseline, **measured}
    return {name: known[name] for name in cases.cases if name in known}


def _verdict(seconds: float, baseline_seconds: float | None, tolerance: float) -> Verdict:
    if baseline_seconds is None:
        return "new"
    if seconds > baseline_seconds * (1 + tolerance):
        return "slower"
    return "faster" if seconds < baseline_seconds * (1 - tolerance) else "same"
