"""Loops, prefetches, shared loads and stages: what each gains, and that the executor and checked mode agree on it."""

from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import dojoc
import dojort
from dojoc.cli.main import main
from dojort.checked import run_checked
from dojort.errors import ProgramError
from dojort.rdu.code import Loop
from tests.frontend.onnx.models import normal, parse
from tests.rdu.support import kernels, residual_mlp, small, with_node
from tests.rdu.test_mappings import assert_matches_onnxruntime


def assert_checked_agrees(program, feeds, rel=0.1):
    checked = run_checked(program.code, program._array, [feeds])
    for name, array in program.run(feeds).items():
        np.testing.assert_allclose(checked.outputs[0][name], array, atol=1e-4 * np.abs(array).max())
    assert program.timing.seconds == pytest.approx(checked.summary["step_seconds"], rel=rel)


def test_repeated_layers_are_a_loop_whose_configurations_take_memory(tmp_path):
    (model, feeds), options = residual_mlp(rows=8, layers=8), {"mapping": "temporal", "strategy": "greedy"}
    dojoc.compile(model, **options, **small(core__sram=512)).save(tmp_path / "deep.dojo")
    program = dojort.load(tmp_path / "deep.dojo")
    assert (
        max(len(each.table) for each in program.code.schedule if isinstance(each, Loop))
        > len(program.code.sections) / 2
    )
    assert_matches_onnxruntime(program, model, feeds)
    tensors = dojoc.compile(model, **options, **small(core__sram=512, pcu__configuration=0)).summary()[
        "dram_peak_bytes"
    ]
    assert program.summary()["dram_peak_bytes"] == tensors + 64 * sum(kernel.sites for kernel in kernels(program))
    with pytest.raises(dojoc.DojocError, match="the tensors and the configurations need"):
        dojoc.compile(model, **options, **small(core__sram=512, dram__size=tensors + 64))


def test_the_steps_of_a_recurrence_share_their_configurations():
    def compiled(steps):
        text = f"g (float[{steps}, 2, 4] x) => (y) {{ all, y = RNN<hidden_size = 4>(x, w, r) }}"
        model = parse(text, w=normal(1, 4, 4), r=normal(1, 4, 4))
        return dojoc.compile(model, mapping="temporal", strategy="greedy", **small()), model

    (short, _), (long, model), feeds = compiled(5), compiled(20), {"x": normal(20, 2, 4)}
    assert len(long.code.configurations) == len(short.code.configurations) < len(long.code.sections) / 3
    assert_matches_onnxruntime(long, model, feeds)
    assert_checked_agrees(long, feeds)


@pytest.fixture(scope="module")
def prefetching():
    """A section that only computes, and then one that waits for its weights."""
    text = "g (float[64, 1] x) => (y) { a = Mul(x, u)  b = Tanh(a)  c = ReduceSum(b, axes)  y = MatMul(c, w) }"
    model = parse(text, u=normal(1, 64), w=normal(64, 250), axes=np.array([0]))
    rates = {"dram__bandwidth": 5e8, "core__clock": 2e7, "pcu__tail_lanes": 1, "noc__hop_cycles": 0}
    plan = dojoc.compile(model, mapping="temporal", strategy="greedy", **small(core__sram=1024, **rates)).code.plan
    plans = (plan | {"store_bytes": size, "homes": {}} for size in (0, 1024))
    return model, {"x": normal(64, 1)}, *(dojoc.compile(model, plan=each, **small(**rates)) for each in plans)


def test_the_next_sections_weights_are_fetched_while_this_one_runs(prefetching):
    model, feeds, bare, staged = prefetching
    assert staged.timing.seconds < 0.97 * bare.timing.seconds
    assert staged.summary()["dram_bytes"] == bare.summary()["dram_bytes"]
    assert_matches_onnxruntime(staged, model, feeds)
    assert_checked_agrees(staged, feeds)


def test_tiles_that_were_never_staged_are_refused(prefetching):
    _, feeds, _, program = prefetching
    configurations = list(program.code.configurations)
    for at, each in enumerate(configurations):
        configurations[at] = replace(each, nodes=tuple(n for n in each.nodes if not getattr(n, "prefetch", False)))
    broken = type(program)(replace(program.code, configurations=tuple(configurations)), program._arrays)
    with pytest.raises(ProgramError, match="was not all written"):
        broken.run(feeds)
    with pytest.raises(ProgramError, match="read of unwritten memory"):
        run_checked(broken.code)


def test_a_weight_in_dram_is_read_once_for_its_gradient_and_its_update():
    text = "g (float[4, 4] x) => (y) { a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, w)  d = Relu(c)  y = MatMul(d, v) }"
    model = parse(text, u=normal(4, 128) / 2, w=normal(128, 128) / 11, v=normal(128, 4) / 11)
    options = {"train": "sgd", "lr": 0.1, "loss": "mse", "precision": "bf16", "strategy": "greedy"}
    program = dojoc.compile(model, **options, **small(core__sram=2048, dram__bandwidth=1e9))
    assert program.summary()["dram_bytes"] < 3.5 * 128 * 128 * 4  # Forward, backward and written
    feeds, reference = (
        {"x": normal(4, 4), "labels": normal(4, 4)},
        dojoc.compile(model, mapping="temporal", **options, **small()),
    )
    checked = run_checked(program.code, program._array, [feeds])
    for each in (program, reference):
        each.run(feeds)
    for array in (program.state_dict()["w"], checked.state[program.code.state_dict["w"]]):
        np.testing.assert_allclose(array, reference.state_dict()["w"], atol=2e-4)


