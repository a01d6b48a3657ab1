from dataclasses import replace

import numpy as np

from dojoc.ir import ops
from dojoc.ir.interpret import interpret
from dojoc.ir.verify import verify
from dojoc.passes.fuse import fuse
from dojoc.passes.precision import to_bf16, to_fp32
from dojoc.passes.simplify import simplify
from dojort.dtypes import DType, convert
from tests.passes.graphs import bodies, feeds_for, graph_of, normal, two_runs, weight

BF16, F32 = DType.BF16, DType.F32


def in_bf16(function, **shapes):
    graph = to_bf16(fuse(simplify(graph_of(function, **shapes)), 4, 1 << 20))
    verify(graph)
    return graph


def stored(graph):
    return [op.result.dtype for op in graph.ops]


def test_dots_multiply_bf16_and_accumulate_in_fp32():
    graph, x = in_bf16(lambda x: ops.matmul(x, weight(x, 600, 3)), x=(2, 600)), normal(2, 600)
    expected = convert(convert(x, BF16) @ convert(normal(600, 3), BF16), BF16)
    result = interpret(graph, {"x": x})["y"]
    assert result.dtype == BF16.numpy
    np.testing.assert_array_equal(result.astype(np.float32), expected)


def test_both_dots_of_attention_and_its_result_are_narrow():
    def model(q, k, v):
        return ops.matmul(ops.matmul(ops.softmax(ops.matmul(q, k), [1]), v), weight(q, 3, 3))

    graph = in_bf16(model, q=(9, 3), k=(3, 9), v=(9, 3))
    assert stored(graph) == [BF16, BF16]
    body = graph.ops[0].body
    assert [body[arg].dtype for step in body if step.fn == "dot" for arg in step.args] == [BF16] * 4


def test_statistics_and_the_loss_stay_wide():
    def model(x):
        y = x / ops.apply("sqrt", ops.mean(x * x, [1], True) + 1)
        return {"y": y, "loss": ops.mean(y, [0, 1]), "sums": ops.reduce(y, "add", [0])}

    graph = in_bf16(model, x=(30, 200))
    assert {op.result.dtype for op in graph.ops if op.result.shape == (30, 1)} == {F32}
    assert [value.dtype for value in graph.outputs.values()] == [BF16, F32, BF16]


def test_masks_stay_finite():
    lowest = float(np.finfo(np.float32).min)

    def model(x):
        mask = x.builder.constant(np.array([lowest, 0, -np.inf], np.float32))
        return {"stored": x + mask, "inline": x * 0 + lowest, "fill": ops.pad(x, [(1, 0)], lowest)}

    results = interpret(in_bf16(model, x=(3,)), {"x": np.zeros(3)})
    finite = {name: np.isfinite(array.astype(np.float32)).tolist() for name, array in results.items()}
    assert finite == {"stored": [True, True, False], "inline": [True] * 3, "fill": [True] * 4}


def test_constants_are_converted_only_when_read():
    reads = []
    in_bf16(lambda x: x + x.builder.weight("w", (20000,), F32, lambda: reads.append(1)), x=(20000,))
    assert not reads


def test_rotary_angles_never_pass_through_bf16():
    frequencies = np.array([[1, 0.3337, 0.1001]], np.float32)

    def model(ids):
        angles = ops.matmul(ops.cast(ids, F32), ids.builder.constant(frequencies))
        return {"sin": ops.apply("sin", angles), "cos": ops.apply("cos", angles)}

    ids = np.array([[1001], [4099]])
    result = interpret(in_bf16(model, ids=(2, 1)), {"ids": ids})["sin"]
    np.testing.assert_allclose(result.astype(np.float32), np.sin(ids * frequencies), atol=0.005)


def test_an_image_of_integers_does_not_keep_its_network_wide():
    def model(image):
        hidden = ops.matmul(ops.cast(image, F32) / 255, weight(image, 200, 4))
        return ops.where(hidden < 0, 0, hidden)

    assert set(stored(in_bf16(model, image=(3, 200)))) == {BF16}


def test_state_stays_wide_and_dots_share_one_cast_of_it():
    def step(x):
        w = x.builder.state("w", (4, 4), F32, lambda: normal(4, 4))
        y = ops.matmul(ops.matmul(x, w), w)
        x.builder.update(w, w - x.builder.input("lr", (), F32, np.float32(1e-5)) * y)
        return y

    graph = graph_of(step, x=(4, 4))
    graph = to_bf16(replace(graph, state_dict={"w": graph.state[0].value}))
    verify(graph)
    assert bodies(graph)[:3] == ["", "dot", "dot"]
    assert [v.dtype for v in (*graph.inputs, graph.state_dict["w"], graph.state[0].update)] == [BF16, F32, F32, F32]


def cached(x, also=lambda rows: {}):
    cache = x.builder.state("cache", (6, 4), F32, lambda: normal(6, 4))
    rows = ops.where(ops.iota(x.builder, (6, 1), 0) < 1, ops.apply("tanh", x), cache)
    x.builder.update(cache, rows)
    return {"y": ops.matmul(rows, weight(x, 4, 3))} | also(rows)


def test_a_cache_that_is_only_multiplied_is_narrow_and_loses_nothing():
    narrow = in_bf16(cached, x=(1, 4))
    wide = in_bf16(lambda x: cached(x, lambda rows: {"sum": ops.reduce(rows, "add", [0])}), x=(1, 4))
    dtypes = [(item.value.dtype, item.update.dtype) for graph in (narrow, wide) for item in graph.state]
    assert dtypes == [(BF16, BF16), (F32, F32)]
    np.testing.assert_array_equal(*(two_runs(graph, feeds_for(graph))["y"] for graph in (narrow, wide)))


def test_a_cache_of_another_state_stays_wide_with_it():
    def delayed(x):
        newer, older = (x.builder.state(name, (3, 3), F32, lambda: normal(3, 3)) for name in ("newer", "older"))
        x.builder.update(older, newer)
        x.builder.update(newer, ops.reduce(x, "add", [0]))
        return ops.matmul(newer, x) + ops.matmul(older, x)

    graph = in_bf16(delayed, x=(2, 3, 3))
    assert {value.dtype for item in graph.state for value in (item.value, item.update)} == {F32}


def test_state_that_no_product_reads_stays_wide():
    def remember(x):
        x.builder.update(x.builder.state("last", (4,), F32, lambda: normal(4)), x * 3)
        return -x

    assert in_bf16(remember, x=(4,)).state[0].value.dtype is F32


def test_eight_bit_floats_keep_their_rounding():
    graph = graph_of(lambda x: ops.cast(ops.cast(x, DType.F8_E4M3), F32), x=(1,))
    for retyped in (to_bf16(graph), to_fp32(graph)):
        assert float(interpret(retyped, {"x": np.array([17.5])})["y"][0]) == 18


def test_to_fp32_widens_and_narrows():
    graph = to_fp32(graph_of(lambda x: ops.cast(ops.cast(x, DType.F16) * 3, DType.F64), x=(5,)))
    verify(graph)
    feeds = feeds_for(graph)
    assert set(stored(graph)) == {F32}
    np.testing.assert_array_equal(interpret(graph, feeds)["y"], feeds["x"].astype(np.float32) * 3)
