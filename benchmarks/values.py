"""Rewrites results/values.md: the real models against onnxruntime, on the machines that Dojo is compared with.

python -m benchmarks.values [TARGET...]
"""

from __future__ import annotations

from typing import Any

from benchmarks import pages, real_models
from benchmarks.parts import chosen

# A pod's chips would nearly all idle, and each costs the executor time.
MACHINES: dict[str, dict[str, Any]] = {
    **{target: {} for target in ("dgx-v100", "dgx-a100", "dgx-a100-40gb", "dgx-h100")},
    **{target: {"devices": 8} for target in ("tpu-v4", "tpu-v5e", "tpu-v5p")},
    **{target: {} for target in ("groq-lpu", "gc200", "wse-2")},
}


def main() -> None:
    """The rows of other targets stay as they are."""
    page = (pages.RESULTS / "values.md").read_text("utf-8").splitlines()
    rows = {cells[0]: cells for cells in (line.strip("| ").split(" | ") for line in page if line.startswith("| `"))}
    for target in chosen(MACHINES, __doc__):
        errors = (real_models.checked_error(name, target=target, **MACHINES[target]) for name in real_models.TITLES)
        title = f"`{target}`"
        rows[title] = [title, *(f"{error:.1e}" for error in errors)]
        print(*rows[title], flush=True)
        pages.write_results("values", pages.table(["Target", *real_models.TITLES.values()], sorted(rows.values())))


if __name__ == "__main__":
    main()
