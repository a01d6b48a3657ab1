import json
from dataclasses import replace

import pytest

from dojoc.ir import ops
from dojoc.mesh.pipeline.batch import split_batch
from dojoc.mesh.pipeline.flow import Flow, signature
from dojoc.mesh.pipeline.partition import partition
from dojoc.mesh.pipeline.recompute import Saved
from dojoc.mesh.pipeline.schedule import Pipeline
from dojoc.passes.fuse import fuse
from dojoc.passes.legalize import legalize
from dojoc.passes.simplify import simplify
from dojoc.passes.training import training_step
from dojoc.schedules import SCHEDULES
from dojort.dtypes import DType
from dojort.errors import OptionError
from dojort.machine.load import load_machine
from models import MODELS
from tests.mesh.pipeline.graphs import DIE, model_graph
from tests.mesh.pipeline.runner import assert_matches
from tests.passes.graphs import graph_of, normal
from tests.passes.test_fuse import attention
from tests.random_graphs import random_graph


def gpt(train="sgd", **keywords):
    return model_graph("gpt", train, batch=8, layers=6, dropout=0.1, **keywords)


@pytest.mark.parametrize("train", [None, "sgd"])
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("llama-decode", "moe")])
def test_models_keep_their_values(name, train):
    graph, feeds = model_graph(name, train)
    assert_matches(graph, partition(graph, DIE, 2, 2, 2, "none"), feeds)
    assert_matches(graph, partition(graph, DIE, 1, 3, 3, "all"), feeds)


@pytest.mark.parametrize(
    "counts",
    [(1, 1, 1, "all"), (1, 3, 1, "all"), (2, 1, 1, "none"), (1, 1, 2, "all"), (1, 4, 8, "auto"), (3, 2, 2, "none")],
)
def test_dropout_and_tied_weights(counts):
    graph, feeds = gpt()
    feeds = {**feeds, "labels": feeds["labels"].copy()}
    feeds["labels"][:3, 2:] = -100  # Microbatches then count unequally.
    assert_matches(graph, partition(graph, DIE, *counts), feeds, order=-1 if counts[1] == 3 else 1)


def test_adamw_in_bf16_accumulates_in_fp32():
    graph, feeds = model_graph("gpt", "adamw", bf16=True)
    cut = partition(graph, DIE, 2, 2, 2)
    assert_matches(graph, cut, feeds, tolerance=5e-3)
    sums = {item.value.dtype for stage in cut.stages for item in stage.state if not item.persistent}
    assert {dtype for dtype in sums if dtype.is_float} == {"float32"}


def test_random_graphs_are_split_correctly_or_refused():
    split = 0
    for seed in range(120):
        graph, feeds = random_graph(seed)
        graph = legalize(fuse(simplify(graph), 4, 1 << 20))
        for counts in [(2, 1, 1), (1, 2, 2), (1, 1, 3), (1, 3, 1)]:
            try:
                cut = partition(graph, DIE, *counts)
            except OptionError:
                continue
            assert_matches(graph, cut, feeds)
            split += counts[1] != 3
    assert split > 20


def test_nothing_to_do_keeps_the_ops():
    graph, _ = gpt()
    assert partition(graph, DIE, 1, 1, 1).stages[0].producers == graph.producers


def test_a_cache_is_staged_but_not_split():
    graph, feeds = model_graph("llama-decode")
    assert_matches(graph, partition(graph, DIE, 1, 2, 1), feeds)
    with pytest.raises(OptionError, match=r"cannot be split: the op .*--microbatches 1"):
        partition(graph, DIE, 1, 1, 2)


@pytest.mark.parametrize(
    ("counts", "reason"), [((3, 1, 3), "batch of 8"), ((1, 361, 1), "no room"), ((0, 1, 1), "1 or more")]
)
def test_impossible_counts_are_refused(counts, reason):
    with pytest.raises(OptionError, match=reason):
        partition(gpt()[0], DIE, *counts)


def test_one_forward_one_backward():
    cut = partition(gpt()[0], DIE, 1, 3, 4, "none")
    first = cut.schedule[0]
    forward, backward = sorted({section for section, microbatch in first if microbatch})
    order = "".join("FB"[section == backward] for section, _ in first if section in (forward, backward))
    assert order == "FFFBFBBB"
    made = {value: copies for value, copies in cut.stages[0].copies.items() if value in cut.stages[0].producers}
    assert max(made.values()) == 3


