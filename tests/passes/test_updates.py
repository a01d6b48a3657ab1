"""Updates of a few rows, which happen in place."""

from itertools import cycle, product

import numpy as np
import pytest
import torch
from torch import nn

import dojoc
from dojoc.compiler import compile_graph, run_passes
from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.ir.update import updated_dim
from dojoc.ir.verify import verify
from dojoc.options import Options
from dojoc.passes.updates import update_rows
from dojoc.plan.file import Fusion
from dojort.dtypes import DType
from dojort.mesh.instructions import walk
from models.llama import decode
from tests.machines import small
from tests.passes.graphs import normal, two_runs
from tests.random_graphs import assert_same_outputs
from tests.random_updates import SPELLINGS, random_update

MACHINES = [{"target": "dojo-d1"}, {"target": "tpu-v3", "slice": (2, 2)}, {"target": "sn40l"}]


def updates_in(graph, feeds):
    """How many it finds, once their values are known to be right."""
    updated = update_rows(run_passes(graph, Fusion(cores=4, sram_bytes=2**16), Options())[1], 0)
    verify(updated)
    assert_same_outputs(two_runs(updated, feeds), two_runs(graph, feeds))
    return sum(updated_dim(op) is not None for op in updated.ops)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_an_update(spelling):
    assert [updates_in(*random_update(seed, spelling)) for seed in range(4)] == [1] * 4


@pytest.mark.parametrize(("count", "decay", "expected"), [(5, 1.0, 1), (45, 1.0, 1), (5, 0.9, 0), (80, 1.0, 0)])
def test_sums_for_repeated_and_missing_rows(count, decay, expected):
    """Weight decay changes every row, and most rows are cheaper to write all together."""
    builder = Builder()
    table = builder.state("table", (100, 6), DType.F32, lambda: normal(100, 6))
    ids, gradient = builder.input("ids", (count, 1), DType.I64), builder.input("gradient", (count, 6), DType.F32)
    builder.update(table, table * decay - ops.scatter(gradient, ids, 0, 100, "add") * 0.1)
    feeds = {"ids": np.resize([99, 0, -1, 99, 100, 7, 0], (count, 1)), "gradient": normal(count, 6)}
    assert updates_in(builder.finish({"y": gradient * 2}), feeds) == expected


class Cache(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.rows = write, nn.Buffer(torch.zeros(4, 32, 32768, 128))

    def forward(self, row, at):
        self.write(self.rows, row, at)
        return row.sum()


WRITES = {
    "index_copy_": lambda rows, row, at: rows.index_copy_(2, at, row),
    "index_put_": lambda rows, row, at: rows.__setitem__((..., at, slice(None)), row),
    "scatter_": lambda rows, row, at: rows.scatter_(2, at.expand_as(row), row),
    "slice": lambda rows, row, _: rows[:, :, 7:8].copy_(row),
    "where": lambda rows, row, at: rows.copy_(torch.where(torch.arange(32768)[:, None] == at, row, rows)),
}


class Extended(nn.Module):
    def forward(self, past, row):
        return torch.cat([past, row], 2)


@pytest.mark.parametrize(("spelling", "machine"), [*zip(WRITES, cycle(MACHINES)), *product(["cat"], MACHINES)])
def test_one_row_of_a_large_cache_takes_microseconds(spelling, machine):
    with torch.device("meta"):
        row, at, past = torch.zeros(4, 32, 1, 128), torch.zeros(1, dtype=torch.long), torch.zeros(4, 32, 32767, 128)
        model, inputs = (Cache(WRITES[spelling]), (row, at)) if spelling in WRITES else (Extended(), (past, row))
    summary = dojoc.compile(model, inputs, weights=False, **machine).summary()
    assert summary["bound_seconds"] <= summary["step_seconds"] < 30e-6
    assert 2 * 2**16 <= summary["dram_bytes"] < 4 * 2**16


@pytest.mark.parametrize("machine", MACHINES)
def test_sgd_on_a_large_table_moves_only_the_rows_in_use(machine):
    with torch.device("meta"):
        model, ids = nn.Embedding(2**20, 128, padding_idx=0), torch.zeros(8, 8, dtype=torch.long)
    summary = dojoc.compile(model, (ids,), train="sgd", loss="mse", weights=False, **machine).summary()
    assert summary["dram_bytes"] < 8 * 64 * 128 * 4
    assert summary["step_seconds"] < 50e-6


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_decode_step_moves_its_weights_and_its_cache_once(machine):
    with torch.device("meta"):
        model, inputs = decode(batch=16, layers=4)
    summary = dojoc.compile(model, inputs, precision="bf16", weights=False, **machine).summary()
    read = [*model.layers.parameters(), *model.head.parameters(), *model.buffers()]
    assert summary["dram_bytes"] <= 1.15 * 2 * sum(each.numel() for each in read)


@pytest.mark.slow
def test_a_static_cache_in_a_whole_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    llama = transformers.LlamaForCausalLM(config).eval()

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.llama, self.cache = llama, transformers.StaticCache(config=config, max_cache_len=128)
            self.cache.early_initialization(1, 2, 8, torch.float32, "cpu")

        def forward(self, ids):
            return self.llama(input_ids=ids, past_key_values=self.cache, use_cache=True).logits

    machine = {"target": "dojo-d1", "overrides": small(1, 2), "strategy": "greedy"}
    program, eager = dojoc.compile(Decoder(), (torch.tensor([[0]]),), **machine), Decoder()
    assert sum(each.kind == "store" and bool(each.indices) for each in walk(program.code.stages[0].instructions)) == 2
    for ids in torch.tensor([3, 7, 1]).view(3, 1, 1):
        with torch.no_grad():
            np.testing.assert_allclose(*program.run({"ids": ids.numpy()}).values(), eager(ids), atol=1e-5)


@pytest.mark.parametrize("spelling", ["concatenation", "slice"])
def test_an_update_that_is_sent_to_a_later_stage(spelling):
    graph, feeds = next(case for seed in range(99) if not (case := random_update(seed, spelling))[0].state)
    options = Options(target="dojo-d1", overrides=small(2, 4, core__sram=8192), stages=2, strategy="greedy")
    program = compile_graph(graph, options)
    assert any(each.kind == "store" and each.indices for each in walk(program.code.stages[0].instructions))
    assert_same_outputs(program.run(feeds), two_runs(graph, feeds))


@pytest.mark.parametrize(
    "machine",
    [
        {"target": "dojo-d1", "overrides": small(2, 2, core__sram=8192), "stages": 1},
        {"target": "dojo-d1", "overrides": small(2, 4, core__sram=8192), "stages": 2},
        {"target": "dojo-d1", "overrides": small(2, 4, core__sram=8192), "replicas": 2},
        {"target": "sn10", "overrides": {"sockets": 2, "socket.reconfiguration": 1e-9}},
    ],
)
def test_a_table_trains_as_in_eager(machine):
    model = nn.Sequential(nn.Embedding(500, 8, padding_idx=0), nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 2))
    ids, labels = torch.tensor([[499, 0, 7], [7, 7, 1]]), torch.randn(2, 3, 2)
    program = dojoc.compile(model, (ids,), train="sgd", lr=0.5, loss="mse", strategy="greedy", **machine)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        program.run({"input": ids.numpy(), "labels": labels.numpy()})
        optimizer.zero_grad()
        nn.functional.mse_loss(model(ids), labels).backward()
        optimizer.step()
    np.testing.assert_allclose(program.state_dict()["0.weight"], model[0].weight.detach(), atol=1e-5)
