"""The modelled time of each kind of row, with its published layout pinned."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch

import dojoc
from benchmarks.measured.rows import Row
from dojoc.options import Options
from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.machine.mesh import Fabric, Mesh
from dojort.machine.model import Machine
from dojort.mesh.instructions import Buffer, Fetch, Shards, Store
from dojort.mesh.split import Axis, Split
from dojort.mesh.timing.demand import demand_of
from models.gpt import GPT, Size

_ONE_REGION = {"replicas": 1, "stages": 1, "microbatches": 1}


def modelled_seconds(row: Row, most_layers: int | None = None) -> float:
    """A model of one stage is cut to `most_layers`, with its vocabulary in proportion, and its time scaled up."""
    timed = {"gemm": _gemm, "collective": _collective, "train": _training}.get(row.task, _generation)
    if not most_layers or row.layers <= most_layers or row.stages > 1:
        return timed(row)
    share = most_layers / row.layers
    return timed(row.model_copy(update={"layers": most_layers, "vocabulary": round(row.vocabulary * share)})) / share


def _options(row: Row) -> dict[str, Any]:
    """bf16 stands in for fp16."""
    options: dict[str, Any] = {"target": row.target, "precision": "bf16", "weights": False}
    if row.slices > 1:
        shape = Options(target=row.target, devices=row.devices // row.slices).machine().system.slice
        return options | {"slice": shape, "overrides": {"system.columns": row.slices}}
    return options | {"devices": row.devices}


def _gemm(row: Row) -> float:
    shapes = f"bfloat16[{row.sequence}, {row.width}] x, bfloat16[{row.width}, {row.ffn}] w"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g ({shapes}) => (y) {{ y = MatMul(x, w) }}'
    )
    return float(dojoc.compile(model, **_options(row), **_ONE_REGION).summary()["step_seconds"])


def _collective(row: Row) -> float:
    """One kernel of the transfers that a sharded op would make, along one side of the machine."""
    count, overrides = row.devices, {"system.slice": (1, row.devices)}
    machine = Options(target=row.target, overrides=overrides).machine()
    assert isinstance(machine, Machine)
    part = row.bytes // 2 // count

    def cut(factor: int, *more: int) -> Split:
        sizes = (count, part, *more)
        return Split(
            sizes, tuple(1 if at == factor else size for at, size in enumerate(sizes)), (Axis("y", 1, count, factor),)
        )

    def home(layout: Split) -> Shards:
        return Shards(Buffer("sram", 0, layout.tile, DType.BF16), layout)

    whole = Buffer("sram", 0, (count, part), DType.BF16)
    gather = Fetch(home(cut(0)), cut(2, count), Access.plain((0, 1)), whole, "fetch", 0)
    scatter = Store(whole, cut(2, count), home(cut(0)), "add", "store", 0)
    shuffle = Fetch(home(cut(2, count)), cut(0, count), Access.plain((0, 1, 2)), whole, "fetch", 0)
    transfers: dict[str, list[Fetch | Store]] = {
        "all_gather": [gather],
        "reduce_scatter": [scatter],
        "all_reduce": [scatter, gather],
        "all_to_all": [shuffle],
    }
    demands = [demand_of(each, Fabric(machine, Mesh.fit(machine, 1, 1))) for each in transfers[row.model]]
    return machine.core.kernel_cycles / machine.core.clock + sum(each.seconds + each.latency for each in demands)


def _training(row: Row) -> float:
    """Selective recomputation keeps no scores, and nor does blockwise attention, which stands in for it."""
    size = Size(row.layers, row.width, row.heads, row.sequence, row.vocabulary, row.ffn, row.head)
    with torch.device("meta"):
        module = GPT(size, dropout=0)
        inputs = tuple(torch.zeros(row.batch, row.sequence, dtype=torch.int64) for _ in range(2))
    layout = {
        "replicas": row.replicas,
        "stages": row.stages,
        "microbatches": row.batch // row.replicas // row.microbatch,
        "interleave": row.interleave,
        "shard_state": "all" if row.sharded else "none",
        "strategy": "tensor",
        "recompute": "all" if row.recompute == "full" else "none",
        "attention": "blockwise" if row.flash or row.recompute == "attention" else "materialized",
    }
    return float(dojoc.compile(module, inputs, train="adamw", **_options(row), **layout).summary()["step_seconds"])


def _generation(row: Row) -> float:
    config = {
        "vocab_size": row.vocabulary,
        "num_hidden_layers": row.layers,
        "hidden_size": row.width,
        "num_attention_heads": row.heads,
        "max_position_embeddings": row.sequence + row.new_tokens + 2,
    }
    if row.gated:
        config |= {"model_type": "llama", "intermediate_size": row.ffn, "num_key_value_heads": row.kv_heads}
    else:
        config |= {"model_type": "gpt2", "n_inner": row.ffn}
    options = _options(row) | _ONE_REGION | {"stages": row.stages, "strategy": "tensor"}
    options["attention"] = "blockwise" if row.flash else "materialized"
    request = {"batch": row.batch, "prompt_tokens": row.sequence, "new_tokens": row.new_tokens or 2}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config), "utf-8")
        figures = dojoc.generate(folder, **request, **options)
    return float(figures[{"prefill": "first_token", "token": "token", "request": "request"}[row.task] + "_seconds"])
