from dataclasses import replace

import numpy as np
import pytest

from dojoc.ir import ops
from dojoc.ir.interpret import interpret
from dojoc.ir.parse import parse
from dojoc.ir.text import to_text
from dojoc.passes.simplify import simplify
from dojort.dtypes import DType
from dojort.errors import InputError, ModelError
from tests.passes.graphs import bodies, checked, graph_of, normal, weight


def simplified(function, **shapes):
    return checked(graph_of(function, **shapes), simplify)


def reads_merged(graph):
    return any(len(index.dims) > 1 for op in graph.ops for o in op.operands for index in o.access.indexes)


def unreadable():
    raise AssertionError("a large weight was read")


def test_a_transpose_and_a_scalar_fold_into_their_reader():
    before = """
        input x: float32[2, 3]
        constant two: float32[] = [2.0]
        op t: float32[3, 2]
          $0 = x[f1, f0]
          %0 = float32 load $0
        op y: float32[3, 2]
          $0 = t[f0, f1]
          $1 = two[]
          %0 = float32 load $0
          %1 = float32 load $1
          %2 = float32 pow %0, %1
        output y = y
    """
    after = """
        input x: float32[2, 3]
        op y: float32[3, 2]
          $0 = x[f1, f0]
          %0 = float32 load $0
          %1 = float32 mul %0, %0
        output y = y
    """
    assert to_text(simplify(parse(before))) == to_text(parse(after))


def test_dead_code_duplicates_and_identities_go():
    def model(x, unused):
        ops.apply("exp", x + weight(x, 4))
        return ops.apply("tanh", x * 1 + 0) + ops.apply("tanh", ops.where(x.builder.constant(True), x, unused))

    graph = simplified(model, x=(4,), unused=(4,))
    assert (bodies(graph), len(graph.inputs), graph.constants) == (["tanh", "add"], 2, ())


def test_the_state_dict_keeps_unused_constants():
    graph = graph_of(lambda x: (weight(x, 3), -x)[1], x=(4,))
    assert simplify(replace(graph, state_dict={"w": graph.constants[0].value})).constants == graph.constants


def test_only_exact_reciprocals_replace_a_division():
    assert bodies(simplified(lambda x: x / 8, x=(3,))) == ["mul"]
    graph = simplify(graph_of(lambda x: ops.apply("floor", x / 41), x=(1,)))
    assert interpret(graph, {"x": np.array([41.0])})["y"] == 1


def test_zeros_of_opposite_sign_stay_apart():
    graph = simplified(lambda x: ops.apply("atan2", 0.0, x) - ops.apply("atan2", -0.0, x), x=(9,))
    assert bodies(graph) == ["atan2", "atan2", "sub"]


def test_folding_reads_no_large_constant():
    def model(x):
        return ops.matmul(x, ops.apply("tanh", x.builder.weight("w", (512, 512), DType.F32, unreadable)) * 3)

    graph = simplify(graph_of(model, x=(2, 512)))
    assert (bodies(graph), len(graph.constants)) == (["dot"], 1)
    with pytest.raises(AssertionError, match="was read"):
        graph.constants[0].read()


@pytest.mark.parametrize("error", [FileNotFoundError, ModelError])
def test_a_small_constant_that_is_absent_is_not_known(error):
    def absent():
        raise error("no such file")

    graph = simplify(graph_of(lambda x: x * -x.builder.weight("w", (), DType.F32, absent), x=(3,)))
    assert (bodies(graph), len(graph.constants)) == (["mul"], 1)


def test_a_long_chain_of_constants_folds():
    def model(x):
        total = weight(x, 20000)
        for _ in range(1200):
            total = -total
        return x + total

    assert bodies(simplified(model, x=(20000,))) == ["add"]


def test_trainable_constants_and_detach_stay_until_asked():
    def model(x):
        return ops.detach(x) + x.builder.weight("w", (3,), DType.F32, lambda: np.ones(3), trainable=True) * 2

    graph = simplified(model, x=(3,))
    assert bodies(graph) == ["detach", "mul", "add"]
    frozen = checked(graph, lambda g: simplify(g, differentiable=False))
    assert (bodies(frozen), len(frozen.ops[0].operands)) == (["add"], 2)


