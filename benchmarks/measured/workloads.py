"""The modelled time of each kind of row, with its published layout pinned."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch

import dojoc
from benchmarks.measured.experts import experts_config, experts_program, replicas_of_experts
from benchmarks.measured.rows import Row
from benchmarks.steps import ONE_REGION
from dojoc.options import Options
from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.machine.mesh import Fabric, Mesh
from dojort.machine.model import Machine
from dojort.mesh.instructions import Buffer, Fetch, Shards, Store
from dojort.mesh.program import MeshProgram
from dojort.mesh.split import Axis, Split
from dojort.mesh.timing.demand import demand_of
from dojort.program.program import Program
from models.gpt import GPT, Size


def modelled_seconds(row: Row, is_pinned: bool = True) -> float:
    """Unless it `is_pinned`, a workload's layout is the compiler's choice."""
    if kernel := {"gemm": _gemm, "collective": _collective, "experts": _experts}.get(row.task):
        return kernel(row)
    attention = "blockwise" if row.flash or row.recompute == "attention" else "materialized"
    options = _options(row) | {"attention": attention} | (_layout(row) if is_pinned else {})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_config(row)), "utf-8")
        return (_training if row.task == "train" else _generation)(row, folder, options)


def _options(row: Row) -> dict[str, Any]:
    options: dict[str, Any] = {"target": row.target, "precision": row.precision, "weights": False}
    if row.slices > 1:
        shape = Options(target=row.target, devices=row.devices // row.slices).machine().system.slice
        return options | {"slice": shape, "overrides": {"system.columns": row.slices}}
    return options | {"devices": row.devices}


def _layout(row: Row) -> dict[str, Any]:
    """Where a source also cuts the sequence among devices, only `auto` can do likewise."""
    cuts_sequence = row.devices > row.replicas * row.stages * row.tensor
    layout = {"replicas": row.replicas, "stages": row.stages, "strategy": "auto" if cuts_sequence else "tensor"}
    if row.task != "train":
        return layout
    return layout | {
        "replicas": replicas_of_experts(row),
        "microbatches": row.batch // row.replicas // row.microbatch,
        "interleave": row.interleave,
        "schedule": "1f1b",
        "shard_state": row.sharded,
        "recompute": {"full": "all", "unstated": "auto"}.get(row.recompute, "none"),
    }


def _config(row: Row) -> dict[str, Any]:
    """Of the family in transformers that has the row's layers."""
    config = {
        "vocab_size": row.vocabulary,
        "num_hidden_layers": row.layers,
        "hidden_size": row.width,
        "num_attention_heads": row.heads,
        "max_position_embeddings": row.sequence + row.new_tokens + 2,
    }
    if not row.gated:
        dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0)
        return config | dropout | {"model_type": "gpt2", "n_inner": row.ffn}
    config |= {"num_key_value_heads": row.kv_heads, "head_dim": row.head}
    return config | {"model_type": "llama", "intermediate_size": row.ffn} | (experts_config(row) if row.experts else {})


def _step_seconds(program: Program) -> float:
    """That of its summary, without the further timings that a summary needs."""
    assert isinstance(program, MeshProgram)
    return program.timing.seconds


def _gemm(row: Row) -> float:
    shapes = f"bfloat16[{row.sequence}, {row.width}] x, bfloat16[{row.width}, {row.ffn}] w"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g ({shapes}) => (y) {{ y = MatMul(x, w) }}'
    )
    return _step_seconds(dojoc.compile(model, **_options(row), **ONE_REGION))


def _experts(row: Row) -> float:
    return float(experts_program(row, _options(row) | ONE_REGION).summary()["step_seconds"])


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


def _training(row: Row, folder: str, options: dict[str, Any]) -> float:
    if row.gated or row.heads * row.head == row.width:
        program = dojoc.compile(folder, dims={"batch": row.batch, "sequence": row.sequence}, train="adamw", **options)
    else:  # GPT-2's heads always make up its width.
        size = Size(row.layers, row.width, row.heads, row.sequence, row.vocabulary, row.ffn, row.head)
        with torch.device("meta"):
            module, tokens = GPT(size, dropout=0), torch.zeros(row.batch, row.sequence, dtype=torch.int64)
        program = dojoc.compile(module, (tokens, tokens.clone()), train="adamw", **options)
    return _step_seconds(program)


def _generation(row: Row, folder: str, options: dict[str, Any]) -> float:
    request = {"batch": row.batch, "prompt_tokens": row.sequence, "new_tokens": row.new_tokens or 2}
    figures = dojoc.generate(folder, **request, **options)
    return float(figures[{"prefill": "first_token", "token": "token", "request": "request"}[row.task] + "_seconds"])
