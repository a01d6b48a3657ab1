"""Passes on a graph with repeats must give what they give on the flat graph."""

import re
from collections import Counter
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import numpy as np
import pytest

from dojoc.compiler import compile_graph, fusion_for, pass_list, run_passes
from dojoc.ir import ops
from dojoc.ir.autodiff import gradients_of
from dojoc.ir.interpret import interpret
from dojoc.ir.parse import parse
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.text import to_text
from dojoc.ir.verify import InvalidGraphError, verify
from dojoc.options import Options
from dojoc.passes.roll import roll
from dojoc.passes.runner import Pass, run_each
from dojoc.passes.training import training_step
from dojoc.passes.unroll import unroll
from dojort.dtypes import DType
from tests.machines import small
from tests.passes.graphs import checked, graph_of, normal, two_runs
from tests.paths import ROOT
from tests.random_graphs import assert_same_outputs
from tests.random_stacks import random_stack
from tests.slow import slow_among

TRAINED = {"train": "sgd", "momentum": 0.9, "weight_decay": 0.1, "loss": "mse", "lr": 0.02}


def passes_for(**keywords):
    options = Options(**keywords)
    step, lowering = pass_list(fusion_for(options.machine(), options), options)
    return step + lowering


def lowered(graph, passes):
    return [graph for _, graph in run_each(passes, graph)][-1]


def flat(passes):
    return [each for each in passes if each.name != "roll"]


def moved_bytes(graph):
    return sum(op.result.bytes + sum(operand.value.bytes for operand in op.operands) for op in graph.ops)


def weight(x, name, *shape):
    return x.builder.weight(name, shape, DType.F32, lambda: normal(*shape) / shape[0], trainable=True)


def transformer(layers):
    def network(x):
        for layer in range(layers):
            with x.builder.layer(f"h.{layer}"):
                y = x / ops.apply("sqrt", ops.mean(x * x, [2], True) + 0.1)
                q, k = (ops.matmul(y, weight(x, f"h.{layer}.{name}", 8, 8)) for name in "qk")
                mixed = ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k, (0, 2, 1))), [-1]), y)
                x = x + ops.matmul(mixed, weight(x, f"h.{layer}.o", 8, 8))
        return x

    return graph_of(network, x=(2, 16, 8))


