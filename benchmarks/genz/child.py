"""Runs in GenZ's own environment. Reads the rows in the JSON file that it is given, and prints GenZ's times."""

from __future__ import annotations

import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import GenZ

_SYSTEMS = {"dgx-a100": "A100_80GB_GPU", "dgx-a100-40gb": "A100_40GB_GPU", "dgx-h100": "H100_GPU"}


def seconds(row: dict[str, Any], efficiency: float) -> float:
    """A request is a prefill, and then a step at the mean length for each further token."""
    model = GenZ.ModelConfig(
        vocab_size=row["vocabulary"],
        hidden_size=row["width"],
        intermediate_size=row["ffn"],
        num_ffi=2 if row["gated"] else 1,
        num_decoder_layers=row["layers"],
        num_attention_heads=row["heads"],
        num_key_value_heads=row["kv_heads"] or None,
        head_dim=row["head"] or None,
        num_experts=row["experts"] or 1,
        expert_top_k=row["top_k"] or 1,
    )
    case = {
        "model": model,
        "batch_size": -(-row["batch"] // row["replicas"]),
        "input_tokens": row["sequence"],
        "system_name": _SYSTEMS.get(row["target"], row["target"]),
        "system_eff": efficiency,
        "bits": row["precision"],
        "tensor_parallel": row["tensor"],
        "pipeline_parallel": row["stages"],
    }
    steps, total = {"prefill": 0, "token": 1, "request": row["new_tokens"] - 1}[row["task"]], 0.0
    if row["task"] != "token":  # In a pipeline its latency is that of one micro-batch, and its throughput of them all.
        total += case["batch_size"] / GenZ.prefill_moddeling(**case)["Throughput"]
    if steps:
        total += steps * GenZ.decode_moddeling(**case, output_tokens=row["new_tokens"] // 2, Bb=1)["Latency"] / 1e3
    return float(total)


def answer(row: dict[str, Any]) -> dict[str, Any]:
    started = time.process_time()
    try:
        full = seconds(row, 1)
    except ValueError as error:
        return {"refusal": str(error).partition(". ")[0], "cpu_seconds": round(time.process_time() - started, 3)}
    cpu_seconds = round(time.process_time() - started, 3)
    return {"seconds": round(full, 7), "scaled_seconds": round(seconds(row, 0.5) - full, 7), "cpu_seconds": cpu_seconds}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({name: answer(row) for name, row in json.loads(Path(sys.argv[1]).read_bytes()).items()}))
