"""Published TPU measurements beside the modelled figures, for benchmarks/accuracy.py."""

from __future__ import annotations

from math import prod
from statistics import geometric_mean
from typing import Any

import torch

import dojoc
from benchmarks import steps
from benchmarks.comparison import Row, markdown, table
from models.gpt import GPT, Size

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


def summary(
    name: str, arguments: dict[str, Any], target: str, chips: tuple[int, int], **options: Any
) -> dict[str, Any]:
    file, _, function = name.partition("-")
    training = {"train": "sgd", "momentum": 0.9} if arguments.get("loss") else {}
    options |= {"target": target, "slice": chips, **steps.ONE_REGION, **training}
    return steps.summary(f"{file}.py:{function or file}", arguments, **options)


def v3_over_v2() -> str:
    rows, speedups = [], []
    for name, arguments in WORKLOADS.items():
        old, new = (summary(name, arguments, target, (1, 1)) for target in ("tpu-v2", "tpu-v3"))
        speedups.append(old["step_seconds"] / new["step_seconds"])
        written = ", ".join(f"{key}={value}" for key, value in arguments.items())
        times = (f"{step['step_seconds'] * 1e3:.3g}" for step in (old, new))
        rows.append([name, written, *times, f"{speedups[-1]:.2f}", f"{new['utilization']:.0%}", new["bottleneck"]])
    header = ["Model", "Arguments", "v2, ms", "v3, ms", "v3 over v2", "Share of v3's peak", "v3's limit"]
    return f"{markdown(header, rows)}\n\nThe geometric mean is **{geometric_mean(speedups):.2f}**."


def _resnet_row(chips: tuple[int, int], batch: int, measured_ms: float) -> Row:
    step, count = summary("resnet", {"batch": batch, "loss": True}, "tpu-v3", chips, strategy="data"), prod(chips)
    others = {"HBM traffic of a chip": f"{step['dram_bytes'] / count / 1e9:.0f} GB"}
    return Row(f"{count:,} chips, {batch // count} images each", measured_ms, step["step_seconds"] * 1e3, others)


def resnet() -> str:
    """The measured steps are from Google's MLPerf Training 0.6 logs."""
    measured = {(4, 4): 131.2, (8, 8): 131.0, (16, 8): 136.8}
    return table([_resnet_row(chips, 256 * prod(chips), ms) for chips, ms in measured.items()], "ms")


def resnet_pod() -> str:
    measured = {(16, 16): 79.3, (32, 16): 44.2, (32, 32): 25.2}
    return table([_resnet_row(chips, 32768, ms) for chips, ms in measured.items()], "ms")


def gpt() -> str:
    """The measured step is from the benchmarks of mesh-transformer-jax."""
    with torch.device("meta"):
        module = GPT(Size(layers=24, width=3072, heads=8, context=1024, vocabulary=256), dropout=0)
        inputs = tuple(torch.zeros(16, 1024, dtype=torch.int64) for _ in range(2))
    options = {"target": "tpu-v3", "slice": (2, 2), "train": "adamw", "strategy": "tensor", **steps.ONE_REGION}
    step = dojoc.compile(module, inputs, precision="bf16", weights=False, **options).summary()
    return table([Row("4 chips", 1093.85, step["step_seconds"] * 1e3)], "ms")
