import numpy as np
import pytest

from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.ir.interpret import interpret
from dojoc.ir.ops.contraction import dot
from dojoc.ir.ops.nn import relu
from dojoc.ir.verify import verify
from dojoc.passes.cfp8 import to_cfp8
from dojoc.passes.fuse import fuse
from dojoc.passes.precision import to_bf16
from dojoc.passes.simplify import simplify
from dojoc.passes.training import training_step
from dojort import cfloat
from dojort.dtypes import DType, convert
from dojort.kernel.access import Access, Index
from tests.ir.autodiff.gradients import normal
from tests.random_graphs import random_graph


def lowered(graph):
    graph = to_cfp8(to_bf16(fuse(simplify(graph), 4, 1 << 20)))
    verify(graph)
    return graph


def rounded(x):
    """Through the greatest bias that does not clamp."""
    x = convert(x, DType.BF16)
    bias = max(bias for bias in range(64) if cfloat.decode(0x7F, "1_4_3", bias) >= np.abs(x).max())
    return cfloat.decode(cfloat.encode(x, "1_4_3", bias), "1_4_3", bias)


def multiplied(graph):
    return [tuple(op.body[arg].fn for arg in step.args) for op in graph.ops for step in op.body if step.fn == "dot"]


@pytest.mark.parametrize("scale", [1e-12, 1, 3000])
def test_the_bias_follows_the_input_and_weights_fold_lazily(scale):
    builder, reads = Builder(), []
    x, w = builder.input("x", (5, 7), DType.F32), normal(7, 7)
    weight = builder.weight("w", w.shape, DType.F32, lambda: reads.append(1) or w)
    graph = lowered(builder.finish({"y": ops.matmul(x, weight) + x, "gram": ops.matmul(x, ops.transpose(x, (1, 0)))}))
    assert not reads and {constant.value.dtype for constant in graph.constants} == {DType.U8}
    assert sum(op.body[-1].fn == "encode_1_4_3" for op in graph.ops) == 1
    feed = normal(5, 7) * scale
    expected = rounded(feed) @ rounded(w) + convert(feed, DType.BF16)
    np.testing.assert_array_equal(interpret(graph, {"x": feed})["y"], convert(expected, DType.BF16))


@pytest.mark.parametrize("fill", [0, 3])
def test_padding_keeps_its_value(fill):
    builder = Builder()
    x, w = builder.input("x", (6,), DType.F32), builder.input("w", (3,), DType.F32)
    window = Access((Index((0,), ((0, 1), (1, 1)), -1),), fill)
    graph = lowered(builder.finish({"y": dot((6,), (3,), (x, window), (w, Access.plain([1])))}))
    expected = np.correlate(rounded(np.pad(normal(6), 1, constant_values=fill)), rounded(normal(3)))
    found = interpret(graph, {"x": normal(6), "w": normal(3)})["y"]
    np.testing.assert_array_equal(found, convert(expected, DType.BF16))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_multiply_no_stored_float(seed):
    graph = lowered(random_graph(seed)[0])
    for op in graph.ops:
        args = [op.body[arg] for step in op.body if step.fn == "dot" for arg in step.args]
        assert not any(arg.fn == "load" and arg.dtype.is_float for arg in args)


def test_training_converges_with_wider_gradients_and_float32_masters():
    builder = Builder()
    x = builder.input("x", (64, 8), DType.F32)
    first, second = (
        builder.weight(f"w{at}", shape, DType.F32, lambda shape=shape: normal(*shape) / 6, trainable=True)
        for at, shape in enumerate([(8, 32), (32, 4)])
    )
    forward = builder.finish({"logits": ops.matmul(relu(ops.matmul(x, first)), second)})
    step = lowered(training_step(simplify(forward), "adamw", lr=0.02, loss="cross-entropy"))
    assert multiplied(step) == [("decode_1_4_3",) * 2] * 2 + [("decode_1_5_2", "decode_1_4_3")] * 3
    assert {item.value.dtype for item in step.state} == {DType.F32, DType.I64}
    feeds, state = {"x": normal(64, 8), "labels": (normal(64, 8) @ normal(8, 4)).argmax(1)}, {}
    losses = [interpret(step, feeds, state)["loss"] for _ in range(60)]
    assert losses[0] > 1 and losses[-1] < 0.03
