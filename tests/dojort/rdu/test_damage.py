"""A `.dojo` file for PCUs and PMUs whose JSON is well-formed but contradicts itself."""

import random

import pytest

import dojort
from dojoc.report.rdu.listing import rdu_listing
from dojort.checked import run_checked
from dojort.errors import DojocError, ProgramError
from dojort.program.consistency import blaming_file
from tests.dojort.edits import edits, read_code, with_value, write_code


@pytest.fixture(scope="module")
def source(tmp_path_factory, pipeline):
    pipeline[0].save(path := tmp_path_factory.mktemp("programs") / "good.dojo")
    return path


@pytest.mark.parametrize(
    ("ending", "value", "words"),
    [
        (("sockets",), 2, "sockets that it lacks"),
        (("feed", "bytes"), -4096, "sends it nothing"),
        (("feed", "source"), 99, "sends it nothing"),
        (("nest", "loops"), [0, 0], "counters"),
        (("addresses",), [], "lacks addresses"),
    ],
)
def test_it_is_refused_as_it_is_opened(source, ending, value, words):
    code = read_code(source)
    keys = next(keys for keys, _ in edits(code) if keys[-len(ending) :] == ending and keys[0] != "machine")
    with pytest.raises(ProgramError, match=f"edited.dojo is damaged.*{words}"):
        dojort.load(write_code(source, with_value(code, keys, value), source.with_name("edited.dojo")))


def test_no_edit_escapes_as_another_error(source, pipeline):
    code, refused = read_code(source), 0
    changes = [each for each in edits(code) if each[0][0] not in ("plan", "machine", "facts")]
    for keys, value in random.Random(0).sample(changes, 80):
        try:
            path = write_code(source, with_value(code, keys, value), source.with_name("edited.dojo"))
            program = dojort.load(path)
            with blaming_file(path):
                run_checked(program.code)
            program.run(pipeline[1]), rdu_listing(program.code, 0, 0)
        except DojocError:
            refused += 1
    assert 40 < refused < 80