def test_a_tied_embedding_is_stored_once():
    def model(ids):
        table = weight(ids, 50, 8)
        return ops.matmul(ops.gather(table, ids, 0), ops.transpose(table, (1, 0)))

    assert len(simplified(model, ids=(3,)).constants) == 1


def test_a_mask_is_not_inflated_into_a_constant():
    def model(x):
        return ops.where(ops.iota(x.builder, (200, 1), 0) < ops.iota(x.builder, (200,), 0), x, 0)

    assert simplified(model, x=(200, 200)).constants == ()


def test_filled_weights_stay_separate_constants_of_full_size():
    def model(x):
        first, second = (ops.reshape(ops.full(x.builder, (36,), 0.5, DType.F32), (6, 6)) for _ in range(2))
        return ops.matmul(x, first) + ops.matmul(x, second)

    graph = checked(graph_of(model, x=(2, 6)), simplify, simplify)
    assert (bodies(graph), [c.value.size for c in graph.constants]) == (["dot", "dot", "add"], [36, 36])


def test_a_merge_round_a_product_vanishes():
    def model(x):
        return ops.reshape(ops.matmul(ops.reshape(x, (-1, 8)), weight(x, 8, 5)) + weight(x, 5), (2, 3, 5))

    graph = simplified(model, x=(2, 3, 8))
    assert [op.sizes for op in graph.ops] == [(2, 3, 5, 8), (2, 3, 5)]
    assert not reads_merged(graph)


def test_merged_heads_become_two_reduced_factors():
    def model(x):
        return ops.matmul(ops.reshape(ops.transpose(x, (1, 0, 2)), (5, 12)), weight(x, 12, 7))

    graph = simplified(model, x=(3, 5, 4))
    assert [op.sizes for op in graph.ops] == [(5, 7, 3, 4)]
    assert not reads_merged(graph)


def test_a_merge_ends_at_once_on_the_way_to_a_window():
    def model(x):
        return ops.pool(ops.apply("tanh", -ops.reshape(x, (2, 12))), "max", [ops.Window(3)])

    assert [op.result.shape for op in simplified(model, x=(2, 4, 3)).ops] == [(2, 12), (2, 12), (2, 10)]


def test_a_view_of_an_output_goes_into_its_producer():
    def model(x):
        return ops.transpose(ops.reshape(ops.matmul(x, weight(x, 4, 6)), (5, 2, 3)), (1, 2, 0))

    assert [op.sizes for op in simplified(model, x=(5, 4)).ops] == [(2, 3, 5, 4)]


@pytest.mark.parametrize(
    ("view", "copies"),
    [
        (lambda x: ops.slice_axis(x, 1, 2, 8), 1),
        (lambda x: ops.reshape(x, (2, 2, 6)), 1),
        (lambda x: ops.pad(x, [(0, 0), (1, 1)], 5), 1),
        (lambda x: ops.pad(x, [(0, 0), (1, 1)], 0), 0),
        (lambda x: ops.flip(x, 1), 0),
        (lambda x: ops.broadcast_to(ops.slice_axis(x, 1, 0, 1), (2, 5)), 1),
    ],
)
def test_an_overhanging_reader_gets_its_own_fill(view, copies):
    graph = simplified(lambda x: ops.pool(view(x), "add", [ops.Window(3, before=1, after=1)]), x=(2, 12))
    assert sum(op.is_view for op in graph.ops) == copies


def test_evenly_spaced_positions_need_no_lookup():
    graph = simplified(lambda x: -ops.gather(x, x.builder.constant([5, 3, 1]), 0), x=(6, 2))
    assert [[o.access.lookups for o in op.operands] for op in graph.ops] == [[()]]


def test_a_lookup_in_a_slice_keeps_its_range_check():
    graph = simplify(graph_of(lambda x, ids: ops.gather(ops.slice_axis(x, 0, 0, 3), ids, 0), x=(6,), ids=(1,)))
    with pytest.raises(InputError, match="index 4 is out of range"):
        interpret(graph, {"x": normal(6), "ids": np.array([4])})
