"""`--weight-format`, `--cache-format`, and the precisions fp16 and fp8."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import dojoc
from tests.language_models.families import build, config_of, greedy
from tests.machines import small
from tests.quantized.test_files import MACHINES
from tests.slow import slow

BYTES = {"int8": 1, "fp8": 1, "int4": 0.5 + 2 / 128}
SLOW_DRAM = small(2, 1, core__sram=32768, dram__bandwidth="10MB/s")


def rounded(rows, name, scale_type=torch.bfloat16):
    """As docs/number-formats.md says, along the last dimension."""
    groups = rows.unflatten(-1, (-1, min(128, rows.shape[-1]) if name == "int4" else rows.shape[-1]))
    largest = {"int8": 127, "fp8": 448, "int4": 7}[name]
    scales = (groups.abs().amax(-1, keepdim=True) / largest).clamp(min=1e-30).to(scale_type).float()
    steps = (groups / scales).clamp(-largest, largest)
    return ((steps.to(torch.float8_e4m3fn).float() if name == "fp8" else steps.round()) * scales).flatten(-2)


def only_output(program, *inputs):
    (output,) = program.run(dict(zip(program.code.inputs, (x.numpy() for x in inputs)))).values()
    return output


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", BYTES)
def test_weights_are_really_rounded(name, machine):
    torch.manual_seed(0)
    model, ids = nn.Sequential(nn.Embedding(11, 256), nn.Linear(256, 24), nn.ReLU(), nn.Linear(24, 5)), torch.arange(3)
    program = dojoc.compile(model, (ids,), weight_format=name, **MACHINES[machine])
    exact = model(ids).detach()
    for weight in model.parameters():
        weight.data = rounded(weight.data, name) if weight.dim() > 1 else weight.data
    assert (model(ids) - exact).abs().max() > 1e-4
    np.testing.assert_allclose(only_output(program, ids), model(ids).detach(), atol=1e-5)


@pytest.mark.parametrize("name", BYTES)
def test_weights_take_their_real_size_in_every_layer(name, tmp_path):
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(256, 256, bias=False), nn.Tanh())))
    program = dojoc.compile(model, (torch.ones(1, 256),), weight_format=name, precision="bf16", overrides=SLOW_DRAM)
    program.save(tmp_path / "model.dojo")
    assert (tmp_path / "model.dojo").stat().st_size == pytest.approx(8 * 256**2 * BYTES[name], rel=0.05)
    assert 0.7 < program.summary()["dram_bytes"] / (8 * 256**2 * BYTES[name]) < 1.05


class Cached(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling
        self.register_buffer("cache", torch.randn(2, 6, 16))

    def forward(self, new, position):
        rows = new.reshape(2, -1, 16)
        if self.spelling == "index_copy":
            self.cache.index_copy_(1, position, rows)
        elif self.spelling == "where":
            self.cache.copy_(torch.where((torch.arange(6) == position)[:, None], rows, self.cache))
        else:
            self.cache[:, 2:3] = rows
        return self.cache @ new[:16]


@pytest.mark.parametrize(
    ("spelling", "count", "name", "machine"),
    [
        ("index_copy", 1, "int8", "mesh"),
        ("index_copy", 2, "fp8", "torus"),
        ("where", 1, "fp8", "rdu"),
        ("slice", 1, "int8", "mesh"),
    ],
)
def test_a_cache_is_rounded_row_by_row(spelling, count, name, machine):
    torch.manual_seed(0)
    model = Cached(spelling)
    steps = [(torch.randn(32 * count) * 10**step, torch.arange(count) + step) for step in range(3)]
    program = dojoc.compile(model, steps[0], cache_format=name, **MACHINES[machine])
    for new, position in steps:
        model(new, position)
        right = rounded(model.cache, name, torch.float32) @ new[:16]
        np.testing.assert_allclose(only_output(program, new, position), right, rtol=1e-4, atol=1e-5 * new.abs().max())
    state = program.state_dict()
    assert state["cache"].dtype == (np.int8 if name == "int8" else ml_dtypes.float8_e4m3fn)
    assert state["cache_scale"].shape == (2, 6, 1)


@pytest.mark.parametrize(("family", "name"), [("mixtral", "int4"), slow("llama", "int8"), slow("gpt_oss", "fp8")])
def test_weights_that_the_format_holds_exactly_give_the_same_tokens(family, name):
    model = build(family, num_hidden_layers=1, **{"layer_types": ["full_attention"]} if family == "gpt_oss" else {})
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data = weight.data.sign() * (127 / 256 if name == "int8" else 7 / 16)
    result = dojoc.generate(model, prompt=[3, 5, 7], new_tokens=4, weight_format=name, overrides=small(2, 1))
    assert result["token_ids"] == greedy(model, [3, 5, 7], 4)
    assert result["weight_bytes"] < 1.35 * model.num_parameters()


def test_a_decode_step_moves_little_more_than_its_packed_weights_and_cache(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64, "num_hidden_layers": 2}
    config_of("llama", **sizes).save_pretrained(tmp_path)
    formats = {"precision": "bf16", "weight_format": "int4", "cache_format": "int8"}
    result = dojoc.generate(tmp_path, prompt_tokens=2, new_tokens=2046, overrides=SLOW_DRAM, **formats)
    assert result["cache_bytes"] == 2 * 2 * 2 * 2048 * (64 + 4)
    assert result["weight_bytes"] == pytest.approx(BYTES["int4"] * 256 * (2 * (3 * 1024 + 768) + 2 * 61), rel=0.01)
    assert result["decode"]["dram_bytes"] < 1.15 * (result["weight_bytes"] + result["cache_bytes"] / 2)


def test_fp8_does_not_encode_a_whole_cache_for_each_token():
    model, step = Cached("index_copy"), (torch.ones(32), torch.arange(1))
    model.cache = torch.zeros(2, 8192, 16)
    summary = dojoc.compile(model, step, precision="fp8", overrides=SLOW_DRAM, weights=False).summary()
    assert summary["dram_bytes"] < 1.3 * 2 * model.cache.numel()  # The rest is the scores.


def test_a_format_that_changes_nothing_says_so():
    program = dojoc.compile(nn.ReLU(), (torch.ones(4),), weight_format="int8", cache_format="fp8")
    assert sum("changed nothing" in note for note in program.summary()["notes"]) == 2


def as_fp8(x):
    scale = 2 ** torch.log2(448 / x.abs().max()).floor()
    return (x * scale).to(torch.float8_e4m3fn).float() / scale


@pytest.mark.parametrize("machine", MACHINES)
def test_fp16_and_fp8_round_the_operands_of_products(machine):
    torch.manual_seed(0)
    model, x = nn.Linear(32, 8, bias=False).requires_grad_(False), torch.randn(4, 32) * 1000
    for precision, right in [
        ("fp16", (x.half().float() @ model.weight.half().float().T).half()),
        ("fp8", (as_fp8(x.bfloat16().float()) @ as_fp8(model.weight.bfloat16().float()).T).bfloat16()),
    ]:
        program = dojoc.compile(model, (x,), precision=precision, **MACHINES[machine])
        np.testing.assert_allclose(only_output(program, x), right.float(), rtol=1e-3 if precision == "fp16" else 1e-2)


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_small_gradients_survive(precision):
    """Unscaled, they would be below the least number of either format."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4096)), torch.randn(32, 16)
    model[2].weight.data *= 1e-3
    labels = model(x).detach() + 0.5
    program = dojoc.compile(model, (x,), train="sgd", loss="mse", lr=1e4, precision=precision, overrides=small(2, 1))
    program.run({"input": x.numpy(), "labels": labels.numpy()})
    nn.functional.mse_loss(model(x), labels).backward()
    change = model[0].weight.detach().numpy() - program.state_dict()["0.weight"]
    right = 1e4 * model[0].weight.grad.numpy()
    assert np.abs(change - right).max() < (0.003 if precision == "fp16" else 0.25) * np.abs(right).max()


def test_frozen_weights_are_rounded_in_training():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 4).requires_grad_(False)), torch.randn(3, 8)
    program = dojoc.compile(model, (x,), train="sgd", loss="mse", lr=1, weight_format="int4", overrides=small(2, 1))
    program.run({"input": x.numpy(), "labels": np.zeros((3, 4), np.float32)})
    model[1].weight.data = rounded(model[1].weight.data, "int4")
    model(x).square().mean().backward()
    right = (model[0].weight - model[0].weight.grad).detach()
    np.testing.assert_allclose(program.state_dict()["0.weight"], right, atol=1e-5)


class Int8Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (512, 256), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(256))

    def forward(self, x):
        if x.is_floating_point():
            return x @ (self.codes.float() * self.scales)
        return torch._int_mm(x, self.codes) * self.scales


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_module_with_its_own_codes_keeps_them_narrow(dtype):
    model, x = Int8Linear(), torch.randint(-9, 9, (1, 512)).to(dtype)
    program = dojoc.compile(model, (x,), overrides=SLOW_DRAM)
    np.testing.assert_allclose(only_output(program, x), model(x), atol=0.01)
    assert program.summary()["dram_bytes"] < 1.1 * model.codes.numel()
