"""Training and torch.compile on PCUs and PMUs, against eager PyTorch."""

import copy

import numpy as np
import pytest
import torch

import dojoc
import dojort
from dojoc.capture import capture
from models import MODELS
from tests.frontend.onnx.models import normal, parse
from tests.frontend.torch.architectures import build
from tests.frontend.torch.support import check_compile
from tests.rdu.support import kernels, small
from tests.slow import slow
from tests.training import workloads
from tests.training.eager import ADAMW, SGD, assert_follows_eager, feeds

ROOMY = {"die__columns": 6, "core__sram": 16384}


@pytest.mark.parametrize(
    ("target", "build", "optimizer"), [slow("sn10", workloads.gpt, ADAMW), ("sn40l", workloads.resnet, SGD)]
)
def test_ten_steps_on_a_whole_socket(target, build, optimizer):
    assert_follows_eager(*build(10), target=target, strategy="greedy", mapping="spatial", **optimizer)


@pytest.mark.parametrize(
    ("build", "options", "replicas"),
    [
        (workloads.resnet, small(sockets=3) | {"replicas": 3}, 3),
        (workloads.gpt, small("sn40l", sockets=2, **ROOMY) | {"replicas": 4}, 4),
        slow(workloads.gpt, small(sockets=2) | {"strategy": "tensor"}, 1),
    ],
    ids=["sockets", "tiles", "weights"],
)
def test_ranks_train_together(build, options, replicas):
    program = assert_follows_eager(*build(3), **options, **SGD, mapping="spatial")
    assert program.summary()["plan"]["replicas"] == replicas
    assert any(kernel.shares and kernel.nest.shard >= kernel.rank for kernel in kernels(program))
    assert any(program.code.images[name].tensor.shard is not None for name in program.code.state) == (replicas == 1)


@pytest.mark.parametrize(("level", "optimizer"), [("optimizer", ADAMW), ("all", SGD)])
def test_replicas_divide_their_state_and_an_uneven_batch(level, optimizer):
    module, batches = workloads.tiny("mlp", 3, batch=5)
    options = small() | optimizer | {"devices": 2, "replicas": 2, "mapping": "spatial", "strategy": "greedy"}
    program = assert_follows_eager(module, batches, shard_state=level, **options)
    code, weights = program.code, set(program.code.state_dict.values())
    tensors = {name: code.images[name].tensor for name in code.state if code.images[name].tensor.shape}
    assert code.replicas == 2 and tensors.keys() - weights
    assert all((each.shard is None) == (name in weights and level != "all") for name, each in tensors.items())
    again = dojoc.compile(module, batches[0], plan=code.plan, **small(sockets=2), **optimizer)
    assert again.timing.seconds == program.timing.seconds


@pytest.mark.parametrize("name", ["dlrm", "llama-decode", slow("occupancy")])
def test_other_models_with_state_in_ddr(name):
    module, batches = workloads.tiny(name, 2, batch=3, **{"layers": 1} if "llama" in name else {})
    program = assert_follows_eager(module, batches, **small(**ROOMY), mapping="temporal", train="sgd", lr=0.2)
    assert {program.code.images[name].tensor.space for name in program.code.state} == {"ddr"}


def test_a_tiled_unet_equals_the_untiled_one_with_its_gradients():
    """One step of SGD at a rate of 1 takes each weight's gradient from it."""
    torch.manual_seed(0)
    module, inputs = MODELS["unet"](size="tiny", resolution=24, loss=True)
    options = {"train": "sgd", "lr": 1.0, "strategy": "greedy", "mapping": "spatial"}
    tiled = dojoc.compile(module, inputs, **small(core__sram=2048, die__columns=6), **options)
    exact = copy.deepcopy(module).double()
    loss = exact(inputs[0].double(), inputs[1])
    loss.backward()
    assert tiled.run(feeds(module, inputs))["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, weight in exact.named_parameters():
        gradient = weight.detach().numpy() - tiled.state_dict()[name]
        np.testing.assert_allclose(gradient, weight.grad, atol=1e-4 * weight.grad.abs().max() + 1e-7, err_msg=name)
    # An activation of 4 x 24 x 24 floats is a fifth of all SRAM, so convolutions with halos must stream.
    windowed = [k for k in kernels(tiled) if any(len(i.terms) > 1 for each in k.inputs for i in each.access.indexes)]
    assert sum(bool(kernel.nest.loops) for kernel in windowed) > len(windowed) / 2


def test_decoding_with_sharded_weights_keeps_its_cache(tmp_path):
    torch.manual_seed(0)
    module, (ids, positions) = MODELS["llama-decode"](size="tiny", layers=1)
    program = dojoc.compile(module, (ids, positions), **small("sn40l", sockets=2), replicas=1, mapping="spatial")
    assert any(home.tensor.shard is not None for home in program.code.images.values())
    for position in range(3):
        inputs = (ids + position) % 37, torch.full_like(positions, position)
        with torch.no_grad():
            np.testing.assert_allclose(*program.run(feeds(module, inputs)).values(), module(*inputs), atol=1e-5)
        program.save(tmp_path / f"{position}.dojo")
        program = dojort.load(tmp_path / f"{position}.dojo")


def test_torch_compile_matches_eager_in_both_directions():
    with capture() as programs:
        check_compile(*build("bert"), fullgraph=True, options={"target": "sn30", "mapping": "temporal"})
    assert [program.summary()["cores"] for program in programs] == [1280, 1280]


def test_weights_stay_in_the_store_before_activations_that_are_all_live_at_the_loss():
    steps = " ".join(f"a{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(a{n})" for n in range(8))
    model = parse(f"g (float[32, 128] x0) => (x8) {{ {steps} }}", **{f"w{n}": normal(128, 128) for n in range(8)})
    options = {"train": "sgd", "loss": "mse", "precision": "bf16", "weights": False}
    code = dojoc.compile(model, **options, **small(core__sram=20 * 1024, dram__bandwidth=1e9)).code
    held = [code.images[code.state_dict[f"w{n}"]].tensor.space == "pmu" for n in range(8)]
    assert held == [False, True] * 4  # Each of the others can be fetched while its neighbour computes.
