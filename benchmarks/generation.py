"""What `dojoc generate` answers for full-size configs, and what that costs. Rewrites results/generation.md.

python -m benchmarks.generation [PATTERN...]

With patterns it only prints the rows whose model and machine contain one. The dimensions in configs/ are those of
the published models of the same names.
"""

from __future__ import annotations

import sys

from benchmarks import measure, pages
from benchmarks.parts import chosen
from dojort.machine.units import format_seconds

CONFIGS = measure.ROOT / "benchmarks" / "configs"
REQUEST = ("--prompt-tokens=1024", "--new-tokens=128")
HEADER = (
    "Model",
    "Machine",
    "Batch",
    "First token",
    "Each further",
    "Over its bound",
    "Its limit",
    "$ a million",
    "CPU s",
    "Peak GB",
)
# The config, the machine's flags and the batch
CASES = [
    ("llama-3-8b", "-t dojo-d1", 1),
    ("llama-3-8b", "-t tpu-v3 --slice 2x2", 1),
    ("llama-3-8b", "-t sn40l", 1),
    ("llama-3-8b", "-t dgx-h100 --devices 1", 1),
    ("llama-3-70b", "-t tpu-v3 --slice 4x4", 8),
    ("llama-3-70b", "-t sn40l --devices 16", 1),
    ("mixtral-8x7b", "-t tpu-v3 --slice 2x2", 1),
    ("deepseek-v3", "-t tpu-v3 --slice 8x8", 32),
]


def row(model: str, machine: str, batch: int) -> list[str]:
    flags = (*machine.split(), f"--batch={batch}", *REQUEST, "--json")
    run = measure.process(sys.executable, "-m", "dojoc", "generate", str(CONFIGS / f"{model}.json"), *flags)
    first, further = run.result["first_token_seconds"], run.result["token_seconds"]
    figures = [format_seconds(first), format_seconds(further), f"{further / run.result['decode']['bound_seconds']:.2f}"]
    dollars = run.result["dollars_per_million_tokens"]
    figures += [run.result["decode"]["bottleneck"], "unknown" if dollars is None else f"{dollars:.2f}"]
    cells = [model, f"`{machine}`", str(batch), *figures, f"{run.cpu_seconds:.0f}", f"{run.peak_bytes / 1e9:.1f}"]
    print(*cells, sep="  ", flush=True)
    return cells


def main() -> None:
    cases = {" ".join(case[:2]): case for case in CASES}
    rows = [row(*cases[name]) for name in chosen(cases, __doc__)]
    if len(rows) == len(CASES):
        pages.write_results("generation", pages.table(HEADER, rows))


if __name__ == "__main__":
    main()
