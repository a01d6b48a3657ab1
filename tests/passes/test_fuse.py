import numpy as np
import pytest

from dojoc.ir import ops
from dojoc.ir.autodiff import vjp
from dojoc.ir.interpret import interpret
from dojoc.passes.fuse import MAX_OPERANDS, fuse
from dojoc.passes.simplify import simplify
from dojort.dtypes import DType
from tests.passes.graphs import bodies, checked, graph_of, weight

HEADS, TOKENS, SIZE = 2, 24, 4
QKV = dict.fromkeys("qkv", (HEADS, TOKENS, SIZE))


def fused(function, cores=4, sram_bytes=1 << 20, **shapes):
    return checked(graph_of(function, **shapes), simplify, lambda graph: fuse(graph, cores, sram_bytes))


def stores_scores(graph):
    return any(op.result.size >= TOKENS * TOKENS for op in graph.ops)


def attention(q, k, v, on_scores=lambda s: s, on_weights=lambda p: p):
    scores = ops.matmul(q, ops.transpose(k, (0, 2, 1)))
    return ops.matmul(on_weights(ops.softmax(on_scores(scores), [-1])), v)


def causal(x):
    return ops.iota(x.builder, (TOKENS,), 0) <= ops.iota(x.builder, (TOKENS, 1), 0)


def dropout(p):
    return ops.where(
        ops.uniform(ops.cast(p.builder.input("seed", (), DType.F32), DType.I64), p.shape) < 0.9, p / 0.9, 0
    )


def test_a_diamond_becomes_one_op():
    def model(x):
        shared = ops.apply("exp", x)
        return ops.apply("tanh", shared) * ops.apply("erf", shared)

    assert bodies(fused(model, x=(5,))) == ["exp tanh erf mul"]


def test_dear_work_is_not_repeated():
    assert len(fused(lambda x, s: x * ops.apply("exp", s), x=(5, 9), s=(9,)).ops) == 2
    assert len(fused(lambda x: {"a": -(e := ops.apply("exp", x)), "b": e + 1}, x=(5,)).ops) == 3
    assert len(fused(lambda x: ops.pool(x + 1, "add", [ops.Window(3, before=1)]), x=(9,)).ops) == 2


def test_an_inlined_producer_keeps_the_padding_of_its_reader():
    assert len(fused(lambda x: ops.pad(x + 1, [(2, 1)], 7) * 3, x=(5,)).ops) == 1


def test_a_part_of_a_concatenation_is_not_evaluated_across_the_whole():
    assert len(fused(lambda x, y: ops.concat([x * x + 1, y], 0), x=(5,), y=(5,)).ops) == 1
    assert len(fused(lambda x, y: ops.concat([x * x + 1, y], 0), x=(5,), y=(50,)).ops) == 2


def test_a_row_statistic_is_finished_by_its_reader():
    graph = fused(lambda x: x / ops.apply("sqrt", ops.mean(x * x, [1], True) + 1e-5), x=(30, 192))
    assert bodies(graph) == ["mul reduce_add", "div add sqrt div mul"]


@pytest.mark.parametrize(
    ("divisor", "expected"), [(2**0.5, "mul"), (48**0.5, "mul"), (49, "div"), (1.1, "div"), (0.5**0.5, "div")]
)
def test_only_roots_are_inverted(divisor, expected):
    assert bodies(fused(lambda x: x / divisor, x=(5,))) == [expected]


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("truncate", [lambda q: ops.apply("floor", q), lambda q: ops.cast(q * 2, DType.I64) / 2])
def test_a_quotient_that_is_truncated_is_exact(truncate, is_stored):
    def model(x, n):
        quotient = x / ops.apply("sqrt", n)
        return {"y": truncate(quotient)} | ({"quotient": quotient} if is_stored else {})

    graph = fused(model, x=(3,), n=(1,))
    assert interpret(graph, {"x": np.array([41, 82, 164]), "n": np.array([41 * 41])})["y"].tolist() == [1, 2, 4]


@pytest.mark.parametrize(("low", "high", "expected"), [(-0.5, 0.5, "min max"), (0.5, -0.5, "le min where")])
def test_a_clamp_on_both_sides_needs_no_selection(low, high, expected):
    assert bodies(fused(lambda x: ops.where(x <= low, low, ops.where(high <= x, high, x)), x=(40,))) == [expected]


def test_a_clamp_may_test_its_upper_limit_last():
    assert bodies(fused(lambda x: ops.where(x >= 1, 1, ops.where(x <= 0, 0, x)), x=(40,))) == ["max min"]


def test_a_reduce_takes_a_prologue_and_a_dot_does_not():
    assert bodies(fused(lambda x: ops.reduce(x * x, "add", [1]), x=(3, 5))) == ["mul reduce_add"]
    assert bodies(fused(lambda x: ops.matmul(x * 3, weight(x, 5, 2)), x=(3, 5))) == ["mul", "dot"]


