from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import dojort
from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.ir.autodiff import vjp
from dojoc.ir.builder import Builder
from dojoc.ir.interpret import interpret
from dojoc.ir.ops.custom import call_operator
from dojoc.ir.parse import parse
from dojoc.ir.text import to_text
from dojoc.ir.verify import InvalidGraphError, verify
from dojoc.options import Options
from dojoc.passes.simplify import simplify
from dojort.checked import run_checked
from dojort.dtypes import DType
from dojort.errors import OptionError
from tests.machines import small
from tests.operators.definitions import attend, cosh_distance, graph_of, moments, rms_norm, top

CASES = {
    "whole": lambda: graph_of(rms_norm, (5, 7, 6), (6,), eps=0.5),
    "summed": lambda: graph_of(cosh_distance, (5, 11), (7, 11)),
    "made": lambda: graph_of(top, (7, 9), count=3),
    "two results": lambda: graph_of(moments, (11, 5)),
    "products": lambda: graph_of(attend, (2, 5, 3), (2, 7, 3), (2, 7, 5)),
    "scalar rows": lambda: graph_of(rms_norm, (1,), (1,)),
}
ONE_BAND = {"overrides": small(4, 4, [[1, 1]]), "replicas": 1, "stages": 1, "microbatches": 1}


def assert_close(outputs, expected, tolerance=1e-5):
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_every_cut_is_right_or_refused(case):
    graph, feeds, expected = CASES[case]()
    program = compile_graph(graph, Options(**ONE_BAND))
    assert_close(program.run(feeds), expected)
    plan = program.code.plan
    (stage,) = plan["stages"]
    stage["mesh"] = [3, 4]
    for op, entry in zip(graph.ops, stage["ops"].values(), strict=True):
        factors, call = range(len(op.sizes)), op.call
        for other in stage["ops"].values():
            other |= {key: [1] * len(other["sizes"]) for key in ("y", "x", "trips")}
        for down, across in product(factors, factors):
            cuts = {"y": (down, 3), "x": (across, 4), "trips": (factors[(down + across) % len(factors)], 2)}
            for key, (factor, count) in cuts.items():
                entry[key] = [count if f == factor and call.indices[f] not in call.whole else 1 for f in factors]
            assert_close(compile_graph(graph, Options(**ONE_BAND, plan=plan)).run(feeds), expected)
        for factor in call.factors(call.whole):
            entry["y"] = [1 + (f == factor) for f in factors]
            with pytest.raises(OptionError, match="needs all of it"):
                compile_graph(graph, Options(**ONE_BAND, plan=plan))


@pytest.mark.parametrize("case", ["summed", "two results", "whole"])
@pytest.mark.parametrize("options", [{"overrides": small(core__sram=1024)}, {"target": "tpu-v3", "slice": (2, 1)}])
def test_other_machines(case, options):
    graph, feeds, expected = CASES[case]()
    assert_close(compile_graph(graph, Options(**options)).run(feeds), expected)


@pytest.mark.parametrize("case", ["summed", "products"])
def test_core_by_core_with_tiles_of_nothing_but_padding(case):
    graph, feeds, expected = CASES[case]()
    plan = compile_graph(graph, Options(**ONE_BAND)).code.plan
    (stage,), (op,) = plan["stages"], graph.ops
    stage["mesh"], ones = [3, 4], [1] * len(op.sizes)
    cuts = {"y": [3, *ones[1:]], "x": [1, 1, 4, *ones[3:]], "trips": [1, 2, *ones[2:]]}
    stage["ops"] = {name: entry | cuts for name, entry in stage["ops"].items()}
    program = compile_graph(graph, Options(**ONE_BAND, plan=plan))
    assert_close(run_checked(program.code, program._array, [feeds]).outputs[0], expected)


def test_a_batch_is_split_unless_it_is_whole():
    graph, feeds, expected = graph_of(moments, (12, 5))
    assert_close(compile_graph(graph, Options(overrides=small(), replicas=2, microbatches=3)).run(feeds), expected)
    with pytest.raises(OptionError, match="mixes its samples"):
        compile_graph(graph_of(rms_norm, (6,), (6,))[0], Options(overrides=small(), microbatches=2))


