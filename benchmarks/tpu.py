"""The modelled speed of one TPU v3 chip over one v2 chip, in bf16, on the workloads in models/.

python -m benchmarks.tpu [NAME...]     a Markdown table, for docs/tpu.md
python -m benchmarks.tpu --resnet      ResNet-50 training on 16 v3 chips, beside the measured step
"""

from __future__ import annotations

import argparse
from statistics import geometric_mean
from typing import Any

import torch

import dojoc
from models import MODELS

# Jouppi et al., CACM 2020: the geometric mean over Google's training workloads
PUBLISHED_SPEEDUP = 1.8
# From Google's MLPerf Training 0.6 logs for ResNet-50 on 16 v3 chips
MEASURED_RESNET_SECONDS = 0.1312

# Each has a batch that fits a v2 chip. Those with a loss are trained.
WORKLOADS: dict[str, dict[str, Any]] = {
    "mlp": {"width": 4096, "layers": 4, "batch": 2048, "loss": True},
    "dlrm": {"batch": 4096},
    "bert": {"layers": 2, "batch": 16, "loss": True},
    "gpt": {"layers": 2, "batch": 4, "loss": True},
    "llama-prefill": {"layers": 2},
    "llama-decode": {"layers": 2, "batch": 8},
    "resnet": {"batch": 64},
    "unet": {"batch": 2},
    "occupancy": {"size": "small"},
    "autolabel": {"size": "small"},
}


def summary(name: str, arguments: dict[str, Any], target: str, chips: tuple[int, int]) -> dict[str, Any]:
    with torch.device("meta"):
        module, inputs = MODELS[name](**arguments)
    training = {"train": "sgd", "momentum": 0.9} if arguments.get("loss") else {}
    options = {"target": target, "slice": chips, "precision": "bf16", "weights": False, **training}
    return dojoc.compile(module, inputs, **options, replicas=1, stages=1, microbatches=1).summary()


def compare_chips(names: list[str]) -> None:
    print("| Model | Arguments | v2, ms | v3, ms | v3 over v2 | Share of v3's peak | v3's limit |")
    print("|---|---|---|---|---|---|---|")
    speedups = []
    for name in names:
        old, new = (summary(name, WORKLOADS[name], target, (1, 1)) for target in ("tpu-v2", "tpu-v3"))
        speedups.append(old["step_seconds"] / new["step_seconds"])
        arguments = ", ".join(f"{key}={value}" for key, value in WORKLOADS[name].items())
        print(
            f"| {name} | {arguments} | {old['step_seconds'] * 1e3:.3g} | {new['step_seconds'] * 1e3:.3g} "
            f"| {speedups[-1]:.2f} | {new['utilization']:.0%} | {new['bottleneck']} |",
            flush=True,
        )
    print(f"\nGeometric mean: {geometric_mean(speedups):.2f} modelled, {PUBLISHED_SPEEDUP} published")


def compare_resnet() -> None:
    step = summary("resnet", {"batch": 16 * 256, "loss": True}, "tpu-v3", (4, 4))
    print(f"{step['step_seconds'] * 1e3:.1f} ms modelled, {MEASURED_RESNET_SECONDS * 1e3:.1f} ms measured")
    print(", ".join(f"{limit} {seconds * 1e3:.1f}" for limit, seconds in step["seconds_by_limit"].items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--resnet", action="store_true")
    chosen = parser.parse_args()
    if unknown := set(chosen.names) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)!r}")
    if chosen.resnet:
        compare_resnet()
    else:
        compare_chips(chosen.names or list(WORKLOADS))