def rnn(steps):
    def network(x):
        recurrent, hidden, outputs = weight(x, "r", 8, 8), ops.full(x.builder, (1, 8), 0, DType.F32), []
        for time in range(steps):
            hidden = ops.apply("tanh", ops.slice_axis(x, 0, time, time + 1) + ops.matmul(hidden, recurrent))
            outputs.append(hidden)
        return ops.concat(outputs, 0)

    return graph_of(network, x=(steps, 8))


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(20, 100, 20))])
def test_random_stacks_give_the_flat_values_names_and_work(first):
    rolled = 0
    for seed in range(first, first + 20):
        graph, feeds = random_stack(seed)
        precision = (None, "bf16", None, "cfp8", None)[seed // 2 % 5]
        passes = passes_for(precision=precision, **TRAINED if seed % 2 else {})
        feeds["labels"] = np.ones(graph.outputs["y"].shape, np.float32)
        rolled += bool(roll(graph).repeats)
        actual, expected = lowered(graph, passes), lowered(graph, flat(passes))
        verify(actual)
        assert (actual.inputs, list(actual.outputs)) == (expected.inputs, list(expected.outputs))
        assert list(actual.state_dict.items()) == list(expected.state_dict.items())
        assert len(actual.ops) <= len(expected.ops) and moved_bytes(actual) <= 1.01 * moved_bytes(expected)
        runs = [{k: v.astype(np.float64) for k, v in sorted(two_runs(g, feeds).items())} for g in (actual, expected)]
        assert_same_outputs(*runs, tolerance=2**-4 if precision else 1e-4)
    assert rolled >= 14


@pytest.mark.parametrize("seed", slow_among(range(12), *range(3, 12)))
def test_programs_of_random_stacks_give_the_model_s_values(seed):
    graph, feeds = random_stack([seed, 2], layers=5)
    trained = TRAINED if seed % 2 else {}
    options = Options(overrides=small(), strategy="greedy", replicas=1, stages=1, microbatches=1, **trained)
    program = compile_graph(graph, options)
    if trained:
        feeds["labels"] = np.ones(graph.outputs["y"].shape, np.float32)
        graph = training_step(graph, "sgd", **{key: value for key, value in TRAINED.items() if key != "train"})
    state = {}
    for _ in range(2):
        assert_same_outputs(program.run(feeds), interpret(graph, feeds, state))


def test_a_sum_over_all_gradients_is_taken_on_the_unrolled_turns(monkeypatch):
    def normalised(objective, weights, model):
        gradients, built = gradients_of(objective, weights, model)
        norm = sum(ops.reduce(gradient * gradient, "add", [0, 1]) for gradient in gradients)
        gradients = [gradient / norm for gradient in gradients]
        return gradients, replace(built, ops=objective.builder.finish({}).ops)

    monkeypatch.setattr("dojoc.passes.training.gradients_of", normalised)
    graph, passes = transformer(5), passes_for(**TRAINED)[:4]
    feeds = {"x": normal(2, 16, 8), "labels": np.ones((2, 16, 8), np.float32)}
    runs = [dict(sorted(two_runs(unroll(lowered(graph, each)), feeds).items())) for each in (passes, flat(passes))]
    assert_same_outputs(*runs)


def test_unrolling_restores_every_op_and_name():
    for seed in range(30):
        graph = random_stack(seed)[0].pruned()
        again = unroll(roll(graph))
        assert again.state_dict == graph.state_dict and again.outputs == graph.outputs
        assert {v: op.layers for v, op in again.producers.items() if v in graph.producers}.items() <= {
            v: op.layers for v, op in graph.producers.items()
        }.items()
        assert {op.result for op in graph.ops if op.has_dot} <= set(again.producers)


@pytest.mark.parametrize("keywords", [{}, {"train": "adamw", "loss": "mse", "precision": "bf16"}])
def test_no_pass_sees_more_ops_for_more_layers(keywords):
    few, many = ([(name, len(g.ops)) for name, g in run_each(passes_for(**keywords), transformer(n))] for n in (5, 50))
    assert few[:-1] == many[:-1] and many[-1][1] > 9 * few[-1][1]


def test_turns_are_contiguous_alike_and_named_as_the_flat_layers():
    graph, passes = transformer(9), passes_for(train="adamw", loss="mse")
    actual, expected = lowered(graph, passes), lowered(graph, flat(passes))
    assert Counter((op.label, op.sizes) for op in actual.ops) == Counter((op.label, op.sizes) for op in expected.ops)
    assert {item.value for item in actual.state} == {item.value for item in expected.state}
    places = [[at for at, op in enumerate(actual.ops) if op.label.startswith(f"h.{layer}")] for layer in (3, 4, 5)]
    for before, after in pairwise(places):
        assert len({b - a for a, b in zip(before, after, strict=True)}) == 2  # Forwards, and backwards
        assert all(actual.ops[a].body is actual.ops[b].body for a, b in zip(before, after))


def test_the_steps_of_a_scan_are_a_repeat_that_reads_slices():
    graph = checked(rnn(40), lambda graph: unroll(roll(graph)))
    (repeat,) = roll(rnn(40)).repeats
    assert repeat.turns >= 37 and len(repeat.carries) == len(repeat.slices) == len(repeat.exits) == 1
    for passes in (passes_for(), passes_for(**TRAINED)):
        actual, expected = lowered(graph, passes), lowered(graph, flat(passes))
        assert len(actual.ops) <= len(expected.ops) and not any(op.is_view for op in actual.ops)


def test_the_example_in_the_docs():
    text = re.findall(r"```text\n(.*?)```", (ROOT / "docs/ir.md").read_text(), re.DOTALL)[1]
    weights, x = normal(3, 4), normal(4)
    graph = parse(text, {"{w0}": weights})
    verify(graph)
    assert to_text(graph) == text and [each.value.name for each in unroll(graph).constants] == ["w0", "w1", "w2"]
    assert_same_outputs(two_runs(unroll(graph), {"x": x}), {"out": reduce(lambda h, w: np.tanh(h * w), weights, x)})


def test_layers_that_alternate_repeat_in_pairs():
    def network(x):
        shared = [weight(x, name, 8, 8) for name in ("even", "odd")]
        for layer in range(16):
            x = ops.apply("tanh", ops.matmul(x, shared[layer % 2]))
        return x

    assert [repeat.turns for repeat in roll(graph_of(network, x=(2, 8))).repeats] == [6]


def test_weights_that_are_filled_alike_stay_apart():
    def network(x):
        for _ in range(8):
            x = ops.apply("tanh", ops.matmul(x, ops.full(x.builder, (8, 8), 0.1, DType.F32)))
        return x

    assert len(lowered(graph_of(network, x=(2, 8)), passes_for()).constants) == 8


def test_weights_are_not_read():
    def refuse():
        raise AssertionError

    graph, options = transformer(6), Options(precision="cfp8", **TRAINED)
    graph = replace(graph, constants=tuple(replace(constant, read=refuse) for constant in graph.constants))
    assert len(run_passes(graph, fusion_for(options.machine(), options), options)[1].state) == 2 * 18


def test_a_pass_that_knows_nothing_of_loops_gets_the_turns():
    seen = []
    graph = transformer(6)
    lowered(graph, [Pass("roll", roll), Pass("other", lambda graph: seen.append(graph) or graph)])
    assert not seen[0].repeats and len(seen[0].ops) == len(graph.ops)


def test_repeats_survive_the_text_form():
    for seed in range(4):
        graph, feeds = random_stack(seed)
        feeds["labels"] = np.ones(graph.outputs["y"].shape, np.float32)
        step = lowered(graph, passes_for(**TRAINED)[:4])
        text = to_text(step, data_elements=1000)
        assert parse(text).repeats == step.repeats and to_text(parse(text), 1000) == text
        assert_same_outputs(two_runs(unroll(parse(text)), feeds), two_runs(unroll(step), feeds))


def test_the_verifier_refuses_a_broken_loop():
    graph = roll(transformer(6))
    ((carry,),) = (repeat.carries for repeat in graph.repeats)
    outputs = graph.outputs
    with pytest.raises(NotALoopError, match="used outside its loop"):
        verify(replace(graph, outputs={**outputs, "y": outputs[carry.next]}))
    with pytest.raises(NotALoopError, match="before it is computed"):
        verify(replace(graph, outputs={**outputs, carry.initial: outputs["y"]}))
    with pytest.raises(InvalidGraphError, match="boundary lacks"):
        verify(replace(graph, outputs={"y": outputs["y"]}))