def test_weights_are_not_sent_per_microbatch():
    graph, _ = gpt()
    cut = partition(graph, DIE, 1, 3, 4, "none")
    tied = [link for link in cut.links if cut.stages[link.source].outputs[link.name].shape == (37, 16)]
    assert len(tied) == 2
    for link in tied:
        sections = cut.stages[link.source].section_ops
        section = next(at for at, ops in enumerate(sections) if any(op.result.name == link.name for op in ops))
        assert (section, 1) not in cut.schedule[link.source]


@pytest.mark.parametrize("interleave", [1, 2])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_keeps_the_values_at_any_pace(schedule, interleave):
    graph, feeds = gpt()
    for stages, microbatches, order in [(2, 8, 1), (3, 4, -1)]:
        cut = partition(graph, DIE, 1, stages, microbatches, "all", {"schedule": schedule, "interleave": interleave})
        assert_matches(graph, cut, feeds, steps=1, order=order)


def test_a_smaller_ring_fails():
    graph, feeds = gpt()
    cut = partition(graph, DIE, 1, 2, 4, "none")
    first = cut.stages[0]
    copies = {value: count - (value in first.producers) for value, count in first.copies.items()}
    with pytest.raises(AssertionError, match="Not equal"):
        assert_matches(graph, replace(cut, stages=(replace(first, copies=copies), cut.stages[1])), feeds)


def test_an_inference_pipeline_holds_two_microbatches_between_stages():
    cut = partition(gpt(None)[0], DIE, 1, 3, 8)
    linked = {link.name for link in cut.links if link.target == link.source + 1}
    assert {n for stage in cut.stages for value, n in stage.copies.items() if value.name in linked} == {2}


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_middle_stages_are_alike(recompute):
    cut = partition(model_graph("gpt", "sgd", batch=8, layers=6)[0], DIE, 1, 6, 8, recompute)
    assert len({(stage.sections, *map(signature, stage.ops)) for stage in cut.stages[1:-1]}) == 1


def test_less_memory_redoes_more():
    graph, feeds = gpt()
    overrides = [{}, {"core.sram": 512}, {"core.sram": 64, "dram.bandwidth": 1e9}]
    cuts = [partition(graph, load_machine("dojo-d1", each), 1, 2, 2) for each in overrides]
    ample, tight, tightest = (len(cut.decisions["redone"]) for cut in cuts)
    assert ample == 0 < tight < tightest
    assert_matches(graph, cuts[1], feeds)


def test_what_a_pool_compares_with_its_maximum_is_never_redone():
    graph, _ = model_graph("resnet", "sgd")
    pool = next(op for op in graph.ops if any(step.fn == "reduce_max" for step in op.body))
    pooled = max((operand.value for operand in pool.operands), key=lambda value: value.size).name
    redone = partition(graph, DIE, 1, 1, 1, "all").decisions["redone"]
    assert redone
    assert pooled not in redone
    with pytest.raises(OptionError, match="tested for equality"):
        partition(graph, DIE, 1, 1, 1, pinned={"redone": [pooled]})


def test_a_softmaxs_guard_against_infinity_keeps_no_queries_or_keys():
    def model(x):
        weights = (x.builder.weight(name, (4, 4), DType.F32, lambda: normal(4, 4), trainable=True) for name in "qk")
        return ops.mean(attention(*(ops.matmul(x, each) for each in weights), x), [0, 1, 2])

    step = training_step(simplify(graph_of(model, x=(2, 384, 4))), "sgd", lr=0.1)
    graph = legalize(fuse(simplify(step), 4, 12_288))
    blocks = next(op for op in graph.ops if op.result.name.endswith(".blocks"))
    assert not Saved(Flow(split_batch(graph, 1, 1)), dict.fromkeys(graph.producers, 0), Pipeline()).compared
    assert any(step.fn == "eq" and blocks.body[step.args[0]].dtype.is_float for step in blocks.body)


def test_decisions_can_be_pinned():
    graph, _ = gpt()
    cut = partition(graph, DIE, 1, 3, 2, "all")
    again = partition(graph, DIE, 1, 3, 2, "auto", json.loads(json.dumps(cut.decisions)))
    assert [stage.ops for stage in again.stages] == [stage.ops for stage in cut.stages]
    cuts = cut.decisions["cuts"]
    for pinned, reason in [
        ({"cuts": cuts[:1]}, "need 2"),
        ({"cuts": cuts[::-1]}, "leaves a stage empty"),
        ({"cuts": [cuts[0], "nowhere"]}, "'nowhere'"),
        ({"redone": ["lr"]}, "not an activation"),
    ]:
        with pytest.raises(OptionError, match=reason):
            partition(graph, DIE, 1, 3, 2, pinned=pinned)
