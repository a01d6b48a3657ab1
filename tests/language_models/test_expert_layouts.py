"""The experts of transformers, with the batch split and with the experts spread over devices."""

import copy

import numpy as np
import pytest
import torch

import dojoc
from dojoc.frontend.torch import import_torch
from dojoc.ir.interpret import interpret
from tests.language_models.families import build, config_of
from tests.machines import small
from tests.slow import slow

DIE = {"overrides": small(2, 2)}
CLUSTER = {"target": "dgx-h100", "devices": 4, "overrides": {"tile.rows": 2}}


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        logits = self.model(ids).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flip(1).flatten())


class Layer(torch.nn.Module):
    def __init__(self, family):
        super().__init__()
        self.experts = build(family, num_hidden_layers=4).model.layers[-1].mlp.experts

    def forward(self, x, chosen, shares):
        return self.experts(*(each.flatten(0, 1) for each in (x, chosen, shares))).view_as(x)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (3, 5), (2, 2500)])
def test_any_routing_gives_the_values_of_transformers(family, batch, tokens):
    layer = Layer(family)
    count, x, shares = len(layer.experts.down_proj), torch.randn(batch, tokens, 16), torch.rand(batch, tokens, 2)
    random = torch.randint(count, (batch, tokens, 2))
    graph = import_torch(layer, (x, random, shares))
    for chosen in (random, 0 * random, 0 * random + count - 1):
        (found,) = interpret(graph, {"x": x.numpy(), "chosen": chosen.numpy(), "shares": shares.numpy()}).values()
        np.testing.assert_allclose(found, layer(x, chosen, shares).detach(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "shape", "options"),
    [
        ("mixtral", (4, 5), CLUSTER | {"replicas": 2, "microbatches": 2, "shard_state": "optimizer"}),
        slow("qwen3_moe", (4, 3), CLUSTER | {"replicas": 1, "microbatches": 1, "strategy": "tensor"}),
        slow("qwen3_moe", (4, 1), CLUSTER | {"replicas": 2, "stages": 2, "microbatches": 2, "shard_state": "all"}),
        slow("mixtral", (3, 4), DIE | {"replicas": 2}),
        slow("mixtral", (4, 150), DIE | {"microbatches": 2}),
    ],
)
def test_training_follows_eager(family, shape, options):
    module, ids = Loss(build(family, num_hidden_layers=options.get("stages", 1))), torch.randint(61, shape)
    program = dojoc.compile(module, (ids,), train="sgd", lr=0.1, momentum=0.5, precision="fp32", **options)
    eager = copy.deepcopy(module)
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1, momentum=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := eager(ids)).backward()
        optimizer.step()
        assert program.run({"ids": ids.numpy()})["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for key, weight in eager.state_dict().items():
        np.testing.assert_allclose(program.state_dict()[key], weight, atol=1e-4, err_msg=key)


def timed(folder, batch, **options):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_local_experts": 8, "num_hidden_layers": 1}
    config_of("mixtral", **sizes).save_pretrained(folder)
    step = {"train": "adamw", "precision": "bf16", "recompute": "none", "dims": {"batch": batch, "sequence": 512}}
    return dojoc.compile(folder, target="dgx-h100", devices=4, stages=1, **step | options).summary()


@pytest.mark.parametrize("strategy", ["tensor", slow("auto")])
def test_tokens_go_to_the_experts_and_not_the_experts_to_the_tokens(strategy, tmp_path):
    summary, weights = timed(tmp_path, 4, replicas=1, microbatches=1, strategy=strategy), 8 * 3 * 512 * 4096
    assert summary["dram_peak_bytes"] < 20 * weights / 4 * 1.2  # A weight, its moments, its gradient and its copy
    assert summary["seconds_by_limit"].get("links", 0) < 2 * weights * 3 / 4 / 450e9 / 2  # Half of one all-gather
    assert summary["flops"] == pytest.approx(6 * 4 * 512 * weights * 2 / 8, rel=0.03)


@pytest.mark.slow
def test_a_plan_of_a_split_batch_is_replayed(tmp_path):
    module, ids = Loss(build("qwen3_moe", num_hidden_layers=1)), torch.randint(61, (4, 1))
    first = dojoc.compile(module, (ids,), replicas=2, microbatches=2, **DIE)
    again = dojoc.compile(module, (ids,), plan=first.code.plan, **DIE)
    assert again.summary()["plan"] == first.summary()["plan"]
    (loss,) = again.run({"ids": ids.numpy()}).values()
    assert loss == pytest.approx(module(ids).item(), rel=1e-4)


@pytest.mark.slow
def test_latent_attention_does_not_expand_its_cache(tmp_path):
    config_of("deepseek_v3", num_hidden_layers=1, v_head_dim=64, kv_lora_rank=32).save_pretrained(tmp_path)
    short, long = (dojoc.generate(tmp_path, prompt_tokens=n, new_tokens=2, **DIE)["decode"]["flops"] for n in (8, 40))
    assert (long - short) / 32 == pytest.approx(2 * 4 * (32 + 4 + 32))  # For each head, a score and a sum of latents


@pytest.mark.slow
def test_replicas_with_no_room_for_the_experts_share_them(tmp_path):
    layout = {"replicas": 4, "microbatches": 2, "shard_state": "optimizer", "strategy": "tensor"}
    alone = timed(tmp_path, 8, **layout)
    size = int(0.9 * alone["dram_peak_bytes"])
    shared = timed(tmp_path, 8, **layout, overrides={"dram.size": size})
    assert (alone["plan"]["replicas"], shared["plan"]["replicas"]) == (4, 1)
    assert shared["dram_peak_bytes"] <= size
    assert any("every 4 share them" in note for note in shared["notes"])
