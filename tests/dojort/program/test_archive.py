import numpy as np
import pytest

import dojoc
import dojort
from dojort.errors import ProgramError
from dojort.program import archive
from tests.cli.support import dense
from tests.frontend.onnx.models import parse

FEEDS = {"x": np.ones((4, 6), np.float32)}


@pytest.fixture(scope="module")
def program():
    return dojoc.compile(dense(), overrides={"die.columns": 2, "die.rows": 2})


@pytest.fixture
def path(program, tmp_path):
    program.save(tmp_path / "p.dojo")
    return tmp_path / "p.dojo"


def test_round_trip(program, path):
    loaded, before = dojort.load(path), path.read_bytes()
    assert loaded.summary()["step_seconds"] == program.summary()["step_seconds"]
    loaded.save(path)
    assert path.read_bytes() == before
    assert np.array_equal(loaded.run(FEEDS)["y"], program.run(FEEDS)["y"])


@pytest.mark.parametrize("number", [-np.inf, np.inf, np.nan])
def test_numbers_that_json_lacks_survive(number, tmp_path):
    """As the fill of a fetch, which pooling needs, and as a constant in a body."""
    text = "g (float[3] x) => (float[5] y, float[3] z) { y = Pad(x, widths, number)  z = Mul(x, number) }"
    dojoc.compile(parse(text, widths=np.array([1, 1]), number=np.float32(number))).save(tmp_path / "p.dojo")
    y, z = dojort.load(tmp_path / "p.dojo").run({"x": np.float32([1, 2, 3])}).values()
    np.testing.assert_array_equal(y, [number, 1, 2, 3, number])
    np.testing.assert_array_equal(z, [number] * 3)


def test_every_truncation_is_refused(path):
    data = path.read_bytes()
    for length in range(1, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(ProgramError, match=r"p\.dojo is damaged"):
            dojort.load(path)


def test_no_flipped_bit_changes_a_result(program, path):
    data, expected, refused = path.read_bytes(), program.run(FEEDS)["y"], 0
    for at in range(len(data)):
        damaged = path.with_name(f"{at}.dojo")
        damaged.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            assert np.array_equal(dojort.load(damaged).run(FEEDS)["y"], expected)
        except ProgramError:
            refused += 1
    assert refused > 0.95 * len(data)


def test_a_file_that_is_written_to_after_loading_is_refused(program, path):
    replaced, expected = dojort.load(path), program.run(FEEDS)["y"]
    program.save(path)  # A new file under the old name
    overwritten = dojort.load(path)
    assert np.array_equal(overwritten.run(FEEDS)["y"], expected)
    path.write_bytes(b"shorter")
    assert np.array_equal(replaced.run(FEEDS)["y"], expected)
    for use in (lambda: overwritten.run(FEEDS), lambda: overwritten.save(path.with_name("copy.dojo"))):
        with pytest.raises(ProgramError, match="written to since it was loaded"):
            use()


def test_arrays_of_mixed_widths_are_aligned_in_the_file(tmp_path):
    text = "g (float[3] x) => (float[3] y) { a = Where(mask, x, other)  y = Mul(a, scale) }"
    weights = {"mask": np.array([True, False, True]), "other": np.float32([4, 5, 6]), "scale": np.float32([1, 2, 3])}
    dojoc.compile(parse(text, **weights)).save(tmp_path / "p.dojo")
    loaded = dojort.load(tmp_path / "p.dojo")
    assert {array.itemsize for array in loaded._arrays.values()} == {1, 4}
    assert all(array.flags.aligned for array in loaded._arrays.values())
    np.testing.assert_array_equal(loaded.run({"x": np.float32([1, 1, 1])})["y"], [1, 10, 3])


def test_a_newer_format_asks_for_an_upgrade(program, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", archive.VERSION + 1)
        program.save(path)
    with pytest.raises(ProgramError, match="Upgrade dojoc"):
        dojort.load(path)


def test_what_is_not_a_program(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    for wrong, words in [
        (path, "git lfs pull"),
        (path.parent, "directory"),
        (path.with_name("absent"), "No such file"),
        (0, "not the path of a file"),
    ]:
        with pytest.raises(ProgramError, match=words):
            dojort.load(wrong)
