from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

import dojoc
from dojoc.ir import ops
from dojoc.ir.autodiff import vjp
from dojoc.ir.interpret import interpret
from dojoc.ir.ops import nn
from dojoc.passes.fuse import fuse
from dojoc.passes.precision import to_bf16
from dojoc.passes.simplify import simplify
from dojoc.passes.sums import pair_sums
from tests.machines import small
from tests.passes.graphs import bodies, checked, graph_of, normal

SHAPE, CHANNELS = (8, 3, 200), (1, 3, 1)
FUSE, PAIR = (partial(rewrite, cores=1, sram_bytes=1024) for rewrite in (fuse, pair_sums))


def total(x):
    return ops.reduce(x, "add", [0, 2], keepdims=True)


def passes_over(graph, name):
    return sum(any(operand.value.name == name for operand in op.operands) for op in graph.ops)


def normalized(x, scale, bias, g):
    y = nn.batch_normalize(x, [0, 2], scale, bias, 1e-5)[0]
    return {"y": y, **dict(zip(["dx", "dscale", "dbias"], vjp([y], [g], [x, scale, bias])))}


def test_batch_norms_gradient_is_pytorchs_and_takes_two_passes():
    shapes = {"x": SHAPE, "scale": CHANNELS, "bias": CHANNELS, "g": SHAPE}
    graph = checked(graph_of(normalized, **shapes), simplify, FUSE, PAIR)
    assert passes_over(graph, "g") == 2
    torch.manual_seed(0)
    x, scale, bias, g = ((torch.randn(shape) + 2).requires_grad_() for shape in shapes.values())
    y = torch.nn.functional.batch_norm(x, None, None, scale.flatten(), bias.flatten(), training=True)
    results = interpret(graph, {name: t.detach().numpy() for name, t in zip(shapes, (x, scale, bias, g))})
    for result, expected in zip(results.values(), (y, *torch.autograd.grad(y, (x, scale, bias), g)), strict=True):
        np.testing.assert_allclose(result, expected.detach(), rtol=1e-4, atol=1e-3)


def test_a_sum_that_needs_the_other_keeps_its_own_pass():
    graph = checked(graph_of(lambda x: nn.moments(x, [0, 2])[1], x=SHAPE), simplify, FUSE, PAIR)
    assert passes_over(graph, "x") == 2


def test_sums_are_paired_where_the_later_ones_operands_are_ready():
    def model(x, z):
        return {"a": total(x), "b": total(x * total(ops.apply("exp", z)))}

    assert passes_over(checked(graph_of(model, x=SHAPE, z=SHAPE), simplify, FUSE, PAIR), "x") == 1


def test_sums_over_what_fits_in_sram_stay_apart():
    graph = FUSE(simplify(graph_of(lambda x, z: {"a": total(x), "b": total(x * z)}, x=SHAPE, z=SHAPE)))
    assert pair_sums(graph, 1, 2**20) == graph != PAIR(graph)


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (20, 1), (5.3, 0)])
def test_a_bfloat16_variance_takes_one_pass(centre, spread):
    graph = PAIR(to_bf16(FUSE(simplify(graph_of(lambda x: nn.moments(x, [0, 2])[1], x=SHAPE)))))
    x = (normal(*SHAPE) * spread + centre).astype(ml_dtypes.bfloat16)
    variance = interpret(graph, {"x": x})["y"].astype(float)
    assert passes_over(graph, "x") == 1 and variance.min() >= 0
    np.testing.assert_allclose(variance, x.astype(float).var((0, 2), keepdims=True), rtol=2**-8, atol=1e-5)


def test_a_relus_gradient_reads_its_result():
    def model(x, w, g):
        z = ops.matmul(x, w)
        y = nn.relu(z)
        return {"y": y, "dz": vjp([y], [g], [z])[0]}

    graph = checked(graph_of(model, x=(4, 5), w=(5, 6), g=(4, 6)), simplify, FUSE)
    assert bodies(graph) == ["dot max", "le where"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_compiled_step_with_paired_sums_matches_pytorch(precision, tolerance, replicas, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 1, bias=False), torch.nn.BatchNorm1d(3), torch.nn.ReLU())
    x, labels = torch.randn(16, 2, 101) + 1, torch.randn(16, 3, 101)
    options = {"precision": precision, "replicas": replicas, "stages": 1, "microbatches": 1, "strategy": "greedy"}
    options["dump_ir"] = tmp_path
    step = dojoc.compile(model, (x,), train="sgd", lr=1.0, loss="mse", overrides=small(core__sram=8192), **options)
    assert any(".pair" in dump.read_text() for dump in tmp_path.iterdir())
    step.run({"input": x.numpy(), "labels": labels.numpy()})
    torch.nn.functional.mse_loss(model(x), labels).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    for key, expected in model.state_dict().items():
        np.testing.assert_allclose(step.state_dict()[key], expected, rtol=tolerance, atol=tolerance / 10)
