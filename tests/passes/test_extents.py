"""Attention that leaves out what its mask removes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dojoc
from dojoc.passes import extents
from dojort.checked import run_checked
from tests.machines import small

TOKENS, HEADS, DEPTH = 67, 2, 4
LOWEST = torch.finfo(torch.float32).min


def ages(tokens):
    return torch.arange(tokens)[:, None] - torch.arange(tokens)


def causal(q, k, v, _):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def full(q, k, v, _):
    return F.scaled_dot_product_attention(q, k, v)


def sliding(q, k, v, _):
    return F.scaled_dot_product_attention(q, k, v, (ages(q.shape[2]) >= 0) & (ages(q.shape[2]) < 9))


def padded(q, k, v, is_token):
    return F.scaled_dot_product_attention(q, k, v, (ages(q.shape[2]) >= 0) & is_token)


def added(q, k, v, _):
    return (q @ k.mT + torch.where(ages(q.shape[2]) >= 0, 0.0, LOWEST)).softmax(-1) @ v


def added_and_padded(q, k, v, is_token):
    """A row that is masked wholly attends to every key, so nothing may be left out."""
    return (q @ k.mT + torch.where((ages(q.shape[2]) >= 0) & is_token, 0.0, LOWEST)).softmax(-1) @ v


def filled(q, k, v, _):
    return (q @ k.mT).masked_fill(torch.ones(TOKENS, TOKENS).triu(1).bool(), -torch.inf).softmax(-1) @ v


class Attention(torch.nn.Module):
    def __init__(self, attend, depth=DEPTH):
        super().__init__()
        self.attend, self.scales = attend, torch.nn.Parameter(torch.linspace(0.5, 1.5, 3 * depth).view(3, depth))

    def forward(self, x, is_token):
        return self.attend(*(x[at] * self.scales[at] for at in range(3)), is_token)


def inputs():
    x = torch.randn(3, 1, HEADS, TOKENS, DEPTH, generator=torch.Generator().manual_seed(0))
    return x, torch.arange(TOKENS) >= 3


@pytest.fixture
def short_bands(monkeypatch):
    monkeypatch.setattr(extents, "FEWEST_ROWS", 20)
    monkeypatch.setattr(extents, "KEY_BLOCK", 4)


def compiled(attend, sram=8192, **options):
    machine = {"target": "dojo-d1", "overrides": small(2, 2, core__sram=sram), "strategy": "greedy"}
    return dojoc.compile(Attention(attend), inputs(), stages=1, replicas=1, microbatches=1, **machine, **options)


def has_bands(folder):
    return ".band" in max(folder.iterdir()).read_text()


@pytest.mark.parametrize(
    ("attend", "sram"),
    [
        (causal, 8192),
        (sliding, 8192),
        (padded, 8192),
        (added, 8192),
        (added_and_padded, 8192),
        (filled, 8192),
    ],
)
def test_bands_give_the_values_of_the_whole(short_bands, tmp_path, attend, sram):
    program, (x, is_token) = compiled(attend, sram, dump_ir=tmp_path), inputs()
    assert has_bands(tmp_path) == (attend is not added_and_padded)
    expected, feeds = Attention(attend)(x, is_token).detach(), {"x": x.numpy(), "is_token": is_token.numpy()}
    for outputs in (program.run(feeds), run_checked(program.code, program._array, [feeds]).outputs[0]):
        np.testing.assert_allclose(*outputs.values(), expected, atol=1e-5)


@pytest.mark.parametrize("attend", [causal, pytest.param(sliding, marks=pytest.mark.slow)])
def test_bands_give_the_gradients_of_the_whole(short_bands, tmp_path, attend):
    program, (x, is_token) = compiled(attend, train="sgd", lr=1.0, loss="mse", dump_ir=tmp_path), inputs()
    assert has_bands(tmp_path)
    program.run({"x": x.numpy(), "is_token": is_token.numpy(), "labels": x[0].numpy()})
    model = Attention(attend)
    F.mse_loss(model(x, is_token), x[0]).backward()
    np.testing.assert_allclose(program.state_dict()["scales"], (model.scales - model.scales.grad).detach(), atol=1e-5)


@pytest.mark.parametrize("options", [{}, pytest.param({"train": "sgd", "loss": "mse"}, marks=pytest.mark.slow)])
def test_flops_count_only_what_the_mask_leaves(options):
    whole = compiled(full, **options).summary()["flops"]
    for attend, window in [(causal, TOKENS), (sliding, 9), (added, TOKENS)]:
        seen = ((ages(TOKENS) >= 0) & (ages(TOKENS) < window)).double().mean().item()
        assert compiled(attend, **options).summary()["flops"] == pytest.approx(whole * seen, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [{"target": "dojo-d1"}, {"target": "tpu-v3", "slice": (2, 2)}, {"target": "sn40l"}])
def test_long_causal_attention_takes_little_over_half_of_the_time(machine):
    x = torch.empty(3, 1, 32, 32768, 128, device="meta"), torch.empty(32768, dtype=torch.bool, device="meta")
    models = (Attention(attend, 128).to("meta") for attend in (causal, full))
    masked, whole = (dojoc.compile(each, x, precision="bf16", weights=False, **machine).summary() for each in models)
    assert masked["bound_seconds"] < masked["step_seconds"] <= 0.6 * whole["step_seconds"]


class Token(torch.nn.Module):
    def __init__(self, window, is_added):
        super().__init__()
        self.window, self.is_added = window, is_added

    def forward(self, q, k, v, position):
        ages = position - torch.arange(k.shape[2])
        mask = ((ages >= 0) & (ages < self.window))[None]
        mask = torch.where(mask, 0.0, LOWEST) if self.is_added else mask
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize(("window", "is_added", "read"), [(600, False, 100), (600, True, 100), (30, False, 30)])
def test_a_token_reads_the_filled_part_of_the_cache_once(window, is_added, read):
    q, k, v = torch.randn(1, 4, 1, 64), *torch.randn(2, 1, 2, 600, 64)
    model, position, machine = (
        Token(window, is_added),
        torch.tensor(99),
        {"target": "dojo-d1", "overrides": small(1, 2)},
    )
    program = dojoc.compile(model, (q, k, v, position), constants={"position": 99}, strategy="greedy", **machine)
    outputs = program.run({"q": q.numpy(), "k": k.numpy(), "v": v.numpy()})
    np.testing.assert_allclose(*outputs.values(), model(q, k, v, position), atol=1e-5)
    assert program.summary()["dram_bytes"] == pytest.approx(2 * k[:, :, :read].nbytes + 2 * q.nbytes, rel=0.1)
    assert program.summary()["flops"] == 4 * q.numel() * read


def test_a_prompt_reads_only_its_own_part_of_a_long_cache():
    class Prompt(torch.nn.Module):
        def forward(self, q, k, v):
            return causal(q, k, v, None)

    q, k, v = torch.randn(1, 2, 20, 4), *torch.randn(2, 1, 2, 2048, 4)
    program = dojoc.compile(Prompt(), (q, k, v), target="dojo-d1", overrides=small(1, 2), strategy="greedy")
    outputs = program.run({"q": q.numpy(), "k": k.numpy(), "v": v.numpy()})
    np.testing.assert_allclose(*outputs.values(), Prompt()(q, k, v), atol=1e-5)
    assert program.summary()["dram_bytes"] < k.nbytes / 2
