"""Whether more hardware is ever slower for MiniLM, with and without borrowed plans. Rewrites results/sweeps.md."""

from __future__ import annotations

import csv
import subprocess
import sys
import tempfile
from itertools import combinations
from pathlib import Path

from benchmarks import pages, real_models
from benchmarks.parts import chosen

BATCH = 8
LIMIT = 1.02
# Each from less hardware to more
SWEEPS = {
    "sram": ("dojo-d1", "bf16", "core.sram=64KiB,256KiB,512KiB,1.25MiB,4MiB"),
    "links": ("dojo-d1", "bf16", "noc.bandwidth=32GB/s,128GB/s,512GB/s,2TB/s"),
    "rows": ("dojo-d1", "bf16", "die.rows=10,16,17,19,20"),
    "tile": ("dojo-tile", "bf16", "slice=1x1,2x2,3x3,5x5"),
    "pod": ("tpu-v3", "fp32", "slice=8x8,16x16,default"),
}


def swept(model: Path, target: str, precision: str, vary: str) -> list[dict[str, str]]:
    dims = [f"--dim={name}={length}" for name, length in real_models.dims("minilm", BATCH).items()]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rows.csv")
        command = ["sweep", str(model), *dims, f"--precision={precision}", "-t", target, "--vary", vary]
        subprocess.run([sys.executable, "-m", "dojoc", *command, "-o", output], check=True, stdout=sys.stderr)
        with output.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))


def worst_ratio(rows: list[dict[str, str]], column: str) -> float:
    """Of a larger machine's time to a smaller one's. A refusal after a success is infinitely slow."""
    seconds = [float(row[column] or "inf") for row in rows]
    return max(larger / smaller for smaller, larger in combinations(seconds, 2) if smaller < float("inf"))


def main() -> None:
    names = chosen(SWEEPS, __doc__)
    model, worst = real_models.onnx_file("minilm"), 0.0
    header = ("Target", "`--vary`", "Modelled steps, us (b: borrowed)", "Worst ratio, own plans", "With borrowing")
    lines = []
    for target, precision, vary in (SWEEPS[name] for name in names):
        rows = swept(model, target, precision, vary)
        steps = ", ".join(
            f"{float(row['step_seconds'] or 'nan') * 1e6:.0f}{'b' * bool(row['borrowed'])}" for row in rows
        )
        own, final = (worst_ratio(rows, column) for column in ("own_step_seconds", "step_seconds"))
        lines.append((f"`{target}`, {precision}", f"`{vary}`", steps, f"{own:.3f}", f"{final:.3f}"))
        worst = max(worst, final)
    print(text := pages.table(header, lines))
    if len(names) == len(SWEEPS):
        pages.write_results("sweeps", text)
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
