"""The measurements in rows.csv. results/measured.md gives their sources."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from dojort.files import replacing

HERE = Path(__file__).parent


class Row(BaseModel, frozen=True):
    """A GEMM is `sequence` x `width` x `ffn`. A collective's `bytes` are its whole buffer, as in nccl-tests."""

    source: str
    target: str
    devices: int
    task: Literal["gemm", "collective", "experts", "train", "prefill", "token", "request"]
    model: str
    grade: Literal["A", "B"]  # A: the source gives the whole workload
    layers: int = 0
    width: int = 0
    ffn: int = 0  # Of one expert, if there are several
    gated: bool = False
    heads: int = 0
    kv_heads: int = 0
    head: int = 0
    vocabulary: int = 0
    experts: int = 0
    top_k: int = 0
    sequence: int = 0
    new_tokens: int = 0
    batch: int = 1
    microbatch: int = 1  # Of one replica
    tensor: int = 1
    expert_parallel: int = 1
    stages: int = 1
    replicas: int = 1
    interleave: int = 1
    slices: int = 1
    sharded: Literal["none", "optimizer", "all"] = "none"
    recompute: Literal["none", "attention", "full", "unstated"] = "none"
    flash: bool = False
    precision: Literal["bf16", "fp8"] = "bf16"  # bf16 also stands for fp16.
    bytes: int = 0
    seconds: float

    @property
    def is_whole(self) -> bool:
        """A model's step or request, and no kernel."""
        return self.task not in ("gemm", "collective", "experts")

    @property
    def has_layout(self) -> bool:
        return self.is_whole and self.devices > 1

    @property
    def name(self) -> str:
        """Unique among the rows."""
        tokens = f"{self.batch} x {self.sequence}" + f" + {self.new_tokens}" * bool(self.new_tokens)
        cases = {
            "gemm": f"{self.sequence} x {self.width} x {self.ffn}",
            "collective": f"{self.model} of {self.bytes:,} B",
            "experts": f"{self.experts} experts, {self.sequence} tokens",
            "train": f"{self.model} in {self.precision}, {tokens}, recompute {self.recompute}",
        }
        case = cases.get(self.task, f"{self.model} {self.task}, {tokens}") + f", {self.stages} stages" * (
            self.stages > 1
        )
        return f"{self.source}: {case} on {self.devices} of {self.target}"


class Modelled(BaseModel):
    """What a row came to. It has a time or a refusal."""

    seconds: float | None = None
    refusal: str | None = None
    cpu_seconds: float


Layout = Literal["published", "auto"]
_FILES = {"published": HERE / "modelled.json", "auto": HERE / "modelled_auto.json"}
_RESULTS = TypeAdapter(dict[str, Modelled])


def read_results(layout: Layout = "published") -> dict[str, Modelled]:
    """By the row's name."""
    return _RESULTS.validate_json(_FILES[layout].read_bytes())


def write_results(results: dict[str, Modelled], layout: Layout) -> None:
    with replacing(_FILES[layout]) as draft:
        draft.write_bytes(_RESULTS.dump_json(dict(sorted(results.items())), indent=1, exclude_none=True) + b"\n")


def read_rows() -> list[Row]:
    with (HERE / "rows.csv").open(encoding="utf-8", newline="") as file:
        return [Row.model_validate({key: text for key, text in line.items() if text}) for line in csv.DictReader(file)]
