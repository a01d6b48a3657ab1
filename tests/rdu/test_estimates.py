"""The planner's estimates against the clock, and what the wider search finds."""

import pytest

import dojoc
from dojoc.report.rdu.topics import rdu_topics
from tests.frontend.onnx.models import normal, parse
from tests.rdu.support import kernels, residual_mlp, small


@pytest.mark.parametrize("mapping", ["spatial", "temporal"])
def test_the_estimate_counts_the_memorys_latency(mapping):
    program = dojoc.compile(residual_mlp(rows=2, width=4)[0], mapping=mapping, **small(dram__latency=1e-5))
    assert program.code.facts.predicted_seconds == pytest.approx(program.timing.seconds, rel=0.1)


def test_auto_rounds_an_awkward_length_to_the_side_of_the_array():
    text = "g (float[197, 768] x) => (float[197, 768] y) { a = MatMul(x, w) b = MatMul(a, v) y = MatMul(b, u) }"
    model = parse(text, **{name: normal(768, 768) for name in "uvw"})
    options = {"target": "sn40l", "slice": (1, 1), "precision": "bf16", "weights": False}
    auto, greedy = (dojoc.compile(model, strategy=strategy, **options) for strategy in ("auto", "greedy"))
    assert all(kernel.nest.tile[0] % 16 == 0 or kernel.nest.tile[0] % 6 == 0 for kernel in kernels(auto))
    assert auto.timing.seconds < 0.95 * greedy.timing.seconds


def test_the_report_says_what_faster_reconfiguration_would_gain():
    model = residual_mlp(layers=1)[0]
    slow, fast = (dojoc.compile(model, mapping="temporal", **small(socket__reconfiguration=s)) for s in (2e-5, 1e-5))
    gain = slow.timing.seconds / fast.timing.seconds
    assert rdu_topics(slow)[0]["What would help"][-1].endswith(f"{gain:.2f} times as fast.")
    assert "reconfigure" not in str(
        rdu_topics(dojoc.compile(model, mapping="spatial", **small()))[0]["What would help"]
    )


def test_a_long_pipeline_over_a_huge_image_gets_tiles_that_let_it_fit():
    convolutions = " ".join(f"x{n + 1} = Conv<pads = [1, 1, 1, 1]>(x{n}, w)" for n in range(5))
    shape = "float[1, 2, 1024, 32]"
    model = parse(f"g ({shape} x0) => ({shape} x5) {{ {convolutions} }}", w=normal(2, 2, 3, 3))
    program = dojoc.compile(model, mapping="spatial", **small(core__sram=1024))
    assert program.summary()["dram_bytes"] == 2 * 2 * 1024 * 32 * 4


def test_more_sockets_are_not_slower_where_their_exchanges_limit():
    text = "g (float[16, 64] x) => (y) { a = MatMul(x, u)  b = Tanh(a)  c = MatMul(b, v)  y = Tanh(c) }"
    model = parse(text, u=normal(64, 64), v=normal(64, 64))
    options = small(socket__bandwidth=2e9, dram__bandwidth=2e9) | {"mapping": "spatial", "weights": False}
    seconds = [dojoc.compile(model, devices=count, **options).timing.seconds for count in (1, 2, 4, 8)]
    assert all(more <= 1.03 * min(seconds[:at]) for at, more in enumerate(seconds) if at)


def test_the_estimate_shares_the_sites_among_branches_that_run_side_by_side():
    text = "g (float[64, 64] x) => (a, b, c) { a = MatMul(x, u)  b = MatMul(x, v)  c = MatMul(x, w) }"
    options = small(core__sram=2**16, core__clock=1e7) | {"mapping": "spatial", "weights": False}
    program = dojoc.compile(parse(text, **{name: normal(64, 64) for name in "uvw"}), **options)
    assert program.code.facts.predicted_seconds == pytest.approx(program.timing.seconds, rel=0.1)


def test_the_estimate_waits_for_the_indices_and_then_for_the_rows():
    model = parse("g (int64[4] i) => (y) { y = Gather(table, i) }", table=normal(4000, 8))
    program = dojoc.compile(model, mapping="spatial", **small(dram__latency=1e-5))
    assert program.code.facts.predicted_seconds == pytest.approx(3e-5, rel=0.1) == program.timing.seconds
