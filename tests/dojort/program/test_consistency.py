"""A `.dojo` file whose JSON is well-formed but contradicts itself."""

import random

import numpy as np
import pytest

import dojoc
import dojort
from dojoc.report.mesh.listing import listing
from dojort.errors import DojocError, ProgramError
from tests.dojort.edits import edits, read_code, with_value, write_code
from tests.frontend.onnx.models import normal, parse
from tests.machines import small

FEEDS = {"i": np.ones((5, 9), int)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    text = "g (int64[5, 9] i) => (y) { e = Gather(table, i)  h = MatMul(e, w)  y = Softmax(h) }"
    path = tmp_path_factory.mktemp("programs") / "good.dojo"
    dojoc.compile(parse(text, table=normal(11, 16), w=normal(16, 20)), overrides=small(2, 2, core__sram=2048)).save(
        path
    )
    return path


def edited(source, ending, value):
    """With the first field whose keys end so set to `value`."""
    code = read_code(source)
    keys = next((keys for keys, _ in edits(code) if keys[-len(ending) :] == ending), ending)
    return write_code(source, with_value(code, keys, value), source.with_name("edited.dojo"))


@pytest.mark.parametrize(
    ("ending", "value", "words"),
    [
        (("stages",), [], "stages lack regions"),
        (("microbatches",), 10**9, "1000000000 micro-batches"),
        (("y",), 7, "does not lie within"),
        (("table", 0), [9, 9], "live cores"),
        (("schedule", 0, 0), 4, "runs section 4"),
        (("outputs", "y", "shape"), [5], r"'y' has the shape \(5,\)"),
        (("state_dict",), {"w": "absent"}, "no array holds 'w'"),
        (("images",), {}, "does not hold the 0 arrays"),
        (("trips",), 10**12, "1000000000000 trips"),
        (("origin",), 99, "unknown layer"),
        (("fn",), "exec", "layer '.*', there is no function 'exec'"),
        (("args", 0), 99, "names a step"),
        (("result", "buffer", "address"), 2048, "0x800 lies outside the SRAM"),
        (("split", "tile", 0), 10**9, "cannot be cut"),
        (("split", "sizes", 0), 10**9, "tiles cover"),
        (("axes", 0, "count"), 10**6, "do not fit the mesh"),
        (("dims",), [7], "index each"),
        (("machine", "core", "clock"), 0, "machine.core.clock"),
    ],
)
def test_the_contradiction_is_named_on_loading(source, ending, value, words):
    with pytest.raises(ProgramError, match=f"edited.dojo is damaged.*{words}"):
        dojort.load(edited(source, ending, value))


def test_one_that_shows_only_in_a_run_is_blamed_on_the_file(source):
    program = dojort.load(edited(source, ("body", 1, "value"), 10**30))  # A constant that no integer type holds
    with pytest.raises(ProgramError, match=r"edited\.dojo is damaged: its instructions do not fit"):
        program.run(FEEDS)


def test_no_edit_escapes_as_another_error(source):
    code, refused = read_code(source), 0
    for keys, value in random.Random(0).sample([each for each in edits(code) if each[0][0] != "plan"], 80):
        try:
            program = dojort.load(write_code(source, with_value(code, keys, value), source.with_name("edited.dojo")))
            program.summary(), listing(program.code, 0, 0), program.run(FEEDS)
        except DojocError:
            refused += 1
    assert 40 < refused < 80
