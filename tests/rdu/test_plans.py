import copy
import json
import re

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import dojoc
from tests.rdu.support import residual_mlp, small

MODEL, FEEDS = residual_mlp(layers=3)
OPTIONS = small(sockets=2)


@pytest.fixture(scope="module")
def program():
    return dojoc.compile(MODEL, **OPTIONS)


def first_op(plan):
    return next(iter(plan["sections"][0]["ops"].values()))


def test_compiling_twice_and_pinning_give_the_same_program(program):
    assert dojoc.compile(MODEL, **OPTIONS).code == program.code
    pinned = dojoc.compile(MODEL, plan=program.code.plan, **OPTIONS)
    assert (pinned.code.plan, pinned.timing.seconds) == (program.code.plan, program.timing.seconds)
    assert pinned.summary()["solver"]["status"] == "pinned"


@pytest.mark.parametrize("more", [{"core__sram": 8192}, {"sockets": 3}, {"dram__bandwidth": 1e12}])
def test_a_plan_runs_no_slower_on_more_hardware(program, more):
    pinned = dojoc.compile(MODEL, plan=program.code.plan, **small(**{"sockets": 2} | more))
    assert pinned.timing.seconds <= program.timing.seconds


def test_an_edited_plan_is_followed(program):
    plan = copy.deepcopy(program.code.plan)
    for section in plan["sections"]:
        for op in section["ops"].values():
            op["parts"] = [1] * len(op["parts"])
    edited = dojoc.compile(MODEL, plan=plan, **OPTIONS)
    assert edited.timing.seconds > program.timing.seconds
    np.testing.assert_allclose(edited.run(FEEDS)["x3"], program.run(FEEDS)["x3"], atol=1e-6)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda plan: first_op(plan).update(first_site=900), "outside the 16 sites"),
        (lambda plan: first_op(plan).update(parts=[30, 1, 1]), "30 'parts'"),
        (lambda plan: first_op(plan).update(tile=[1, 1]), "needs 3 numbers"),
        (lambda plan: first_op(plan).update(shard=2), "cannot cut its factor 2"),
        (lambda plan: first_op(plan).update(tile=[1, 1, 16], loops=[0]), "which 'loops' does not list"),
        (lambda plan: plan["sections"].append(plan["sections"][0]), "is in two sections"),
        (lambda plan: plan["sharded"].update(x0=1), "cuts 'x0' in another way"),
        (lambda plan: plan["homes"].update(x0="pmu"), "must be in DRAM"),
        (lambda plan: plan["homes"].update(u0="hbm"), "sn10 lacks"),
        (lambda plan: plan.update(store_bytes=4088), "needs .* bytes in each of its PMUs"),
        (lambda plan: plan.update(sockets=4), "uses 4 sockets"),
        (lambda plan: plan.update(format=3), "Upgrade dojoc"),
    ],
)
def test_a_wrong_plan_says_why(program, edit, words):
    edit(plan := copy.deepcopy(program.code.plan))
    with pytest.raises(dojoc.DojocError, match=f"the plan is refused: .*{words}"):
        dojoc.compile(MODEL, plan=plan, **OPTIONS)


def test_a_plan_is_for_one_kind_of_machine(program):
    with pytest.raises(dojoc.DojocError, match="for the other kind"):
        dojoc.compile(MODEL, plan=program.code.plan)


def entries(plan):
    return {name: entry for section in plan["sections"] for name, entry in section["ops"].items()}


def notes(program):
    return " ".join(program.summary()["notes"])


def test_a_tensor_that_matches_nothing_is_reported(program):
    plan = program.code.plan | {"homes": program.code.plan["homes"] | {"uu0": "ddr"}}
    assert "uu0 (did you mean 'u0'?)" in notes(dojoc.compile(MODEL, plan=plan, **OPTIONS))


@pytest.mark.parametrize(("layers", "note"), [(4, "does not pin: up3:forward:0"), (2, "No op matches")])
def test_a_changed_model_keeps_the_kernels_of_the_layers_that_it_shares(program, layers, note):
    model, feeds = residual_mlp(layers=layers)
    changed = dojoc.compile(model, plan=program.code.plan, **OPTIONS)
    before, after = entries(program.code.plan), entries(changed.code.plan)
    assert all(after[name] == before[name] for name in before.keys() & after.keys()) and note in notes(changed)
    expected = ReferenceEvaluator(model).run(None, feeds)[0]
    np.testing.assert_allclose(changed.run(feeds)[f"x{layers}"], expected, atol=1e-5)


def test_a_training_step_with_entries_left_out_or_renamed_takes_the_same_steps():
    options = OPTIONS | {"train": "adamw", "loss": "mse", "strategy": "greedy"}
    model, feeds = residual_mlp(rows=256, layers=1)
    feeds, step = feeds | {"labels": feeds["x0"]}, dojoc.compile(model, **options)
    plan, losses = step.code.plan, [step.run(feeds)["loss"].item() for _ in range(3)]
    assert plan["separated"] and {*plan["separated"]} <= entries(plan).keys()

    old = json.dumps(plan | {"format": 1})
    for number, name in enumerate(name for name in entries(plan) if not name.endswith(".total")):
        old = old.replace(f'"{name}"', f'"#{900 + number}"').replace(f'"{name}.total"', f'"#{900 + number}.total"')
    assert dojoc.compile(model, plan=json.loads(re.sub(r'"form": "[^"]*", ', "", old)), **options).code.plan == plan

    gone = list(entries(plan))[3::7]
    sections = [
        {"ops": {name: op for name, op in each["ops"].items() if name not in gone}} for each in plan["sections"]
    ]
    partly = dojoc.compile(model, plan=plan | {"sections": sections}, **options)
    assert gone[0] in notes(partly)
    assert [partly.run(feeds)["loss"] for _ in range(3)] == pytest.approx(losses, rel=1e-5)


def test_a_plan_may_not_contradict_the_stages(program):
    with pytest.raises(dojoc.DojocError, match="but --stages is 2"):
        dojoc.compile(MODEL, plan=program.code.plan, stages=2, **OPTIONS)
