"""How many times as fast as the last release dojoc compiles, and what depth costs.

python -m benchmarks.compile_time [PATTERN...]

results/compile_time.md has the method. With patterns it runs only the rows whose names contain one, and keeps the
others' results.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import measure, pages, real_models
from benchmarks.parts import chosen

RELEASE = "fd887a1"
RESULTS = Path(__file__).with_suffix(".json")
_TIMED = ("--precision=bf16", "--no-weights")
_RATES = ("64GB/s", "96GB/s", "128GB/s", "192GB/s", "256GB/s")


def _gpt(size: str, batch: int, target: str) -> list[str]:
    arguments = (f"--arg={each}" for each in (f"size={size}", f"batch={batch}", "loss=True"))
    return ["models/gpt.py:gpt", *arguments, f"--target={target}", "--train=adamw", *_TIMED]


def _decode(batch: int, *machine: str) -> list[str]:
    return ["models/llama.py:decode", f"--arg=batch={batch}", *machine, *_TIMED]


# Each with its goal
AGAINST_RELEASE: dict[str, tuple[float, Callable[[], list[str]]]] = {
    "ResNet-50 for a die": (2.5, lambda: [str(real_models.onnx_file("resnet50"))]),
    "BERT-base for a die": (2.5, lambda: [str(real_models.onnx_file("bert"))]),
    "Llama 8B decode for an SN40L": (3, lambda: _decode(1, "--target=sn40l")),
    "Llama 8B decode for 2 x 2 TPU v3": (3, lambda: _decode(8, "--target=tpu-v3", "--slice=2x2")),
    "GPT-2 large training on a tile": (6, lambda: _gpt("large", 100, "dojo-tile")),
    "GPT-3 175B training on the ExaPOD": (6, lambda: _gpt("175B", 1536, "dojo-exapod")),
}
SWEEP, SWEEP_GOAL = "A further point of a sweep of BERT-base over link rates", 6
# The command, the argument that gives its depth, and the smaller depth
BY_DEPTH = {
    "GPT-2 training on a die": (_gpt("124M", 1, "dojo-d1"), "layers", 12),
    "Llama 8B decode for 4 x 4 TPU v3": (_decode(1, "--target=tpu-v3", "--slice=4x4"), "layers", 8),
    "Llama 8B decode for an SN40L": (_decode(1, "--target=sn40l"), "layers", 8),
    "An LSTM on a die": (["benchmarks/recurrences.py:lstm", *_TIMED], "steps", 64),
    "A selective scan on a die": (["benchmarks/recurrences.py:scan", *_TIMED], "steps", 64),
}


def run(tree: Path, command: str, arguments: Sequence[str]) -> measure.Measured:
    os.environ["PYTHONPATH"] = os.pathsep.join([str(tree), str(tree / "runtime")])
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rows.csv" if command == "sweep" else "model.dojo")
        words = (sys.executable, "-m", "dojoc", command, *arguments, "-o", str(output))
        return measure.process(*words, parse=bytes.decode, folder=tree)


def further_point(tree: Path) -> float:
    model = str(real_models.onnx_file("bert"))
    one, every = (
        run(tree, "sweep", [model, "--jobs=1", f"--vary=noc.bandwidth={','.join(rates)}"]).cpu_seconds
        for rates in (_RATES[:1], _RATES)
    )
    return (every - one) / (len(_RATES) - 1)


def measured(wanted: Sequence[str], release: Path, results: dict[str, dict[str, Any]]) -> None:
    provenance = measure.provenance()
    for name, (_, arguments) in AGAINST_RELEASE.items():
        if name in wanted:
            before, now = (run(tree, "compile", arguments()) for tree in (release, measure.ROOT))
            results["release"][name] = [before.cpu_seconds, now.cpu_seconds, now.peak_bytes]
            results["measured"][name] = provenance
    if SWEEP in wanted:
        results["release"][SWEEP] = [further_point(release), further_point(measure.ROOT), 0]
        results["measured"][SWEEP] = provenance
    for name, (arguments, key, depth) in BY_DEPTH.items():
        if f"depth: {name}" in wanted:
            runs = (run(measure.ROOT, "compile", [*arguments, f"--arg={key}={n}"]) for n in (depth, 10 * depth))
            results["depth"][name] = [each.cpu_seconds for each in runs]
            results["measured"][f"depth: {name}"] = provenance


def write_tables(results: dict[str, dict[str, Any]]) -> None:
    goals = {name: goal for name, (goal, _) in AGAINST_RELEASE.items()} | {SWEEP: SWEEP_GOAL}
    rows = [
        (
            name,
            f"{before:.1f}",
            f"{now:.2f}",
            f"{before / now:.1f}",
            f"{goals[name]:g}",
            f"{size / 1e9:.1f}" * (size > 0),
        )
        for name, (before, now, size) in results["release"].items()
    ]
    against = pages.table(("Compile", f"CPU s at {RELEASE}", "CPU s", "Times as fast", "Goal", "Peak GB"), rows)
    depths = [
        (name, "{2} {1}".format(*BY_DEPTH[name]), f"{shallow:.1f}", f"{deep:.1f}", f"{deep / shallow:.1f}")
        for name, (shallow, deep) in results["depth"].items()
    ]
    header = ("Model", "Depth", "CPU s", "At ten times the depth", "Ratio (goal: 2)")
    pages.write_results("compile_time", f"{against}\n{pages.table(header, depths)}", measured=results["measured"])


def main() -> None:
    wanted = chosen([*AGAINST_RELEASE, SWEEP, *(f"depth: {name}" for name in BY_DEPTH)], __doc__)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"release": {}, "depth": {}, "measured": {}}
    with tempfile.TemporaryDirectory() as release:
        archive = subprocess.run(["git", "archive", RELEASE], cwd=measure.ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
        for tree in (release, measure.ROOT):
            subprocess.run([sys.executable, "-m", "compileall", "-q", "dojoc", "runtime"], cwd=tree, check=True)
        measured(wanted, Path(release), results)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    write_tables(results)


if __name__ == "__main__":
    main()
