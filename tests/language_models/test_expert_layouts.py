"""The experts of transformers, with the batch split and with the experts spread over devices."""

import copy

import numpy as np
import pytest
import torch

import dojoc
from dojoc.frontend.torch import import_torch
from dojoc.ir.interpret import interpret
from tests.language_models.families import build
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
