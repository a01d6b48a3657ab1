"""Results that wait in DRAM between their uses."""

from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest

from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.ir.interpret import interpret
from dojoc.mesh.sharding.planner import Planner
from dojoc.mesh.sharding.stage_facts import StageFacts
from dojoc.options import Options
from dojoc.passes.simplify import simplify
from dojoc.passes.training import training_step
from dojort.checked.run import run_checked
from dojort.dtypes import DType
from dojort.mesh.instructions import Fetch, Store, walk
from dojort.mesh.program import MeshProgram
from dojort.mesh.timing import clock
from tests.machines import small
from tests.passes.graphs import graph_of, normal, weight
from tests.random_graphs import assert_same_outputs

MACHINE = small(2, 2, core__sram=16384, core__issue_cycles=16, dram__bandwidth=2e9)
WHOLE = {"replicas": 1, "stages": 1, "microbatches": 1}


def skips(x):
    """Each of the first layers is read again by one of the last, and together they are more than the SRAM holds."""
    w, kept = weight(x, 16, 16) / 4, []
    for _ in range(10):
        kept.append(x := ops.matmul(ops.apply("tanh", x), w))
    for earlier in reversed(kept):
        x = ops.matmul(x * ops.apply("tanh", earlier), w)
    return x


def with_homes(plan, **instead):
    plan = deepcopy(plan)
    for entry in (entry for stage in plan["stages"] for entry in stage["ops"].values()):
        entry["home"] = instead.get(entry["home"], entry["home"])
    return plan


def parking(program):
    sections = (section for stage in program.code.stages for section in stage.sections)
    return [each for section in sections for each in walk(section) if getattr(each, "queue", None) == "park"]


@pytest.fixture(scope="module")
def parked():
    graph = graph_of(skips, x=(128, 16))
    return graph, compile_graph(graph, Options(overrides=MACHINE, **WHOLE))


def test_both_interpreters_give_the_right_values(parked):
    (graph, program), feeds = parked, {"x": normal(128, 16)}
    assert {type(each) for each in parking(program)} == {Fetch, Store}
    expected = interpret(graph, feeds, {})
    assert_same_outputs(program.run(feeds), expected)
    checked = run_checked(program.code, program._array, [feeds])
    assert_same_outputs(checked.outputs[0], expected)
    assert checked.summary["step_seconds"] == pytest.approx(program.timing.seconds, rel=0.1)


def test_it_is_faster_than_reading_from_dram(parked):
    graph, program = parked
    spilled = compile_graph(graph, Options(overrides=MACHINE, plan=with_homes(program.code.plan, parked="dram")))
    assert program.timing.seconds < 0.95 * spilled.timing.seconds
    assert program.timing.dram_bytes < spilled.timing.dram_bytes


def test_transfers_go_on_during_the_iterations_that_the_clock_skips(parked, monkeypatch):
    graph, program = parked
    plan = deepcopy(program.code.plan)
    for entry in plan["stages"][0]["ops"].values():
        entry["trips"] = [entry["sizes"][0] // (entry["y"][0] * entry["x"][0]), *entry["trips"][1:]]
    looped = compile_graph(graph, Options(overrides=MACHINE, plan=plan))
    skipping = looped.timing.seconds
    monkeypatch.setattr(clock, "isclose", lambda *args, **keywords: False)
    monkeypatch.setattr(clock, "_MOST_ROUNDS", np.inf)
    assert skipping == pytest.approx(MeshProgram(looped.code, None).timing.seconds, rel=1e-3)


@pytest.mark.parametrize("machine", [{"overrides": small(2, 4)}, {"target": "tpu-v3", "slice": (1, 4)}])
def test_every_result_of_a_pipeline_can_be_parked(machine):
    builder = Builder()
    x = builder.input("x", (16, 8), DType.F32)
    for layer in range(4):
        w = builder.weight(f"w{layer}", (8, 8), DType.F32, lambda: normal(8, 8) / 3, trainable=True)
        x = ops.apply("tanh", ops.matmul(x, w))
    graph = builder.finish({"y": ops.mean(x * x, [0, 1])})
    options = Options(**machine, train="adamw", lr=0.1, strategy="greedy", replicas=2, stages=2, microbatches=4)
    plan = with_homes(compile_graph(graph, options).code.plan, sram="parked")
    program = compile_graph(graph, options.model_copy(update={"plan": plan}))
    assert any(isinstance(each, Store) and each.target.buffer.copies > 1 for each in parking(program))
    step, feeds, state = training_step(simplify(graph), "adamw", lr=0.1), {"x": normal(16, 8)}, {}
    for _ in range(3):
        assert_same_outputs(program.run(feeds), interpret(step, feeds, state))


def test_where_results_wait_one_at_a_time_any_that_stays_takes_its_whole_room():
    def blocks(x):
        for _ in range(8):
            x = skipped = ops.matmul(x, weight(x, 16, 16))
            for rows, columns in pairwise([16, 4, 5, 6, 7, 48, 8, 9, 10, 11, 16]):
                x = ops.matmul(x, weight(x, rows, columns))
            x = x * skipped
        return x

    machine = Options(overrides=small(2, 2, core__sram=2**18)).machine()
    answer = Planner(StageFacts(simplify(graph_of(blocks, x=(1024, 16))), {0: 1}, machine), "data", 30).first()
    formulation, picks, needed = answer.formulation, answer.solution.picks, {}
    for node, options in enumerate(formulation.problem.options):
        for changed in ([*picks[:node], option, *picks[node + 1 :]] for option in range(options)):
            if parked := sum(each.home == "parked" for each in formulation.plan(changed).ops.values()):
                needed[parked] = formulation.problem.usage(changed).max()
    *some, every = (needed[count] for count in sorted(needed))
    assert len(some) > 1 and every < min(some) == max(some)


def test_results_of_different_times_are_not_counted_together_for_an_op_that_runs_at_both():
    def phases(x, scale):
        for width in (64, 48):
            wide = ops.matmul(x, weight(x, 16, width))
            for rows, columns in pairwise([1, 2, 3, 4, 5, 6, 7, 1]):
                scale = ops.matmul(scale, weight(x, rows, columns))
            x = ops.matmul(wide * scale, weight(x, width, 16))
        return x

    facts = StageFacts(simplify(graph_of(phases, x=(1024, 16), scale=(1, 1))), {0: 1}, Options().machine())
    assert any(len(each.members) == 2 for each in facts.classes)
    is_wide = [each.profile.op.has_dot and each.profile.op.result.size > 1024 * 16 for each in facts.classes]
    assert sum(is_wide) == 2 and facts.liveness.in_use[:, is_wide].sum(axis=1).max() == 1
