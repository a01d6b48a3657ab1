"""The measurements in rows.csv. docs/accuracy.md gives their sources."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

HERE = Path(__file__).parent


class Row(BaseModel, frozen=True):
    """A GEMM is `sequence` x `width` x `ffn`. A collective's `bytes` are its whole buffer, as in nccl-tests."""

    source: str
    target: str
    devices: int
    task: Literal["gemm", "collective", "train", "prefill", "token", "request"]
    model: str
    grade: Literal["A", "B"]  # A: the source gives the whole workload
    layers: int = 0
    width: int = 0
    ffn: int = 0
    gated: bool = False
    heads: int = 0
    kv_heads: int = 0
    head: int = 0
    vocabulary: int = 0
    sequence: int = 0
    new_tokens: int = 0
    batch: int = 1
    microbatch: int = 1  # Of one replica
    tensor: int = 1
    stages: int = 1
    replicas: int = 1
    interleave: int = 1
    slices: int = 1
    sharded: Literal["", "fsdp"] = ""
    recompute: Literal["none", "attention", "full"] = "none"
    flash: bool = False
    bytes: int = 0
    seconds: float

    @property
    def name(self) -> str:
        if self.task == "gemm":
            case = f"{self.sequence} x {self.width} x {self.ffn}"
        elif self.task == "collective":
            case = f"{self.model} of {self.bytes:,} B"
        else:
            case = f"{self.model} {self.task}, {self.batch} x {self.sequence}" + f" + {self.new_tokens}" * bool(
                self.new_tokens
            )
            case += f", recompute {self.recompute}" * (self.task == "train") + f", {self.stages} stages" * (
                self.stages > 1
            )
        return f"{self.source}: {case} on {self.devices} of {self.target}"


def read_rows() -> list[Row]:
    with (HERE / "rows.csv").open(encoding="utf-8", newline="") as file:
        return [Row.model_validate({key: text for key, text in line.items() if text}) for line in csv.DictReader(file)]
