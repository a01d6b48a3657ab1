import re

import pytest

import dojoc
from dojoc.report.summary import summary_lines
from dojort.machine.units import format_seconds
from tests.cli.support import dense, model
from tests.rdu.support import kernels, small
from tests.report.examples import chain

SMALL = {"die.columns": 3, "die.rows": 2}
TINY = {"core.sram": "8KiB"}


def test_answers_the_four_questions():
    program = dojoc.compile(dense(), overrides=SMALL)
    text, summary = "\n".join(summary_lines(program)), program.summary()
    assert "120 B stay in SRAM" in text and "Activations: all stay in SRAM" in text
    assert f"{summary['cores_used']} of 6 cores" in text
    assert f"{format_seconds(summary['step_seconds'])} a step (modelled)" in text
    assert f"waits on: {summary['bottleneck']}" in text
    assert "project" in text and "4x5 result on" in text
    assert "not validated on silicon" in text


def test_says_what_does_not_stay_in_sram():
    text = "g (float[128, 128] x) => (float[128, 128] y) { h = MatMul(x, w)  y = MatMul(h, w) }"
    lines = "\n".join(summary_lines(dojoc.compile(model(text, w=(128, 128)), overrides=SMALL | TINY)))
    assert "64 KiB are read from DRAM" in lines
    assert "64 KiB in 1 tensor pass through DRAM" in lines


@pytest.mark.parametrize("strategy", ["data", "tensor"])
@pytest.mark.parametrize(
    "machine",
    [{"overrides": SMALL | TINY}, {"target": "tpu-v3", "slice": (2, 1), "overrides": TINY}],
    ids=["die", "tpu"],
)
def test_counts_whole_tensors_and_tells_tables_apart(machine, strategy):
    text = "g (int64[256] i) => (float[256, 128] y) { x = Gather(table, i)  h = MatMul(x, v)  y = MatMul(h, w) }"
    proto = model(text, table=(1024, 128), v=(128, 128), w=(128, 128))
    whole = {"replicas": 1, "stages": 1, "microbatches": 1}
    lines = summary_lines(dojoc.compile(proto, strategy=strategy, weights=False, **whole, **machine))
    weights, activations = (next(line for line in lines if word in line) for word in ("Weights", "Activations"))
    assert weights.endswith(
        "Weights: 128 KiB are read from DRAM during each step; "
        "512 KiB are tables in DRAM, of which a step reads some rows."
    )
    assert re.search("(256 KiB in 2|258 KiB in 3) tensors pass through DRAM", activations)  # The indices may too.


def test_names_stay_text():
    proto = dense()
    for node in proto.graph.node:
        node.name = "[bold]\x1b[2J\nx"
    lines = summary_lines(dojoc.compile(proto, overrides=SMALL))
    assert all(line.isprintable() for line in lines)
    assert any(r"[bold]\x1b[2J\nx" in line for line in lines)


@pytest.mark.parametrize(("target", "parts"), [("tpu-v3", "its dies"), ("sn10", "each socket's tiles")])
def test_a_slice_is_not_passed_off_as_the_whole_target(target, parts):
    lines = summary_lines(dojoc.compile(dense(), target=target, slice=(2, 1)))
    assert lines[1].strip() == f"Every figure is for a 2x1 slice of {parts}."


def test_several_sockets_are_not_passed_off_as_one():
    assert summary_lines(dojoc.compile(dense(), **small(sockets=2)))[1].strip() == "Every figure is for 2 sockets."


@pytest.mark.parametrize(
    ("strategy", "latency", "divided", "words"),
    [
        ("tensor", 1.0, 1, "repeat the same work"),
        ("tensor", 1e-9, 3, "divide the weights"),
        ("data", 1.0, 3, "divide the batch"),
    ],
)
def test_says_whether_sockets_divide_the_work_or_repeat_it(strategy, latency, divided, words):
    program = dojoc.compile(chain("abc"), strategy=strategy, **small(sockets=2, socket__latency=latency))
    assert sum(kernel.nest.shard is not None for kernel in kernels(program)) == divided
    assert f"2 sockets mostly {words}" in "\n".join(summary_lines(program))


def test_a_plan_far_above_its_bound_says_why():
    def text(rows):
        graph = f"g (float[{rows}, 64] x) => (float[{rows}, 64] y) {{ y = MatMul(x, w) }}"
        return "\n".join(
            summary_lines(dojoc.compile(model(graph, w=(64, 64)), overrides=SMALL | {"noc.setup_cycles": 10_000}))
        )

    assert "far above its bound because its ops are too short" in text(2)
    assert "far above" not in text(4096)
