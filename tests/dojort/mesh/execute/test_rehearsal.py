"""A program that lacks a transfer or a wait gets no time, though it has no values to show the fault."""

from dataclasses import replace
from itertools import product

import pytest

import dojoc
import dojort
from dojort.errors import ProgramError
from dojort.mesh.execute.memory import Memory
from dojort.mesh.execute.rehearsal import rehearse
from dojort.mesh.instructions import Fetch, Loop, Repeat, Store, Wait
from dojort.mesh.program import MeshProgram
from dojort.rdu.code import Store as RduStore
from dojort.rdu.program import RduProgram
from tests.dojort.programs import EXAMPLES, ONE_STAGE, compiled, edited, instructions
from tests.frontend.onnx.models import parse
from tests.mesh.codegen.test_repeats import stack
from tests.paths import VERSION_1
from tests.rdu.support import residual_mlp, small

PIPELINE = VERSION_1 / "step.dojo"


def without(program, is_deleted):
    return MeshProgram(edited(program, lambda each: [] if is_deleted(each) else [each]).code, None)


def is_timed(program):
    try:
        return program.summary()["step_seconds"] > 0
    except ProgramError:
        return False


@pytest.mark.parametrize("kind", [Wait, Fetch, Store])
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_program_without_any_of_a_kind_is_refused_once_it_is_loaded(name, kind, tmp_path):
    without(compiled(name)[0], lambda each: isinstance(each, kind)).save(tmp_path / "broken.dojo")
    with pytest.raises(ProgramError):
        dojort.load(tmp_path / "broken.dojo").summary()


@pytest.mark.parametrize("name", EXAMPLES)
def test_one_missing_transfer_is_noticed(name):
    program = compiled(name)[0]
    transfers = [each for each in instructions(program) if isinstance(each, Fetch | Store)]
    assert is_timed(without(program, lambda each: False))
    assert [gone for gone in transfers if is_timed(without(program, lambda each, gone=gone: each is gone))] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_one_missing_wait_is_noticed_whenever_the_executor_notices_it(name):
    program, feeds = compiled(name)
    for gone in (each for each in instructions(program) if isinstance(each, Wait)):
        if is_timed(without(program, lambda each, gone=gone: each is gone)):
            edited(program, lambda each, gone=gone: [] if each is gone else [each]).run(feeds)


@pytest.mark.parametrize("number", [0, 1])
def test_every_stage_and_section_of_a_pipeline_is_followed(number):
    code = dojort.load(PIPELINE).code
    stage = code.stages[number]
    broken = 0
    for at, section in enumerate(stage.sections):
        if (kept := tuple(each for each in section if not isinstance(each, Wait))) != section:
            changed = replace(stage, sections=(*stage.sections[:at], kept, *stage.sections[at + 1 :]))
            stages = tuple(changed if each is stage else each for each in code.stages)
            assert not is_timed(MeshProgram(replace(code, stages=stages), None))
            broken += 1
    assert broken >= 2


def test_a_missing_fetch_is_noticed_where_the_layer_before_left_a_tensor_of_its_shape():
    program = compiled("attention")[0]
    fetch = next(each for each in program.code.stages[0].instructions if isinstance(each, Fetch))
    wait = next(each for each in instructions(program) if isinstance(each, Wait) and each.tag == fetch.tag)
    for again, is_whole in [([replace(fetch, tag=999)], True), ([], False)]:
        twice = edited(program, lambda each, again=again: [each, *again, Wait(999)] if each is wait else [each])
        assert is_timed(twice) == is_whole


def test_a_long_loop_is_not_walked(monkeypatch):
    model = parse("g (float[268435456] x) => (y) { y = Neg(x) }")
    overrides = {"die.columns": 1, "die.rows": 1, "core.sram": 4096}
    program = dojoc.compile(model, overrides=overrides, weights=False, **ONE_STAGE)
    assert max(each.trips for each in instructions(program) if isinstance(each, Loop)) > 100_000
    writes, write = [], Memory.write
    monkeypatch.setattr(Memory, "write", lambda *arguments: writes.append(1) or write(*arguments))
    rehearse(program.code)
    assert 0 < len(writes) < 50


@pytest.mark.parametrize("options", [{}, {"train": "sgd", "loss": "mse"}])
def test_a_repeat_that_lacks_its_waits_or_its_fetches_is_refused(options):
    code = stack(20, **options)[0].code
    (stage,), broken = code.stages, 0
    (section,) = stage.sections
    assert is_timed(MeshProgram(code, None))
    for (at, repeat), kind in product(enumerate(section), (Wait, Fetch)):
        if isinstance(repeat, Repeat) and any(isinstance(each, kind) for each in repeat.body):
            lacking = replace(repeat, body=tuple(each for each in repeat.body if not isinstance(each, kind)))
            changed = replace(stage, sections=((*section[:at], lacking, *section[at + 1 :]),))
            flat = replace(changed, sections=changed.unrolled)  # A later wait may cover the stores of all turns.
            rolled, unrolled = (is_timed(MeshProgram(replace(code, stages=(each,)), None)) for each in (changed, flat))
            assert rolled == unrolled and not (rolled and kind is Fetch)
            broken += not rolled
    assert broken


def test_an_rdu_program_without_one_of_its_sections_is_refused():
    code = dojoc.compile(residual_mlp(layers=1)[0], mapping="temporal", strategy="greedy", **small()).code
    assert len(code.sections) > 2 and is_timed(RduProgram(code, None))
    for at in range(len(code.sections) - 1):  # The last one's result lies over a tensor of the same shape and type.
        assert not is_timed(RduProgram(replace(code, schedule=code.sections[:at] + code.sections[at + 1 :]), None))


def test_an_rdu_program_without_its_last_store_is_refused():
    program = dojoc.compile(residual_mlp(layers=1)[0], mapping="spatial", strategy="greedy", **small())
    (configuration,) = program.code.configurations
    assert isinstance(configuration.nodes[-1], RduStore)
    shorter = replace(configuration, nodes=configuration.nodes[:-1])
    assert not is_timed(RduProgram(replace(program.code, configurations=(shorter,)), None))
