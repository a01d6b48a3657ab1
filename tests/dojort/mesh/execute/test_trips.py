"""Joining the tiles of all cores and trips changes no value, and hides no fault."""

from dataclasses import replace

import numpy as np
import pytest

import dojoc
from dojort.checked import run_checked
from dojort.errors import DojocError, ProgramError
from dojort.kernel import slabs
from dojort.mesh.execute import joined, trips
from dojort.mesh.instructions import Compute, Fetch, Loop, Store
from dojort.mesh.program import MeshProgram
from tests.dojort.programs import EXAMPLES, ONE_STAGE, compiled, edited, instructions, small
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


def never_join(monkeypatch):
    for name in ("computed", "stored", "looked_up", "tensor_of"):
        monkeypatch.setattr(joined, name, lambda *_: None)


def outcome(program, feeds):
    """Of a program that has recorded nothing yet. None if it is refused."""
    try:
        return MeshProgram(program.code, program._arrays).run(feeds)["y"]
    except DojocError:
        return None


@pytest.mark.parametrize("way", ["whole", "slabs", "too large", "tiles"])
def test_every_way_of_evaluating_agrees_with_checked_mode(program, monkeypatch, way):
    if way == "slabs":
        monkeypatch.setattr(slabs, "_ELEMENTS", 30)
    elif way == "too large":
        monkeypatch.setattr(slabs, "_ELEMENTS", 0)
    elif way == "tiles":
        never_join(monkeypatch)
    y = outcome(program, {"x": X})
    np.testing.assert_allclose(y, np.tanh(X @ W), atol=1e-5)
    np.testing.assert_allclose(y, run_checked(program.code, program._array, [{"x": X}]).outputs[0]["y"], atol=1e-5)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_sound_program_cuts_no_tile(name, monkeypatch):
    program, feeds = compiled(name)
    monkeypatch.delattr("dojort.mesh.execute.blocks.windows")
    assert outcome(program, feeds) is not None


def misreadings(instruction):
    """It with its cores in another order, or with an operand read from another place."""
    split = instruction.split
    for at, axis in enumerate(split.axes):
        for other in set(range(len(split.sizes))) - {axis.factor}:
            axes = (*split.axes[:at], replace(axis, factor=other), *split.axes[at + 1 :])
            yield replace(instruction, split=replace(split, axes=axes))
    yield replace(instruction, split=replace(split, axes=split.axes[::-1]))
    for at, view in enumerate(getattr(instruction, "operands", ())):
        first, *rest = view.access.indexes
        moved = replace(view.access, indexes=(replace(first, offset=first.offset + 1), *rest))
        for changed in (replace(view, access=moved), replace(view, whole=not view.whole)):
            yield replace(instruction, operands=(*instruction.operands[:at], changed, *instruction.operands[at + 1 :]))


@pytest.mark.parametrize("name", EXAMPLES)
def test_joining_does_not_mend_a_program_whose_tiles_give_wrong_values(name, monkeypatch):
    program, feeds = compiled(name)
    right = outcome(program, feeds)

    def is_right(mutant):
        try:
            return (y := outcome(mutant, feeds)) is not None and np.allclose(y, right, 1e-4, 1e-5)
        except (ValueError, IndexError):  # Its shapes disagree.
            return False

    mutants = [
        edited(program, lambda each, old=old, new=new: [new if each is old else each])
        for old in instructions(program)
        if isinstance(old, Fetch | Compute | Store)
        for new in misreadings(old)
    ]
    survivors = list(filter(is_right, mutants))
    assert len(survivors) < len(mutants) / 2
    never_join(monkeypatch)
    assert all(map(is_right, survivors))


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
