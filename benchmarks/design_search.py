"""How near a search of 30 points comes to the best of a grid of 200 dies. Rewrites results/design_search.md."""

from __future__ import annotations

import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner

from benchmarks import pages
from dojoc.cli.main import main as dojoc

POINTS, SEEDS, LIMIT = 30, range(5), 1.03
GRID = [
    "die.rows=2,3,4,5,6",
    "core.sram=64KiB,128KiB,256KiB,512KiB,1MiB",
    "matrix.units=1,2,4,8",
    "noc.bandwidth=64GB/s,256GB/s",
]
OPTIONS = ["--set=die.columns=4", "--set=die.dead=[]", "--precision=bf16", "--where=area_mm2<=135"]
GOALS = ["step_seconds", "energy_joules"]


def mlp() -> onnx.ModelProto:
    text = "g (float[512, 512] x) => (float[512, 512] y) { a = MatMul(x, u) b = Relu(a) y = MatMul(b, v) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    for name, shape in {"u": (512, 2048), "v": (2048, 512)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    return model


def timed_rows(folder: Path, *flags: str) -> list[dict[str, str]]:
    """All sweeps share a journal, which spares compiles and changes no result."""
    command = ["sweep", str(folder / "mlp.onnx"), *OPTIONS, *(f"--vary={axis}" for axis in GRID), *flags]
    result = CliRunner().invoke(dojoc, [*command, "-o", str(folder / "rows.csv")], catch_exceptions=False)
    if result.exit_code:
        sys.exit(result.output)
    with (folder / "rows.csv").open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["step_seconds"]]


def main() -> None:
    lines, worst = [], 0.0
    with tempfile.TemporaryDirectory() as name:
        onnx.save(mlp(), (folder := Path(name)) / "mlp.onnx")
        whole = timed_rows(folder)
        for goal in GOALS:
            values = [float(row[goal]) for row in whole]
            searches = (timed_rows(folder, f"--minimize={goal}", f"--points={POINTS}", f"--seed={s}") for s in SEEDS)
            ratios = [min(float(row[goal]) for row in rows) / min(values) for rows in searches]
            near = sum(value <= LIMIT * min(values) for value in values)
            lines.append((f"`{goal}`", f"{len(values)}", f"{near}", ", ".join(f"{ratio:.3f}" for ratio in ratios)))
            worst = max(worst, *ratios)
    header = ("Least", "Points within the area", "Of those, within 3% of the best", "Found over best, by seed")
    print(text := pages.table(header, lines))
    pages.write_results("design_search", text)
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
