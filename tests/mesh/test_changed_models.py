"""A plan pins what it still matches, and the search does the rest."""

import copy

import numpy as np
import pytest
import torch

import dojoc
from tests.machines import small

X, LABELS = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0))
PIPELINE = {"train": "adamw", "loss": "mse", "stages": 2, "replicas": 1, "microbatches": 2, "recompute": "all"}
TPU = {"target": "tpu-v3", "slice": (2, 1), "overrides": {}, "replicas": 1}


class Net(torch.nn.Module):
    def __init__(self, depth):
        super().__init__()
        torch.manual_seed(0)
        block = lambda: [torch.nn.Linear(16, 24), torch.nn.Tanh(), torch.nn.Linear(24, 16)]  # noqa: E731
        self.blocks = torch.nn.ModuleList(torch.nn.Sequential(*block()) for _ in range(depth))
        self.head = torch.nn.Linear(16, 16)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return torch.softmax(self.head(x), -1)


def compiled(depth, **options):
    return dojoc.compile(Net(depth), (X,), **{"overrides": small()} | options)


def entries(plan):
    return {name: entry for stage in plan["stages"] for name, entry in stage["ops"].items()}


def notes(program):
    return " ".join(program.summary()["notes"])


@pytest.fixture(scope="module")
def step():
    return compiled(3, **PIPELINE)


def test_ops_are_named_by_layer_role_and_place(step):
    names, partition = entries(step.code.plan), step.code.plan["partition"]
    assert {"head:forward:0", "head:backward:0", "head.bias:update:0"} <= names.keys()
    assert partition["cuts"] and partition["redone"] and {*partition["cuts"], *partition["redone"]} <= names.keys()
    assert all(name.replace(":forward:", ":recomputed:") in names for name in partition["redone"])
    assert not any("#" in name for name in names)


def test_an_unedited_plan_needs_no_search(step):
    again = compiled(3, **PIPELINE, plan=step.code.plan)
    assert (again.code.stages, again.code.plan) == (step.code.stages, step.code.plan)
    assert again.summary()["solver"]["status"] == "pinned" and "plan" not in notes(again)


@pytest.mark.parametrize(("options", "home"), [({}, "dram"), ({}, "parked"), (TPU, "sram")])
def test_a_deeper_model_keeps_the_decisions_of_the_layers_that_it_shares(options, home):
    plan = copy.deepcopy(compiled(2, **options).code.plan)
    for entry in entries(plan).values():
        ones, weights = [1] * len(entry["sizes"]), [each and "streamed" for each in entry["weights"]]
        entry.update(y=ones, x=ones, trips=[2, *ones[1:]], weights=weights, home=home)
    deeper = compiled(3, **options, plan=plan)
    kept = entries(deeper.code.plan)
    assert all(kept[name] == entry for name, entry in entries(plan).items())
    assert "does not pin: blocks.2.0:forward:0" in notes(deeper) and "No op matches" not in notes(deeper)
    (output,) = deeper.run({"x": X.numpy()}).values()
    np.testing.assert_allclose(output, Net(3)(X).detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "note"), [(4, "does not pin"), (2, "of the plan's")])
def test_a_pipeline_survives_when_layers_come_or_go(step, depth, note):
    changed = compiled(depth, **PIPELINE, plan=step.code.plan)
    cuts = step.code.plan["partition"]["cuts"]
    assert note in notes(changed)
    assert changed.code.plan["partition"]["cuts"] == cuts or cuts[0] not in entries(changed.code.plan)
    loss = changed.run({"x": X.numpy(), "labels": LABELS.numpy()})["loss"]
    assert loss == pytest.approx(torch.nn.functional.mse_loss(Net(depth)(X), LABELS).item(), rel=1e-5)


def test_a_cut_that_matches_nothing_is_chosen_afresh(step):
    plan = step.code.plan | {"partition": step.code.plan["partition"] | {"cuts": ["gone:forward:0"]}}
    assert "cut at gone:forward:0" in notes(compiled(3, **PIPELINE, plan=plan))


def test_an_op_that_was_fused_otherwise_is_searched_for_and_its_neighbours_keep_their_entries():
    plan = compiled(1).code.plan
    (stage,) = plan["stages"]
    softmax = {name: entry for name, entry in stage["ops"].items() if name.startswith("softmax:")}
    gone = {"softmax:forward:0": softmax["softmax:forward:0"] | {"form": "cumsum(x)"}}
    moved = {f"softmax:forward:{at + 1}": entry | {"home": "dram"} for at, entry in enumerate(softmax.values())}
    program = compiled(1, plan=plan | {"stages": [stage | {"ops": gone | moved}]})
    assert all(entries(program.code.plan)[name]["home"] == "dram" for name in softmax)
    assert f"1 of the plan's {len(softmax) + 1} entries: softmax:forward:0." in notes(program)


def test_a_plan_of_format_1_keeps_its_partition_though_every_result_is_renamed(step):
    plan = copy.deepcopy(step.code.plan) | {"format": 1}
    serials = {name: f"#{9000 + number}" for number, name in enumerate(entries(plan))}
    for stage in plan["stages"]:
        stage["ops"] = {
            serials[name]: {key: value for key, value in entry.items() if key not in ("form", "output")}
            for name, entry in stage["ops"].items()
        }
    for key in ("cuts", "redone"):
        plan["partition"][key] = [serials[name] for name in plan["partition"][key]]
    assert compiled(3, **PIPELINE, plan=plan).code.plan == step.code.plan