@pytest.mark.parametrize(
    ("rows", "depth", "expected"), [(4, 200, ["dot", "add max"]), (4, 100, ["dot add max"]), (64, 200, ["dot add max"])]
)
def test_an_epilogue_never_costs_a_needed_split_of_the_reduction(rows, depth, expected):
    def model(x):
        return ops.apply("max", ops.matmul(x, weight(x, depth, 16)) + weight(x, 16), 0)

    assert bodies(fused(model, x=(rows, depth))) == expected


def test_a_table_is_updated_in_the_pass_that_sums_its_gradient():
    def model(table, rows, ids):
        return table - ops.scatter(rows, ids, 0, 64, "add") * 0.1

    assert bodies(fused(model, table=(64, 16), rows=(200, 16), ids=(200, 1))) == ["scatter_add mul sub"]


def test_lookups_stay_out_of_reductions():
    def model(x, ids):
        return ops.reduce(ops.gather(x, ids, 0) * 3, "add", [0])

    assert bodies(fused(model, x=(4, 3), ids=(5,))) == ["", "mul reduce_add"]


def test_operands_are_capped():
    graph = fused(lambda *xs: sum(xs[1:], xs[0]), **{f"x{n}": (3,) for n in range(20)})
    assert (len(graph.ops), max(len(op.operands) for op in graph.ops)) == (3, MAX_OPERANDS)


def test_a_shared_mask_lends_no_layer_its_name():
    def model(q, k, v):
        for name in ("first", "second"):
            with q.builder.layer(name):
                q = attention(q, k, v, lambda scores: ops.where(causal(scores), scores, -np.inf))
        return q

    assert {op.layers for op in fused(model, **QKV).ops} == {("first",), ("second",)}


def test_the_layer_of_the_dot_comes_first():
    def model(x):
        with x.builder.layer("linear"):
            x = ops.matmul(x, weight(x, 4, 4))
        with x.builder.layer("activation"):
            return ops.apply("tanh", x)

    assert [op.layers for op in fused(model, x=(3, 4)).ops] == [("linear", "activation")]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda q, k, v: attention(q * 0.3, k / 3, v),
        lambda *qkv: attention(*qkv, lambda s: ops.where(causal(s), s * 0.3, -np.inf)),
        lambda *qkv: attention(*qkv, lambda s: s + ops.where(causal(s), 0, -1e38, DType.F32)),
        lambda *qkv: attention(*qkv, lambda s: ops.apply("tanh", s / 5) * 5 + weight(s, HEADS, TOKENS, TOKENS)),
        lambda *qkv: attention(*qkv, on_weights=lambda p: ops.where(ops.apply("ne", p, p), 0, p)),
        lambda *qkv: attention(*qkv, on_weights=dropout),
    ],
)
def test_attention_never_stores_its_scores(spelling):
    whole = fused(spelling, **QKV)
    assert sum(op.has_dot for op in whole.ops) == 1
    assert whole.flops == 4 * HEADS * TOKENS * TOKENS * SIZE
    blockwise = fused(spelling, sram_bytes=1000, **QKV)
    assert [op.body[-1].fn for op in blockwise.ops if op.has_dot] == ["reduce_max", "reduce_add", "dot"]
    assert not stores_scores(whole) and not stores_scores(blockwise)


def test_the_row_sum_divides_the_product():
    assert bodies(fused(attention, **QKV)) == ["dot reduce_max sub exp dot reduce_add div"]


def test_the_backward_pass_of_attention_recomputes_the_scores():
    def model(q, k, v, dy):
        y = attention(q, k, v, lambda s: ops.where(causal(s), s, -np.inf), dropout)
        return {"y": y, **dict(zip(("dq", "dk", "dv"), vjp([y], [dy], [q, k, v])))}

    assert not stores_scores(fused(model, **QKV, dy=QKV["q"]))


def test_scores_that_are_an_output_are_computed_once():
    def model(q, k, v):
        weights = ops.softmax(ops.matmul(q, ops.transpose(k, (0, 2, 1))), [-1])
        return {"y": ops.matmul(weights, v), "weights": weights}

    assert fused(model, **QKV).flops == 4 * HEADS * TOKENS * TOKENS * SIZE


def test_identical_layers_come_out_identical():
    def model(x):
        for _ in range(3):
            h = ops.apply("tanh", x - ops.mean(x, [2], True))
            q, k, v = (ops.matmul(h, weight(x, SIZE, SIZE)) + weight(x, SIZE) for _ in range(3))
            x = x + attention(q, k, v, lambda s: ops.where(causal(s), s, -np.inf))
        return x

    forms = [(op.sizes, op.body, [o.access for o in op.operands]) for op in fused(model, x=QKV["q"]).ops]
    assert forms == forms[: len(forms) // 3] * 3
