import copy

import numpy as np
import pytest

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
        (lambda plan: first_op(plan).update(loops=[2]), "cannot cut its factor 2"),
        (lambda plan: first_op(plan).update(tile=[1, 1, 16], loops=[0]), "which 'loops' does not list"),
        (lambda plan: plan["sections"][0]["ops"].pop(next(iter(plan["sections"][0]["ops"]))), "where the op"),
        (lambda plan: plan["sharded"].update(x0=1), "cuts 'x0' in another way"),
        (lambda plan: plan["homes"].update(x0="pmu"), "must be in DRAM"),
        (lambda plan: plan["homes"].update(u0="hbm"), "sn10 lacks"),
        (lambda plan: plan["homes"].update(uu0="ddr"), "did you mean 'u0'"),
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
