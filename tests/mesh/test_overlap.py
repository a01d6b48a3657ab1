"""Sharded state, interleaved and deferred schedules, and exchanges that overlap with compute."""

from functools import cache

import numpy as np
import pytest
import torch

import dojoc
import dojort
from dojoc.report.describe import describe
from dojoc.report.mesh.listing import listing
from dojort.checked import run_checked
from dojort.mesh.instructions import Exchange, Repeat
from tests.exchanges import exchanges
from tests.mesh.test_pipelines import DIE, DIES, QUICK, TORUS, batches
from tests.slow import slow
from tests.training.eager import ADAMW, SGD, assert_follows_eager, feeds


class Stack(torch.nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean()


def stack(layers=4, width=7, batch=12):
    torch.manual_seed(0)
    return Stack(layers, width), [(torch.randn(batch, width),) for _ in range(2)]


def timed(layers, width, batch, **options):
    with torch.device("meta"):
        module, inputs = Stack(layers, width), (torch.empty(batch, width),)
    options = {"train": "adamw", "precision": "bf16", "stages": 1, "replicas": 1, "microbatches": 1} | options
    return dojoc.compile(module, inputs, weights=False, **options)


def shape(replicas, stages, microbatches, **tactics):
    return {"replicas": replicas, "stages": stages, "microbatches": microbatches, **tactics}


@pytest.mark.parametrize(
    ("machine", "options"),
    [
        (DIE, shape(3, 1, 1, shard_state="all")),
        (TORUS, shape(2, 2, 3, shard_state="optimizer", interleave=2)),
        (DIES, shape(2, 2, 3, shard_state="all", schedule="zero-bubble")),
        slow(TORUS, shape(3, 1, 2, shard_state="all")),
        slow(DIE, shape(1, 2, 6, interleave=2, schedule="eager")),
    ],
)
def test_a_step_follows_eager_and_checked_mode_agrees(machine, options):
    module, inputs = stack()
    program = assert_follows_eager(module, inputs, **ADAMW, **machine, **options, **QUICK)
    assert bool(program.code.sharded) == ("shard_state" in options)
    fed = feeds(module, inputs[0])
    checked = run_checked(program.code, program._array, [fed])
    assert checked.outputs[0]["loss"] == pytest.approx(program.run(fed)["loss"], rel=1e-5)
    for key, array in program.state_dict().items():
        np.testing.assert_allclose(checked.state[program.code.state_dict[key]], array, atol=1e-5)
    assert checked.summary["step_seconds"] == pytest.approx(program.summary()["step_seconds"], rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mode"), [("gpt", "optimizer"), ("gpt", "all"), ("resnet", "all")])
def test_tied_weights_and_batch_norm_are_sharded(name, mode):
    module, inputs = batches(name, 2)
    options = SGD | {"lr": 0.1} | shape(2, 2, 2, shard_state=mode, recompute="all")
    assert assert_follows_eager(module, inputs, **options, **DIES, **QUICK).code.sharded


def test_a_loop_over_layers_gathers_and_scatters_in_each_turn():
    module, inputs = stack(layers=16)
    die = {"overrides": DIE["overrides"] | {"dram.latency": 0}}  # Or such short turns would not be worth a loop.
    program = assert_follows_eager(module, inputs, **ADAMW, **die, **shape(2, 1, 1, shard_state="all"), **QUICK)
    run_checked(program.code)
    bodies = [each.body for each in program.code.stages[0].statements if isinstance(each, Repeat)]
    assert any(isinstance(each, Exchange) for body in bodies for each in body)


@cache
def sharded():
    module, inputs = stack()
    options = ADAMW | DIE | QUICK | shape(2, 2, 2, shard_state="optimizer", interleave=2, schedule="zero-bubble")
    return module, inputs, options, dojoc.compile(module, inputs[0], **options)


def test_sharded_state_is_saved_whole_and_resumes_exactly(tmp_path):
    module, inputs, _, program = sharded()
    program.run(feeds(module, inputs[0]))
    program.save(tmp_path / "step.dojo")
    loaded = dojort.load(tmp_path / "step.dojo")
    assert loaded.run(feeds(module, inputs[1])) == program.run(feeds(module, inputs[1]))
    for key, array in loaded.state_dict().items():
        assert array.shape == module.state_dict()[key].shape
        np.testing.assert_array_equal(array, program.state_dict()[key])


def test_a_plan_pins_the_tactics_and_the_homes_of_links():
    module, inputs, options, program = sharded()
    code = program.code
    assert all({end.buffer.space for end in code.ends_of(link)} == {"sram"} for link in code.links)
    again = dojoc.compile(module, inputs[0], **ADAMW, **DIE, plan=code.plan)
    assert again.summary()["solver"]["status"] == "pinned"
    assert again.code.plan == code.plan
    assert again.summary()["step_seconds"] == program.summary()["step_seconds"]
    with pytest.raises(dojoc.DojocError, match="--shard-state asks for all"):
        dojoc.compile(module, inputs[0], **(options | {"shard_state": "all"}), plan=code.plan)


def test_the_listing_and_the_report_show_the_exchanges():
    program = sharded()[-1]
    region = program.code.stages[0].regions[0]
    words = {line.split()[0] for line in listing(program.code, region.x, region.y) if line}
    assert {"send", "receive", "release", "reducescatter", "allgather", "await"} <= words
    shown = {each.limit for detail in describe(program).details for track in detail.values() for each in track}
    assert {"reduce-scatter", "all-gather", "links between stages"} <= shown


@pytest.mark.parametrize("microbatches", [1, 2])
def test_each_level_of_sharding_takes_less_memory_and_auto_takes_what_fits(microbatches):
    options = QUICK | {"target": "dojo-tile", "slice": (1, 4), "replicas": 4, "overrides": {"core.sram": "16KiB"}}
    options["microbatches"] = microbatches
    peaks = [
        timed(8, 1024, 64, shard_state=mode, **options).summary()["dram_peak_bytes"]
        for mode in ("none", "optimizer", "all")
    ]
    assert peaks[0] > 1.3 * peaks[1] > 1.7 * peaks[2]
    options["overrides"] = options["overrides"] | {"dram.size": int(1.1 * peaks[2])}
    assert timed(8, 1024, 64, **options).code.plan["partition"]["shard_state"] == "all"


def test_gradients_are_exchanged_once_and_behind_the_backward_pass():
    program = timed(8, 2048, 16384, target="dojo-tile", slice=(1, 2), **shape(2, 1, 2, shard_state="none"), **QUICK)
    assert {each.when for each in exchanges(program.code, "allreduce")} == {"last"}
    moving = sum(event.seconds for event in program.timer.events(program.code) if event.is_beside)
    assert 0 < program.summary()["seconds_by_limit"]["all-reduce"] < 0.7 * moving


def test_interleaving_and_deferring_shrink_the_bubble():
    def bubble(**tactics):
        options = shape(1, 4, 8, **{"interleave": 1, "schedule": "1f1b", **tactics})
        summary = timed(8, 1024, 32768, target="dojo-tile", slice=(1, 4), **options, **QUICK).summary()
        return summary["seconds_by_limit"]["pipeline bubble"] / summary["step_seconds"]

    assert max(bubble(interleave=2), bubble(schedule="zero-bubble")) < 0.8 * bubble()


def test_interleaving_needs_stages():
    with pytest.raises(dojoc.DojocError, match="needs a pipeline"):
        timed(4, 8, 8, interleave=2)
