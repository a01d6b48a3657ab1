"""Training from one die to the ExaPOD. Each table that is run replaces its namesake in results/scaling.md."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks import measure, pages
from benchmarks.parts import chosen

_DIES = {"dojo-d1": 1, "dojo-tile": 25, "dojo-tray": 150, "dojo-cabinet": 300, "dojo-exapod": 3000}
_COLUMNS = (
    "Case",
    "Replicas x stages x micro-batches",
    "Modelled step, ms",
    "Cautious, ms",
    "Share of peak",
    "At the bound",
    "Recomputed",
    "DRAM of a region, GB",
    "Compile, CPU s",
    "Host memory, GB",
)


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    args: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)


def _gpt(title: str, size: str, batch: int, layers: int | None = None, **options: Any) -> Case:
    return Case(title, "gpt", {"size": size, "batch": batch, "layers": layers}, options)


def _recomputing(recompute: str) -> Case:
    shape = {"replicas": 1, "stages": 1, "microbatches": 1}
    return _gpt(f"`{recompute}`", "124M", 8, recompute=recompute, **shape)


TABLES = {
    "One trillion parameters": [_gpt("SGD, 1,536 x 2,048 tokens", "1T", 1536, target="dojo-exapod", train="sgd")],
    "Strong scaling": [_gpt(f"`{target}`", "124M", 3072, target=target) for target in _DIES],
    "Weak scaling": [_gpt(f"`{target}`", "124M", 8 * dies, target=target) for target, dies in _DIES.items()],
    "Depth": [_gpt(f"{layers} layers", "124M", 8, layers) for layers in (4, 40)],
    "Memory against time": [_recomputing(recompute) for recompute in ("none", "auto", "all")],
    "Stand-ins for Tesla's workloads": [
        Case("Occupancy network, batch 8", "occupancy", {"batch": 8}, {"target": "dojo-tile"}),
        Case("Auto-labelling network, batch 8", "autolabel", {"batch": 8}, {"target": "dojo-tile"}),
    ],
}


def run_case(case: Case) -> list[str]:
    options = {"train": "adamw", "precision": "bf16", "weights": False, "args": {**case.args, "loss": True}}
    try:
        compiled = measure.compile_command(f"models/{case.model}.py:{case.model}", {**options, **case.options})
    except measure.FailedError as error:
        print(error, file=sys.stderr)
        return [case.title, "refused", *["-"] * (len(_COLUMNS) - 2)]
    summary, plan = compiled.result, compiled.result["plan"]
    return [
        case.title,
        f"{plan['replicas']} x {plan['stages']} x {plan['microbatches']}",
        f"{summary['step_seconds'] * 1e3:,.1f}",
        f"{summary['cautious_seconds'] * 1e3:,.1f}",
        f"{summary['utilization']:.1%}",
        f"{summary['utilization'] * summary['step_seconds'] / summary['bound_seconds']:.1%}",
        f"{plan['recomputed_flops'] / summary['flops']:.0%}",
        f"{summary['dram_peak_bytes'] / 1e9:.1f}",
        f"{compiled.cpu_seconds:.0f}",
        f"{compiled.peak_bytes / 1e9:.1f}",
    ]


def main() -> None:
    for title in chosen(TABLES, __doc__):
        table = pages.table(_COLUMNS, list(map(run_case, TABLES[title])))
        print(f"{title}\n{table}", flush=True)
        pages.write_results("scaling", table, title)


if __name__ == "__main__":
    main()
