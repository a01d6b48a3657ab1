"""Replicas, stages, micro-batches and recomputation, run on the executor."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import dojoc
import dojort
from dojoc.report.mesh.listing import listing
from dojoc.report.summary import summary_lines
from dojort.mesh.instructions import Compute, walk
from dojort.mesh.program import MeshProgram
from dojort.mesh.timing.step import Timer
from models import MODELS
from tests.exchanges import without
from tests.slow import slow
from tests.training.eager import ADAMW, SGD, assert_follows_eager, feeds

DIE = {"overrides": {"die.columns": 3, "die.rows": 8, "die.dead": [[1, 2]]}}
DIES = {"target": "dojo-tray", "slice": (1, 7), "overrides": {"die.columns": 2, "die.rows": 2, "system.dead": [[0, 1]]}}
TORUS = {"target": "tpu-v3", "overrides": {"tile.columns": 2, "tile.rows": 4}}
QUICK = {"strategy": "greedy"}


def batches(name, count=3, **sizes):
    made = []
    for seed in range(count):
        torch.manual_seed(seed)
        made.append(MODELS[name](size="tiny", batch=8, **{"loss": True, **sizes}))
    return made[0][0], [inputs for _, inputs in made]


@pytest.mark.parametrize(
    ("name", "machine", "shape"),
    [
        slow("gpt", DIE, {"stages": 2, "microbatches": 4}),
        ("gpt", DIES, {"replicas": 2, "stages": 2, "microbatches": 2, "recompute": "all"}),
        slow("gpt", TORUS, {"replicas": 2, "stages": 2, "microbatches": 2, "recompute": "all"}),
        ("resnet", DIE, {"replicas": 3, "stages": 1, "microbatches": 2}),
        slow("resnet", DIES, {"stages": 3, "microbatches": 2, "recompute": "all"}),
    ],
)
def test_training_follows_eager(name, machine, shape):
    module, inputs = batches(name)
    program = assert_follows_eager(module, inputs, **(SGD | {"lr": 0.1}), **machine, **shape, **QUICK)
    summary = program.summary()
    pinned = {key: value for key, value in shape.items() if key != "recompute"}
    assert summary["plan"].items() >= pinned.items()
    assert summary["plan"]["recomputed_flops"] > 0 or "recompute" not in shape
    assert summary["bound_seconds"] <= summary["step_seconds"]
    assert sum(summary["seconds_by_limit"].values()) == pytest.approx(summary["step_seconds"])


@pytest.fixture(scope="module")
def pipeline():
    module, inputs = batches("mlp", 4)
    options = ADAMW | DIES | {"replicas": 2, "stages": 2, "microbatches": 2}
    return module, inputs, options, dojoc.compile(module, inputs[0], **options)


def test_activations_that_outgrow_sram_are_offloaded():
    module, inputs = batches("gpt")
    machine = {"overrides": DIE["overrides"] | {"core.sram": "2KiB"}}
    shape = {"stages": 2, "microbatches": 2, "recompute": "none"}
    program = assert_follows_eager(module, inputs, **ADAMW, **machine, **shape, **QUICK)
    assert "pass through DRAM" in "\n".join(summary_lines(program))


def test_an_inference_pipeline_gives_the_whole_batch():
    module, (inputs,) = batches("bert", 1, loss=False)
    program = dojoc.compile(module, inputs, replicas=3, stages=2, microbatches=2, **DIE)
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
    for result, want in zip(program.run(feeds(module, inputs)).values(), expected, strict=True):
        np.testing.assert_allclose(result, want, atol=1e-4)


def test_a_saved_pipeline_resumes_exactly(pipeline, tmp_path):
    module, inputs, _, program = pipeline
    program.run(feeds(module, inputs[0]))
    program.save(tmp_path / "step.dojo")
    loaded = dojort.load(tmp_path / "step.dojo")
    for batch in inputs[1:]:
        assert loaded.run(feeds(module, batch)) == program.run(feeds(module, batch))
    assert loaded.summary()["step_seconds"] == program.summary()["step_seconds"]


def test_the_placement_is_no_slower_than_row_major_and_avoids_dead_dies(pipeline):
    module, inputs, options, program = pipeline
    plan = program.code.plan
    rows = sorted(row for stage in plan["stages"] for row in stage["first_rows"])
    assert 2 not in rows
    stages = [stage | {"first_rows": first} for stage, first in zip(plan["stages"], [[0, 4], [6, 8]])]
    row_major = dojoc.compile(module, inputs[0], **options, plan=plan | {"stages": stages})
    assert program.summary()["step_seconds"] <= row_major.summary()["step_seconds"]


def test_a_lost_link_or_all_reduce_shows(pipeline):
    module, inputs, options, _ = pipeline
    program = dojoc.compile(module, inputs[0], **options)
    code, arrays, fed = program.code, program._arrays, feeds(module, inputs[0])
    with pytest.raises(dojoc.DojocError, match="never written"):
        MeshProgram(replace(code, links=code.links[1:]), arrays).run(fed)
    unsummed = without(code, "allreduce")
    assert MeshProgram(unsummed, arrays).run(fed)["loss"] != program.run(fed)["loss"]
    backwards = replace(code.stages[0], schedule=code.stages[0].schedule[::-1])
    with pytest.raises(dojoc.DojocError, match="deadlock"):
        Timer().step(replace(code, stages=(backwards, code.stages[1])))


def test_more_microbatches_shrink_the_bubble():
    with torch.device("meta"):
        module, inputs = MODELS["gpt"](size="124M", layers=4, batch=16, sequence=128)

    def bubble(microbatches):
        options = {"stages": 2, "replicas": 1, "microbatches": microbatches, "precision": "bf16", "weights": False}
        summary = dojoc.compile(module, inputs, **options, **QUICK).summary()
        return summary["seconds_by_limit"]["pipeline bubble"] / summary["step_seconds"]

    assert bubble(8) < bubble(2) / 2


def test_a_core_lists_its_stage(pipeline):
    code = pipeline[-1].code
    text = "\n".join(listing(code, code.stages[1].regions[1].x, code.stages[1].regions[1].y))
    assert all(part in text for part in ("stage 1, replica 1", "await", "allreduce", "to stage 0"))


def test_values_too_large_for_the_host_are_refused_before_allocating():
    program = dojoc.compile(
        torch.nn.Upsample(scale_factor=2**15), (torch.ones(1, 1, 16, 16),), overrides={"dram.size": "9TB"}
    )
    assert program.summary()["dram_bytes"] > 1e12
    with pytest.raises(dojoc.DojocError, match="without --inputs"):
        program.run({"input": np.ones((1, 1, 16, 16), np.float32)})


def test_large_gradients_are_accumulated_as_they_are_made(monkeypatch):
    monkeypatch.setattr("dojoc.search.tuning.ELEMENTS_TO_ACCUMULATE", 1)
    module, inputs = batches("mlp")
    machine = {"overrides": DIE["overrides"] | {"core.sram": "2KiB"}}
    program = assert_follows_eager(module, inputs, **ADAMW, **machine, replicas=2, microbatches=2, stages=1)
    bodies = [each.body for each in walk(program.code.stages[0].instructions) if isinstance(each, Compute)]
    assert any({"dot", "microbatch"} <= {step.fn for step in body} for body in bodies)
