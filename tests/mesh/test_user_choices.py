"""A plain user model with some of the partition pinned, by options or by an edited plan."""

import copy
import re

import numpy as np
import pytest
import torch
from torch import nn

import dojoc

OPTIONS = {"train": "sgd", "lr": 0.1, "loss": "mse", "strategy": "greedy"}
OPTIONS["overrides"] = {"die.columns": 2, "die.rows": 4}
FEEDS = dict(zip(("input", "labels"), np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)))


def compiled(**options):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8)]
    return dojoc.compile(nn.Sequential(*layers), (torch.from_numpy(FEEDS["input"]),), **OPTIONS, **options)


def losses(program):
    return [program.run(FEEDS)["loss"].item() for _ in range(3)]


def shape(program):
    return tuple(program.summary()["plan"][key] for key in ("replicas", "stages", "microbatches"))


@pytest.fixture(scope="module")
def expected():
    return pytest.approx(losses(compiled()), rel=1e-5)


@pytest.fixture(scope="module")
def plan():
    return compiled(stages=2, microbatches=2, recompute="all").code.plan


@pytest.mark.parametrize(
    ("pin", "counts"), [({"replicas": 2}, (2, 1, 1)), ({"microbatches": 4, "stages": 1}, (1, 1, 4))]
)
def test_a_pinned_split_keeps_the_dropout_masks(pin, counts, expected):
    program = compiled(**pin)
    assert shape(program) == counts
    assert losses(program) == expected


def test_counts_need_not_divide_the_batch_but_may_not_exceed_it(expected):
    assert losses(compiled(replicas=2, microbatches=3)) == expected
    with pytest.raises(dojoc.DojocError, match=r"batch of 8 .* 2 replica\(s\) x 5 micro-batch"):
        compiled(replicas=2, microbatches=5)


def test_stages_share_the_weights_even_with_one_microbatch():
    program = compiled(stages=2)
    assert shape(program) == (1, 2, 1)
    assert all(any("weight" in name for name in stage.state) for stage in program.code.stages)


def test_stages_without_ops_are_planned_afresh_for_an_edited_partition(plan, expected):
    edited = copy.deepcopy(plan)
    assert edited["partition"]["redone"]
    edited["partition"]["redone"], edited["microbatches"] = [], 4
    assert losses(compiled(plan=edited)) == expected
    for stage in edited["stages"]:
        del stage["ops"]
    program = compiled(plan=edited)
    assert shape(program) == (1, 2, 4)
    assert program.code.plan["partition"] == edited["partition"]
    assert losses(program) == expected


def test_a_plan_must_agree_with_recompute(plan):
    assert compiled(plan=plan, recompute="all").code.plan == plan
    with pytest.raises(dojoc.DojocError, match="--recompute none"):
        compiled(plan=plan, recompute="none")


@pytest.mark.parametrize("stages", [None, 2])
def test_a_model_too_large_for_dram_is_told_a_size_that_is_enough(stages):
    network = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))

    def sized(size):
        overrides = OPTIONS["overrides"] | {"core.sram": "64KiB", "dram.size": size}
        return dojoc.compile(network, (torch.ones(1, 512),), strategy="greedy", stages=stages, overrides=overrides)

    with pytest.raises(dojoc.DojocError, match=r"dram\.size is 3 MiB") as refusal:
        sized("3MiB")
    enough = int(re.findall(r"--set dram\.size=(\d+)", str(refusal.value))[0])
    assert 4 * 2**20 < enough < 4.1 * 2**20
    sized(enough)