@pytest.mark.parametrize(
    ("tile", "parts"), [([8, 16, 5], [1, 1, 1]), ([8, 16, 16], [1, 1, 3]), ([3, 16, 7], [1, 2, 2])]
)
def test_one_kernel_cuts_its_sum_and_then_runs_its_epilogue(tile, parts):
    text = "g (float[8, 16] x) => (y) { a = MatMul(x, w)  b = Add(a, x)  y = Tanh(b) }"
    model, feeds, options = parse(text, w=normal(16, 16) / 4), {"x": normal(8, 16)}, small(core__clock=1e7)
    plan = dojoc.compile(model, strategy="greedy", **options).code.plan
    ((name, entry),) = plan["sections"][0]["ops"].items()
    entry = entry | {"tile": tile, "loops": [0, 2], "parts": parts, "first_site": 0, "sites": 4}
    program = dojoc.compile(model, plan=plan | {"sections": [{"ops": {name: entry}}]}, **options)
    assert_matches_onnxruntime(program, model, feeds)
    assert_checked_agrees(program, feeds, rel=0.01)


def test_a_gradient_never_leaves_the_kernel_that_updates_its_weight():
    model = parse("g (float[64, 16] x) => (y) { y = MatMul(x, w) }", w=normal(16, 24))
    program = dojoc.compile(model, train="sgd", lr=0.1, loss="mse", mapping="spatial", **small(core__sram=1024))
    (update,) = (kernel for kernel in kernels(program) if sorted(kernel.shape) == [16, 24])
    assert any(step.fn == "dot" for step in update.body)


@pytest.mark.parametrize(("stages", "replicas"), [(3, 1), (2, 2)])
def test_stages_stream_from_socket_to_socket(stages, replicas):
    (model, feeds), options = residual_mlp(layers=3), small(sockets=stages * replicas)
    program = dojoc.compile(model, stages=stages, replicas=replicas, mapping="spatial", strategy="greedy", **options)
    assert (program.summary()["plan"]["stages"], program.summary()["plan"]["replicas"]) == (stages, replicas)
    assert {kernel.first_site // 16 for kernel in kernels(program)} == set(range(stages))
    assert {home.tensor.stage for home in program.code.images.values()} == set(range(stages))
    assert_matches_onnxruntime(program, model, feeds)
    assert_checked_agrees(program, feeds)
    slow = dojoc.compile(model, plan=program.code.plan, **small(sockets=stages * replicas, socket__bandwidth=1e8))
    assert slow.timing.seconds >= feeds["x0"].nbytes / replicas / 1e8 > 2 * program.timing.seconds
    assert slow.timing.seconds == pytest.approx(run_checked(slow.code).summary["step_seconds"], rel=0.15)


def test_a_kernel_may_not_lie_on_two_sockets():
    program = dojoc.compile(
        residual_mlp(layers=1)[0], stages=2, mapping="temporal", strategy="greedy", **small(sockets=2)
    )
    number, kernel = next(iter(program.code.configurations[0].kernels.items()))
    broken = with_node(program, 0, number, replace(kernel, first_site=15))
    for run in (broken.summary, lambda: run_checked(broken.code)):
        with pytest.raises(ProgramError, match="lies on two sockets"):
            run()


def test_reports_show_prefetches_and_stages(prefetching, tmp_path):
    options = small(sockets=2) | {"stages": 2, "mapping": "spatial", "strategy": "greedy"}
    for program, words in [
        (prefetching[3], "\n  prefetch "),
        (dojoc.compile(residual_mlp()[0], **options), "of stage 1"),
    ]:
        program.save(path := tmp_path / f"{len(words)}.dojo")
        assert words in CliRunner().invoke(main, ["dis", str(path), "--core=-1,0"], catch_exceptions=False).stdout
        page = path.with_suffix(".html")
        assert CliRunner().invoke(main, ["report", str(path), "-o", str(page)], catch_exceptions=False).exit_code == 0
    assert "a pipeline over 2 sockets" in page.read_text("utf-8")


def test_a_prefetch_waits_until_the_section_leaves_the_memory_idle():
    steps = " ".join(f"a{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(a{n})" for n in range(6))
    model = parse(f"g (float[8, 64] x0) => (x6) {{ {steps} }}", **{f"w{n}": normal(64, 64) / 8 for n in range(6)})
    program = dojoc.compile(model, train="sgd", lr=0.1, loss="mse", **small(core__sram=4096, dram__bandwidth=2e9))
    at, number, load = next(
        (at, number, node)
        for at, each in enumerate(program.code.configurations)
        for number, node in enumerate(each.nodes)
        if node.kind == "load" and node.after
    )
    eager = with_node(program, at, number, replace(load, after=()))
    assert program.timing.seconds < eager.timing.seconds
    assert run_checked(program.code).summary["step_seconds"] < run_checked(eager.code).summary["step_seconds"]
