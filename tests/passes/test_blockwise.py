import numpy as np
import pytest

import dojoc.compiler
from dojoc.ir import ops
from dojoc.ir.autodiff import vjp
from dojoc.ir.interpret import interpret
from dojoc.ir.ops import nn
from dojoc.options import Options
from dojoc.passes.precision import to_bf16
from dojort.dtypes import DType
from tests.passes.graphs import feeds_for, graph_of
from tests.passes.test_fuse import attention, fused
from tests.random_graphs import assert_same_outputs

KEYS, SIZE = 384, 4
SRAM = 12_288  # Blocks of 48 keys, and no whole rows
QKV = {"q": (2, 12, SIZE), "k": (2, KEYS, SIZE), "v": (2, KEYS, SIZE)}


def keys_up_to(scores, last):
    return ops.iota(scores.builder, (KEYS,), 0) <= ops.iota(scores.builder, (12, 1), 0) * 30 + last


def sweeps(graph):
    return sum(step.fn == "dot" and op.sizes[step.factors[0]] == SIZE for op in graph.ops for step in op.body)


MASKS = {
    "none": lambda s: s * 9,
    "whole blocks": lambda s: ops.where(keys_up_to(s, 0), s, -np.inf),
    "whole rows": lambda s: ops.where(keys_up_to(s, -40), s, -np.inf),
    "whole rows, finitely": lambda s: s + ops.where(keys_up_to(s, -40), 0, -3.4e38, DType.F32),
}


@pytest.mark.parametrize("mask", MASKS)
def test_long_rows_take_two_sweeps(mask):
    assert sweeps(fused(lambda *qkv: attention(*qkv, MASKS[mask]), sram_bytes=SRAM, **QKV)) == 2


def test_a_log_sum_exp_keeps_an_infinite_score():
    def model(q, k):
        scores = ops.matmul(q, ops.transpose(k, (0, 2, 1)))
        return nn.logsumexp(ops.where(keys_up_to(scores, -40), np.inf, scores), [2], keepdims=True)

    assert sweeps(fused(model, q=QKV["q"], k=QKV["k"])) == 1


def test_gradients_use_the_same_statistics():
    def model(q, k, v, dy):
        y = attention(q, k, v, MASKS["whole blocks"])
        return {"y": y, **dict(zip(("dq", "dk", "dv"), vjp([y], [dy], [q, k, v])))}

    graph = to_bf16(fused(model, **QKV, dy=QKV["q"]))
    blocks = [op.result for op in graph.ops if op.result.name.endswith(".blocks")]
    assert [(value.shape[-2:], value.dtype) for value in blocks] == [((2, 2), DType.F32)]


def test_a_length_without_a_suitable_divisor_takes_three():
    shapes = QKV | dict.fromkeys("kv", (2, 389, SIZE))
    assert sweeps(fused(attention, sram_bytes=SRAM, **shapes)) == 3


def test_the_program_gives_the_same_values(tmp_path):
    graph = graph_of(lambda *qkv: attention(*qkv, MASKS["whole blocks"]), **QKV)
    program = dojoc.compiler.compile_graph(graph, Options(overrides={"core.sram": SRAM * 2}, dump_ir=tmp_path))
    assert any(".blocks" in dump.read_text() for dump in tmp_path.iterdir())
    feeds = {name: array.astype(np.float32) for name, array in feeds_for(graph).items()}
    assert_same_outputs(program.run(feeds), interpret(graph, feeds))
