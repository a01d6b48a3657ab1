"""Model files and external data as users really have them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from dojoc.frontend.onnx import import_onnx
from dojort.errors import ModelError
from tests.frontend.onnx.models import normal, parse, run

FEEDS = {"x": normal(2, 8)}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def save(model, path):
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "model").mkdir()
    text = "g (float[2, 8] x) => (y) { v = Gather(w, rows) y = MatMul(x, v) }"
    return save(parse(text, w=normal(8, 8), rows=np.arange(8)), tmp_path / "model/m.onnx")


def assert_runs(path):
    np.testing.assert_allclose(run(path, FEEDS)[0], FEEDS["x"] @ normal(8, 8), 1e-5, 1e-6)


def test_external_data_is_read_after_a_change_of_folder(saved, monkeypatch):
    assert_runs(saved)
    monkeypatch.chdir(saved.parent)
    graph = import_onnx("m.onnx")
    monkeypatch.chdir(saved.parent.parent)
    np.testing.assert_array_equal(graph.constants[0].read(), normal(8, 8))


def test_packed_external_data(tmp_path):
    weights = np.array([-8, 7, 1], ml_dtypes.int4)
    path = save(parse("g () => (y) { y = Cast <to = 1> (w) }", 21, w=weights), tmp_path / "m.onnx")
    assert run(path, {})[0].tolist() == [-8, 7, 1]


def test_a_download_cache_of_links(saved, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(saved.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blobs/{number}"))
    assert_runs(saved)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "is truncated"),
        (lambda path: path.write_bytes(POINTER), "Git LFS pointer"),
    ],
)
def test_bad_external_data_matters_only_when_read(saved, damage, message):
    damage(saved.with_name("m.data"))
    assert import_onnx(saved).flops == 2 * 2 * 8 * 8
    with pytest.raises(ModelError, match=f"m.data.*{message}"):
        run(saved, FEEDS)


@pytest.mark.parametrize("linked", [False, True])
def test_data_outside_the_folder_is_refused(saved, tmp_path, linked):
    moved = saved.with_name("m.data").rename(tmp_path / "m.data")
    if linked:
        saved.with_name("m.data").symlink_to(moved)
    else:
        model = onnx.load(saved, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = "../m.data"
        saved.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        run(saved, FEEDS)


def test_a_proto_without_its_external_data(saved):
    with pytest.raises(ModelError, match="pass the model's path"):
        run(onnx.load(saved, load_external_data=False), FEEDS)


@pytest.mark.parametrize(
    ("data", "message"), [(b"", "is empty"), (POINTER, "Git LFS pointer"), (b"<html>", "not an ONNX model")]
)
def test_files_that_are_no_model(saved, data, message):
    saved.write_bytes(data)
    with pytest.raises(ModelError, match=f"m.onnx.*{message}"):
        import_onnx(saved)


def test_every_truncation_is_refused(tmp_path):
    model = parse("g (float[2] x) => (y) { y = Add(x, w) }", w=normal(2))
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(1, len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            import_onnx(tmp_path / "m.onnx")


def test_a_missing_file(tmp_path):
    with pytest.raises(ModelError, match=r"cannot read .*absent\.onnx"):
        import_onnx(tmp_path / "absent.onnx")
