import copy
import json

import numpy as np
import pytest

import dojoc
from dojoc.plan.file import write_plan
from tests.machines import small
from tests.paths import ROOT

CNN = ROOT / "examples" / "tiny_cnn.onnx"


@pytest.fixture(scope="module")
def program():
    return dojoc.compile(CNN, overrides=small())


def test_an_unedited_plan_gives_the_same_program(program, tmp_path):
    write_plan(tmp_path / "plan.json", program.code.plan)
    windows = b"\xef\xbb\xbf" + (tmp_path / "plan.json").read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "plan.json").write_bytes(windows)
    pinned = dojoc.compile(CNN, overrides=small(), plan=str(tmp_path / "plan.json"))
    assert pinned.code.stages == program.code.stages
    assert pinned.summary()["solver"]["status"] == "pinned"


def test_an_edit_takes_effect(program):
    plan = copy.deepcopy(program.code.plan)
    for op in plan["stages"][0]["ops"].values():
        op["y"] = op["x"] = [1] * len(op["sizes"])
    summary = dojoc.compile(CNN, overrides=small(), plan=plan).summary()
    assert summary["cores_used"] == 1
    assert summary["step_seconds"] > program.summary()["step_seconds"]


def test_inputs_and_outputs_may_live_in_sram(program):
    plan, feeds = copy.deepcopy(program.code.plan), dict(np.load(CNN.with_name("tiny_cnn_inputs.npz")))
    plan["stages"][0]["sram_inputs"] = list(feeds)
    for op in plan["stages"][0]["ops"].values():
        op.update(home="sram", weights=[each and "resident" for each in op["weights"]])
    pinned = dojoc.compile(CNN, overrides=small(dram__bandwidth=1000), plan=plan)
    summary = pinned.summary()
    assert summary["dram_bytes"] == 0 and summary["bound_seconds"] < summary["step_seconds"]
    assert pinned.code.plan == plan
    for name, expected in program.run(feeds).items():
        np.testing.assert_allclose(pinned.run(feeds)[name], expected, rtol=1e-5)


def test_an_output_of_a_pipeline_must_end_in_dram():
    plan = dojoc.compile(CNN, overrides=small(), stages=2, replicas=1, microbatches=1).code.plan
    list(plan["stages"][-1]["ops"].values())[-1].update(home="sram")
    with pytest.raises(dojoc.DojocError, match="must be 'dram'"):
        dojoc.compile(CNN, overrides=small(), plan=plan)


def first(plan):
    return next(iter(plan["stages"][0]["ops"].values()))


EDITS = {
    "names the factor 99 in 'outer'": lambda plan: first(plan).update(outer=[99]),
    "but the mesh has": lambda plan: first(plan).update(y=[4, 4] + [1] * (len(first(plan)["y"]) - 2)),
    "numbers in 'x'": lambda plan: first(plan).update(x=[1]),
    "greater than or equal to 1": lambda plan: first(plan)["trips"].__setitem__(0, 0),
    "none of its ops": lambda plan: [op["sizes"].append(9) for op in plan["stages"][0]["ops"].values()],
    "partition.cuts: Input should be": lambda plan: plan["partition"].update(cuts=3),
    "inputs that are not weights": lambda plan: plan["stages"][0].update(sram_inputs=["picture"]),
    "needs the stage's 'ops'": lambda plan: plan["stages"][0].update(sram_inputs=["picture"], ops=None),
    "needs 'weights' like": lambda plan: first(plan).update(weights=[]),
    "live cores": lambda plan: plan["stages"][0].update(mesh=[4, 4]),
    "first_rows": lambda plan: plan["stages"][0].update(first_rows=[1]),
    "Upgrade dojoc": lambda plan: plan.update(format=3),
    "format: Input should be 2": lambda plan: plan.update(format="1"),
    "hom: Extra inputs": lambda plan: first(plan).update(hom="sram"),
}


@pytest.mark.parametrize("reason", EDITS)
def test_an_invalid_edit_is_refused_with_the_reason(program, reason, tmp_path):
    plan = copy.deepcopy(program.code.plan)
    EDITS[reason](plan)
    (tmp_path / "edited.json").write_text(json.dumps(plan))
    with pytest.raises(dojoc.DojocError, match=rf"edited\.json.*{reason}"):
        dojoc.compile(CNN, overrides=small(), plan=tmp_path / "edited.json")


def test_a_plan_that_needs_more_sram_is_refused(program):
    with pytest.raises(dojoc.DojocError, match=r"plan is refused.*core\.sram"):
        dojoc.compile(CNN, overrides=small(core__sram=1024), plan=program.code.plan)