def test_time_follows_the_declared_cost():
    def seconds(cost, **options):
        operator = dojort.operator("test::priced", "ik,kj->ij", cost=cost)(lambda a, b: a @ b)
        graph = graph_of(operator, (64, 64), (64, 64))[0]
        return compile_graph(graph, Options(overrides={"die.columns": 1, "die.rows": 1}, **options)).summary()

    core = Options().machine().core
    extra = seconds(200)["step_seconds"] - seconds(100)["step_seconds"]
    assert extra == pytest.approx(100 * 64**3 / core.vector_lanes / core.vector_slots / core.clock, rel=0.01)
    builder = Builder()
    plain = builder.finish({"y": ops.matmul(*(builder.input(name, (64, 64), DType.F32) for name in "ab"))})
    native = compile_graph(plain, Options(overrides={"die.columns": 1, "die.rows": 1}, precision="bf16")).summary()
    declared = seconds({"ik,kj->ij": 1}, precision="bf16")
    assert (declared["flops"], declared["peak_flops"]) == (2 * 64**3, native["peak_flops"])
    assert declared["step_seconds"] == pytest.approx(native["step_seconds"], rel=0.1)


def test_products_are_timed_on_systolic_arrays():
    def seconds(count):
        operator = dojort.operator("test::priced", "ik,kj->ij", cost={"ik,kj->ij": count})(lambda a, b: a @ b)
        options = Options(target="tpu-v3", slice=(1, 1), precision="bf16")
        return compile_graph(graph_of(operator, (256, 256), (256, 256))[0], options).summary()["step_seconds"]

    assert seconds(40) > 2 * seconds(1)


def among_views(builder, x, w):
    """Its operands are merged, transposed, padded, shared and broadcast, and its results are read through views."""
    rows = ops.reshape(ops.transpose(x * 0.5, (1, 0, 2)), (12, 5))
    normed = call_operator(rms_norm, [rows, w], {"eps": 0.1})[0]
    near = call_operator(cosh_distance, [ops.slice_axis(normed, 0, 1, 8), ops.reshape(w, (5, 1))], {})[0]
    own = call_operator(cosh_distance, [near * 0.01, near * 0.01], {})[0]
    by_row, by_column = call_operator(moments, [ops.transpose(near, (1, 0)) * 0.01], {})
    return ops.transpose(own, (1, 0)) * by_column + ops.reduce(by_row, "add", [0])


def test_gradients_among_views_match_differences():
    builder, rng = Builder(), np.random.default_rng(0)
    feeds = {"x": rng.standard_normal((3, 4, 5)), "w": rng.standard_normal(5) / 2}
    builder = Builder()
    inputs = [builder.input(name, array.shape, DType.F64) for name, array in feeds.items()]
    forward = simplify(builder.finish({"y": among_views(builder, *inputs)}))
    builder = Builder.resume(forward)
    y = replace(inputs[0], builder=builder, value=forward.outputs["y"])
    weights = rng.standard_normal(y.shape)
    gradients = vjp([y], [builder.constant(weights)], [replace(x, builder=builder) for x in inputs])
    graph = builder.finish({f"d{name}": gradient for name, gradient in zip(feeds, gradients)})
    verify(graph)
    assert parse(to_text(graph)).ops == graph.ops
    found = compile_graph(graph, Options(**ONE_BAND)).run(feeds)
    for name, array in feeds.items():
        step = 1e-6 * rng.standard_normal(array.shape)
        above, below = (interpret(forward, feeds | {name: array + sign * step})["y"] for sign in (1, -1))
        assert (found[f"d{name}"] * step).sum() == pytest.approx(((above - below) * weights).sum() / 2, rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "cfp8"])
def test_narrow_precisions_store_its_result_narrow(precision):
    graph, feeds, expected = CASES["whole"]()
    program = compile_graph(graph, Options(**ONE_BAND, precision=precision))
    assert_close(program.run(feeds), expected, 0.03)
    assert program.code.stages[0].outputs["y0"].buffer.dtype is DType.BF16


def test_the_verifier_knows_calls():
    text = to_text(CASES["summed"]()[0])
    verify(parse(text))
    for old, new in [("x0[f0, f2]", "x0[f1, f2]"), ("call %0, %1", "call %0"), ('"ik,jk->ij"', '"ik,jk->ijk"')]:
        with pytest.raises(InvalidGraphError):
            verify(parse(text.replace(old, new)))
