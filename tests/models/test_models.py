import inspect
import runpy

import pytest
import torch

from models import MODELS
from models.mamba import scan


def parameters(name, size):
    with torch.device("meta"):
        module, _ = MODELS[name](size=size)
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "size", "count"),
    [
        ("resnet", 18, 11_689_512),
        ("resnet", 34, 21_797_672),
        ("resnet", 50, 25_557_032),
        ("resnet", 101, 44_549_160),
        ("resnet", 152, 60_192_808),
        ("bert", "base", 109_514_298),
        ("bert", "large", 335_174_458),
        ("gpt", "124M", 124_439_808),
        ("gpt", "medium", 354_823_168),
        ("gpt", "large", 774_030_080),
        ("gpt", "xl", 1_557_611_200),
        ("mamba", "130M", 129_135_360),
        ("llama-prefill", "8B", 8_030_261_248),
        ("llama-decode", "8B", 8_030_261_248),
        ("llama-prefill", "70B", 70_553_706_496),
        ("llama-prefill", "405B", 405_853_388_800),
    ],
)
def test_parameter_counts_equal_the_published_ones(name, size, count):
    assert parameters(name, size) == count


@pytest.mark.parametrize(
    ("name", "size", "count"),
    [
        ("gpt", "6.7B", 6.7e9),
        ("gpt", "13B", 13e9),
        ("gpt", "175B", 175e9),
        ("gpt", "530B", 530e9),
        ("gpt", "1T", 1008e9),
        ("unet", "4K", 31e6),
        ("dlrm", "1TB", 1e12 / 4),
    ],
)
def test_rounded_parameter_counts(name, size, count):
    assert parameters(name, size) == pytest.approx(count, rel=0.015)


@pytest.mark.parametrize("name", MODELS)
def test_a_file_loads_alone_and_its_loss_reaches_every_weight(name):
    build = runpy.run_path(inspect.getfile(MODELS[name]))[MODELS[name].__name__]
    module, inputs = build(size="tiny", batch=3)
    assert len(module(*inputs)) == 3 and not module.training
    module, inputs = build(size="tiny", batch=3, loss=True)
    loss = module(*inputs)
    loss.backward()
    assert loss.shape == () and loss.isfinite()
    assert all(parameter.grad is not None for parameter in module.parameters())
    with pytest.raises(ValueError, match="size must be one of tiny"):
        build(size="huge")


@pytest.mark.parametrize("name", ["unet", "occupancy", "autolabel", "dlrm"])
def test_default_sizes_run_on_the_meta_device(name):
    with torch.device("meta"):
        module, inputs = MODELS[name](loss=True)
    assert module(*inputs).shape == ()


def test_decoding_token_by_token_equals_prefill():
    prefill, (ids,) = MODELS["llama-prefill"](size="tiny", batch=2)
    decode, _ = MODELS["llama-decode"](size="tiny", batch=2)
    decode.load_state_dict(prefill.state_dict(), strict=False)
    logits = [decode(ids[:, [at]], torch.full((2, 1), at)) for at in range(ids.shape[1])]
    torch.testing.assert_close(torch.cat(logits, 1), prefill(ids))


@pytest.mark.parametrize("length", [1, 7, 12])
def test_the_scan_of_mamba_equals_a_loop(length):
    log_decay, added = -torch.rand(2, length, 3, 2), torch.randn(2, length, 3, 2)
    state = torch.zeros(2, 3, 2)
    states = [state := log_decay[:, at].exp() * state + added[:, at] for at in range(length)]
    torch.testing.assert_close(scan(log_decay, added), torch.stack(states, 1))
