"""Compiles and runs real ONNX models, and checks the figures against their limits. docs/benchmarks.md has the method.

    python -m benchmarks.onnx_models                 # every case; rewrites the tables in docs/benchmarks.md
    python -m benchmarks.onnx_models 'bert/*' '*/bf16' --no-baselines

The exit status is 1 if a limit is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks import measure
from benchmarks.real_models import MACHINES, TITLES, dims

Row = dict[str, Any]

_PAGE = measure.ROOT / "docs" / "benchmarks.md"
_MACHINE_TITLES = {"die": "die", "128KiB": "die, 128 KiB", "dead": "die, other dead cores", "tile": "tile"}
_LARGE_BATCH = 32


@dataclass(frozen=True)
class Case:
    model: str
    variant: str
    title: str
    options: dict[str, Any]
    limits: dict[str, float]
    batch: int = 1

    @property
    def name(self) -> str:
        return f"{self.model}/{self.variant}"


def all_cases() -> list[Case]:
    on_die = {"error": 1e-4, "compile_seconds": 30, "gap": 0.02, "run_ratio": 10, "peak_bytes": 4e9}
    on_tile = {"error": 1e-4, "compile_seconds": 90}
    cases = []
    for model, title in TITLES.items():
        for machine, options in MACHINES.items():
            limits = on_tile if machine == "tile" else on_die
            label = f"{title}, {_MACHINE_TITLES[machine]}"
            cases.append(Case(model, machine, label, options | {"dims": dims(model)}, limits))
    timed = {"precision": "bf16", "weights": False}
    for model in ("bert", "resnet50", "minilm"):
        options = timed | {"dims": dims(model, _LARGE_BATCH)}
        cases.append(Case(model, "bf16", f"{TITLES[model]}, batch {_LARGE_BATCH}, die", options, {}, _LARGE_BATCH))
    training = timed | {"target": "dojo-tile", "train": "adamw", "args": {"size": "124M", "batch": 8, "loss": True}}
    return [
        *cases,
        Case("matmul", "bf16", "4096³ matmul, die", timed, {}),
        Case("gpt2", "train", "GPT-2 124M training, tile", training, {"compile_seconds": 120, "peak_bytes": 4e9}),
    ]


def run_case(case: Case, folder: Path, with_baselines: bool) -> Row:
    if case.model == "gpt2":
        model = "models/gpt.py:gpt"
    elif case.model == "matmul":
        model = measure.in_process(measure.write_matmul, str(folder / "matmul.onnx")).result
    else:
        model = measure.in_process(measure.fetch, case.model, case.batch).result
    program = folder / "program.dojo"
    compiled = measure.compile_command(model, program, case.options)
    summary = compiled.result
    row = {"case": case.name, "title": case.title, "gap": summary["solver"]["gap"]}
    row |= {key: summary[key] for key in ("step_seconds", "utilization", "bound_seconds", "bottleneck", "notes")}
    row |= {"compile_seconds": compiled.seconds, "peak_bytes": compiled.peak_bytes}
    if with_baselines and model.endswith(".onnx"):
        row["baseline_seconds"] = measure.in_process(measure.baseline_seconds, model, case.options).result
    if case.options.get("weights", True):
        executed = measure.in_process(measure.execute, case.model, str(program), model)
        row |= executed.result | {"peak_bytes": max(compiled.peak_bytes, executed.peak_bytes)}
        row["run_ratio"] = row["run_seconds"] / row["onnxruntime_seconds"]
    row["missed"] = [f"{key} is {row[key]:.3g}, over {most:g}" for key, most in case.limits.items() if row[key] > most]
    return row


def _gains(row: Row) -> str:
    seconds = row.get("baseline_seconds", {}).values()
    return " / ".join(f"{each / row['step_seconds']:.2f}" if each else "no fit" for each in seconds) or "-"


_COLUMNS: dict[str, Callable[[Row], str]] = {
    "Case": lambda row: row["title"],
    "Modelled step, µs": lambda row: f"{row['step_seconds'] * 1e6:,.0f}",
    "Share of peak": lambda row: f"{row['utilization']:.1%}",
    "Over bound": lambda row: f"{row['step_seconds'] / row['bound_seconds']:.2f}",
    f"Gain over {' / '.join(measure.BASELINES)}": _gains,
    "ILP gap": lambda row: f"{row['gap']:.1%}",
    "Compile, s": lambda row: f"{row['compile_seconds']:.1f}",
    "Memory, GB": lambda row: f"{row['peak_bytes'] / 1e9:.1f}",
}
_RUN_COLUMNS: dict[str, Callable[[Row], str]] = {
    "Error": lambda row: f"{row['error']:.0e}",
    "First / later run, s": lambda row: f"{row['first_run_seconds']:.2f} / {row['run_seconds']:.2f}",
    "onnxruntime, s": lambda row: f"{row['onnxruntime_seconds']:.3f}",
    "Ratio": lambda row: f"{row['run_ratio']:.1f}",
}


def report(rows: Sequence[Row], host: str) -> str:
    parts = [f"Measured on {host}."]
    finished = [row for row in rows if "step_seconds" in row]
    for heading, is_run in (("With real weights, in fp32", True), ("Timing only, in bf16", False)):
        columns = _COLUMNS | _RUN_COLUMNS if is_run else _COLUMNS
        if cells := [[cell(row) for cell in columns.values()] for row in finished if ("error" in row) == is_run]:
            lines = [list(columns), ["---"] * len(columns), *cells]
            parts += [f"### {heading}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    missed = [f"- {row['title']}: {miss}" for row in rows for miss in row["missed"]]
    return "\n\n".join([*parts, *(["Limits missed:", "\n".join(missed)] if missed else ["Every limit is met."])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases = all_cases()
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help=", ".join(case.name for case in cases))
    parser.add_argument("--no-baselines", action="store_true", help="Skip the baselines, which take most of the time.")
    parser.add_argument("--json", type=Path, default=measure.ROOT / "build" / "onnx_models.json", metavar="FILE")
    args = parser.parse_args()
    for pattern in args.patterns:
        if not any(fnmatch(case.name, pattern) for case in cases):
            parser.error(f"no case matches {pattern!r}")
    host = f"{os.cpu_count()} {platform.machine()} cores, with Python {platform.python_version()}"
    args.json.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            if any(fnmatch(case.name, pattern) for pattern in args.patterns or ["*"]):
                print(case.name, file=sys.stderr, flush=True)
                try:
                    rows.append(run_case(case, Path(folder), not args.no_baselines))
                except measure.FailedError as error:  # The other cases are still worth their time.
                    print(error, file=sys.stderr)
                    rows.append({"case": case.name, "title": case.title, "missed": ["it failed"]})
                args.json.write_text(json.dumps({"host": host, "cases": rows}, indent=1), "utf-8")
    text = report(rows, host)
    print(text)
    if not args.patterns:
        page = re.sub(r"(?s)(?<=\n## Results\n).*", lambda _: f"\n{text}\n", _PAGE.read_text("utf-8"))
        _PAGE.write_text(page, "utf-8")
    sys.exit(any(row["missed"] for row in rows))


if __name__ == "__main__":
    main()
