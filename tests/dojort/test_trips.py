"""Evaluating a loop's trips at once changes no value, and hides no fault within the loop."""

from dataclasses import replace

import numpy as np
import pytest

import dojoc
from dojort.checked import run_checked
from dojort.errors import ProgramError
from dojort.mesh.execute import trips
from dojort.mesh.instructions import Compute, Fetch, Loop, Store
from dojort.mesh.program import MeshProgram
from tests.dojort.programs import ONE_STAGE, edited, instructions, small
from tests.frontend.onnx.models import normal, parse

X, W = normal(11, 23), normal(23, 13)


@pytest.fixture(scope="module")
def program():
    """Three nested loops with ragged tiles, of which the innermost sums."""
    model = parse("g (float[11, 23] x) => (float[11, 13] y) { a = MatMul(x, w)  y = Tanh(a) }", w=W)
    options = {"overrides": small(2, 2), "strategy": "greedy", **ONE_STAGE}
    plan = dojoc.compile(model, **options).code.plan
    (op,) = plan["stages"][0]["ops"].values()
    op |= {"y": [2, 1, 1], "x": [1, 2, 1], "trips": [2, 3, 4], "weights": [w and "streamed" for w in op["weights"]]}
    return edited(dojoc.compile(model, plan=plan, **options), lambda each: [replace(each)])


def innermost(program):
    return [each for each in instructions(program) if isinstance(each, Loop)][-1]


def with_innermost(program, **changes):
    old = innermost(program)

    def block(items):
        return tuple(
            replace(i, **changes) if i is old else replace(i, body=block(i.body)) if isinstance(i, Loop) else i
            for i in items
        )

    (stage,) = program.code.stages
    stages = (replace(stage, sections=tuple(map(block, stage.sections))),)
    return MeshProgram(replace(program.code, stages=stages), program._arrays)


@pytest.mark.parametrize(("elements", "calls"), [(-1, 24 + 6), (0, 6 + 6), (150, 3 + 3), (2**22, 1 + 1)])
def test_any_number_of_loops_at_once_agrees_with_checked_mode(program, monkeypatch, elements, calls):
    bodies, evaluate = [], trips.evaluate
    monkeypatch.setattr(trips, "_ELEMENTS", elements)
    monkeypatch.setattr(trips, "evaluate", lambda body, *rest: bodies.append(body) or evaluate(body, *rest))
    y = MeshProgram(program.code, program._arrays).run({"x": X})["y"]  # One that has recorded nothing yet
    assert len(bodies) == calls
    np.testing.assert_allclose(y, np.tanh(X @ W), atol=1e-5)
    np.testing.assert_allclose(y, run_checked(program.code, program._array, [{"x": X}]).outputs[0]["y"], atol=1e-5)


def test_a_trip_that_finds_an_earlier_window_is_refused(program):
    """With one slot and no fetch after the first, every trip reads the first tile."""

    def fetching_once(each):
        if isinstance(each, Fetch):
            return [] if each.ahead else [replace(each, buffer=replace(each.buffer, slots=1))]
        if isinstance(each, Compute) and each.accumulate:
            return [replace(each, operands=tuple(replace(v, buffer=replace(v.buffer, slots=1)) for v in each.operands))]
        return [each]

    with pytest.raises(ProgramError, match="finds the tiles of another"):
        edited(program, fetching_once).run({"x": X})


@pytest.mark.parametrize("copy", [replace, lambda each: each])
def test_adding_to_a_total_twice_is_refused(program, copy):
    mutant = edited(program, lambda each: [each, copy(each)] if getattr(each, "accumulate", None) else [each])
    with pytest.raises(ProgramError, match="finds the tiles of another"):
        mutant.run({"x": X})


def test_a_total_cannot_be_read_before_its_last_trip(program):
    with pytest.raises(ProgramError, match="before the last trip"):
        with_innermost(program, trips=3).run({"x": X})
    *_, epilogue = (each for each in instructions(program) if isinstance(each, Compute))
    with pytest.raises(ProgramError, match="before the last trip"):
        with_innermost(program, body=(*innermost(program).body, epilogue)).run({"x": X})


def test_only_a_loop_that_writes_what_it_reads_is_in_place(program):
    loop = next(each for each in instructions(program) if isinstance(each, Loop))
    fetch, store = (next(each for each in instructions(program) if isinstance(each, kind)) for kind in (Fetch, Store))
    assert not trips.updates_in_place(loop)
    assert trips.updates_in_place(replace(loop, body=(*loop.body, replace(store, target=fetch.source))))
