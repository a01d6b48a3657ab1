import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dojoc
from dojoc.frontend.torch import import_torch
from dojoc.ir.interpret import interpret
from models.moe import Experts, Size, moe
from tests.language_models.families import build
from tests.machines import small
from tests.slow import slow

MACHINES = {"die": {"overrides": small(3, 2)}, "tpu": {"target": "tpu-v3", "slice": (2, 1)}, "rdu": {"target": "sn40l"}}


class Grouped(torch.nn.Module):
    def forward(self, a, b, ends):
        return F.grouped_mm(a, b, offs=ends)


def runs(rows, groups):
    """Even, all in the first, all in the last, and random with some empty."""
    even, random = np.linspace(0, rows, groups + 1)[1:], np.random.default_rng(rows).integers(rows + 1, size=groups - 1)
    ends = (even, [rows] * groups, [0] * (groups - 1) + [rows], [*sorted(random), rows])
    return [torch.tensor(np.array(each), dtype=torch.int32) for each in ends]


@pytest.mark.parametrize(("rows", "groups"), [(4, 8), (12, 3), (4, 1), (1400, 4), (600, 40)])
@pytest.mark.parametrize("cut", ["rows", "columns", "sum"])
def test_grouped_products_at_any_load(cut, rows, groups):
    shapes = {
        "rows": [(rows, 4), (groups, 4, 8)],
        "columns": [(groups, 8, 4), (rows, 4)],
        "sum": [(rows, 4), (rows, 8)],
    }
    a, b = map(torch.randn, shapes[cut])
    a, b = a.T if cut == "sum" else a, b.T if cut == "columns" else b
    graph = import_torch(Grouped(), (a, b, runs(rows, groups)[0]))
    for ends in runs(rows, groups):
        (found,) = interpret(graph, {"a": a.numpy(), "b": b.numpy(), "ends": ends.numpy()}).values()
        np.testing.assert_allclose(found, Grouped()(a, b, ends), atol=1e-3)


@pytest.mark.parametrize("machine", ["die", slow("tpu"), slow("rdu")])
@pytest.mark.parametrize(("batch", "is_skewed"), [(2, True), slow(2, False), slow(60, True), slow(60, False)])
def test_training_follows_eager(batch, is_skewed, machine):
    torch.manual_seed(0)
    module, (ids, labels) = moe("tiny", batch, layers=1, loss=True)
    if is_skewed:  # Every token then chooses the first expert.
        module.words.weight.data += 5
        module.layers[0].router.weight.data[0] = 0.2
    program = dojoc.compile(module, (ids, labels), train="sgd", lr=0.3, **MACHINES[machine])
    eager = copy.deepcopy(module)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.3)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := eager(ids, labels)).backward()
        optimizer.step()
        found = program.run({"input_ids": ids.numpy(), "labels": labels.numpy()})
        assert found["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for key, weight in eager.state_dict().items():
        np.testing.assert_allclose(program.state_dict()[key], weight, atol=1e-5, err_msg=key)
    assert not torch.allclose(eager.layers[0].experts.widen, module.layers[0].experts.widen, atol=1e-4)


@pytest.mark.slow
def test_an_unedited_model_trains_under_torch_compile():
    model, ids = build("mixtral", num_hidden_layers=1), torch.randint(61, (2, 5))
    compiled = torch.compile(copied := copy.deepcopy(model), backend="dojoc", options={"overrides": small(2, 1)})
    for each in (model, compiled):
        each(ids, labels=ids, use_cache=False).loss.backward()
    for ours, theirs in zip(copied.parameters(), model.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


def timed(tokens, experts=16, **options):
    size = Size(1, 1024, 1, 1, 1024, experts, chosen=2)
    with torch.device("meta"):
        inputs = torch.empty(tokens, 1024), torch.empty(tokens, 2, dtype=torch.int64), torch.empty(tokens, 2)
        module = Experts(size)
    machine = {"target": "tpu-v3", "slice": (1, 1), "overrides": {"core.sram": "1MiB"}}
    return dojoc.compile(module, inputs, precision="bf16", weights=False, **machine | options).summary()


@pytest.mark.parametrize(("tokens", "read"), [(1, 2), (3, 6), (32, 16)])
def test_only_the_experts_in_use_are_read_and_each_once(tokens, read):
    summary, expert = timed(tokens), 3 * 1024**2
    assert summary["dram_bytes"] == pytest.approx(read * expert * 2, rel=0.1)
    assert summary["flops"] == pytest.approx(2 * tokens * 2 * expert, rel=0.01)
    assert summary["bound_seconds"] < summary["step_seconds"] < 3 * summary["bound_seconds"]


def test_the_busiest_expert_sets_the_time():
    even, uneven = timed(8192), timed(8192, expert_load=2)
    assert 1.4 < uneven["step_seconds"] / even["step_seconds"] < 2.2  # Uneven runs are also copied to pad them.
    assert uneven["flops"] == even["flops"]
    assert any("expert load is taken to be 2" in note for note in uneven["notes"])


def test_experts_that_are_looked_up_stay_off_the_links():
    summary = timed(120, experts=256, slice=(4, 4))
    assert summary["seconds_by_limit"]["DRAM"] > summary["seconds_by_limit"]["links"]


@pytest.mark.parametrize("machine", [{"target": "sn40l", "slice": None, "overrides": {}}, {}], ids=["rdu", "tpu"])
def test_an_expert_streams_where_rows_are_looked_up_slowly(machine):
    memory = "hbm" if machine else "dram"
    times = [
        timed(2, 256, **machine | {"overrides": {f"{memory}.random_share": share}})["step_seconds"]
        for share in (1, 0.1)
    ]
    assert times[1] < 1.2 * times[0]
