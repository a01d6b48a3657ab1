"""Any plan that is legal gives the right values, however poor it is."""

from math import prod

import numpy as np
import pytest

from dojoc.compiler import compile_graph, fusion_for, run_passes
from dojoc.ir.interpret import interpret
from dojoc.mesh.pins import pins_of
from dojoc.options import Options
from dojoc.plan.file import MeshPlanFile, read_plan
from dojort.errors import OptionError
from dojort.mesh.consistency import check_consistency
from tests.machines import random_machine, small
from tests.random_graphs import assert_same_outputs, random_graph


def assert_runs(program, graph, feeds):
    check_consistency(program.code)
    state = {}
    for _ in range(2):
        assert_same_outputs(program.run(feeds), interpret(graph, feeds, state))
    summary = program.summary()
    assert summary["step_seconds"] >= summary["bound_seconds"]
    assert summary["sram_peak_bytes"] <= summary["sram_bytes"]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_on_random_machines(seed):
    graph, feeds = random_graph(seed)
    strategy = ["auto", "greedy", "data", "tensor", "auto"][seed % 5]
    assert_runs(compile_graph(graph, Options(overrides=random_machine(seed), strategy=strategy)), graph, feeds)


def random_edit(rng, entry, mesh):
    key = rng.choice(["y", "x", "trips", "y", "x", "trips", "home", "weights", "outer"])
    if key == "outer":
        return {"outer": [factor for factor in range(len(entry["y"])) if rng.random() < 0.4]}
    if key == "home":
        return {"home": str(rng.choice(["sram", "dram", "parked"]))}
    if key == "weights":
        return {"weights": [w and str(rng.choice(["streamed", "resident", "sharded"])) for w in entry["weights"]]}
    counts = [int(rng.integers(1, 5)) if rng.random() < 0.5 else 1 for _ in entry[key]]
    return {key: counts} if key == "trips" or prod(counts) <= mesh[key == "x"] else {}


@pytest.mark.parametrize("seed", range(100, 140))
def test_random_plans(seed):
    rng = np.random.default_rng(seed)
    graph, feeds = random_graph(seed)
    options = Options(overrides=small(6, 4, [[1, 1]]), strategy="greedy", stages=1, replicas=1, microbatches=1)
    machine = options.machine()
    _, fused = run_passes(graph, fusion_for(machine, options), options)
    plan = compile_graph(graph, options).code.plan
    (stage,) = plan["stages"]
    for _ in range(3):
        for name in list(stage["ops"]) * 6:
            before = stage["ops"][name]
            stage["ops"][name] = before | random_edit(rng, before, stage["mesh"])
            try:
                pins_of(read_plan(plan, MeshPlanFile), fused, machine, options)
            except OptionError:
                stage["ops"][name] = before
        assert_runs(compile_graph(graph, options.model_copy(update={"plan": plan})), graph, feeds)
