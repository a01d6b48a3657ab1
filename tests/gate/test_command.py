import json
from pathlib import Path

import pytest

from tests.cli.support import SMALL, dense, dojoc, fields, refusal, saved

CASE = """
[cases.{name}]
model = "model.onnx"
dims = {{ batch = 4 }}
overrides = {{ die.columns = 3, die.rows = 2 {more} }}
"""
CASES, BASELINE = Path("project/gate.toml"), Path("project/gate.baseline.json")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CASES.parent.mkdir()
    saved(dense("batch"), "project/model.onnx")
    write("a")


def write(*names, more="", head=""):
    CASES.write_text(head + "".join(CASE.format(name=name, more=more) for name in names))


def stored():
    return json.loads(BASELINE.read_text())["step_seconds"]


def verdicts(*args, status=0):
    return {name: case["verdict"] for name, case in fields("gate", CASES, *args, status=status)["cases"].items()}


def test_the_baseline_holds_what_compile_gives():
    assert "--update" in refusal("gate", CASES)
    dojoc("gate", CASES, "--update")
    assert stored() == {"a": fields("compile", "project/model.onnx", "--dim", "batch=4", *SMALL)["step_seconds"]}
    assert verdicts() == {"a": "same"}


@pytest.mark.parametrize(
    ("ratio", "head", "verdict", "status"),
    [
        (1.021, "", "slower", 1),
        (1.019, "", "same", 0),
        (0.97, "", "faster", 0),
        (1.04, "tolerance = 0.05", "same", 0),
    ],
)
def test_only_a_step_beyond_the_tolerance_fails(ratio, head, verdict, status):
    write("a", head=head)
    dojoc("gate", CASES, "--update")
    BASELINE.write_text(text := json.dumps({"format": 1, "step_seconds": {"a": stored()["a"] / ratio}}))
    assert verdicts(status=status) == {"a": verdict}
    assert BASELINE.read_text() == text


def test_a_slower_program_fails_until_it_is_accepted():
    dojoc("gate", CASES, "--update")
    write("a", more=', core.clock = "100MHz"')
    assert "'a' is slower" in dojoc("gate", CASES, status=1).stderr
    dojoc("gate", CASES, "--update")
    assert verdicts() == {"a": "same"}


def test_a_new_case_fails_and_an_update_forgets_only_removed_ones():
    write("a", "b")
    dojoc("gate", CASES, "--update")
    write("b", "c")
    assert verdicts(status=1) == {"b": "same", "c": "new"}
    assert verdicts("--update", "--case", "c") == {"c": "new"}
    assert list(stored()) == ["b", "c"]


def test_a_refused_case_fails_keeps_its_baseline_and_stops_no_other():
    write("a", "b")
    dojoc("gate", CASES, "--update")
    before = stored()
    CASES.write_text(CASES.read_text().replace("model.onnx", "gone.onnx", 1))
    assert verdicts(status=1) == {"a": "refused", "b": "same"}
    assert "gone.onnx" in dojoc("gate", CASES, "--update", status=1).stdout
    assert stored() == before


def test_files_as_windows_editors_save_them():
    dojoc("gate", CASES, "--update")
    for path in (CASES, BASELINE):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert verdicts() == {"a": "same"}


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        (CASES, "format = 2", "Upgrade dojoc"),
        (CASES, "[cases]", "at least 1"),
        (CASES, "[cases.a]\nmodel = model.onnx", "line 2"),
        (CASES, '[cases.a]\nmodel = "model.onnx"\ntraget = "sn10"', "did you mean 'target'"),
        (CASES, 'tolerance = 2\n[cases.a]\nmodel = "model.onnx"', "tolerance"),
        (CASES, '[cases.a]\nmodel = "model.onnx"\ntolerance = 0.1', "at the top of the file"),
        (CASES, '[cases.a]\nmodel = "model.onnx"\nops = "ops.py"', "--ops FILE.py"),
        (CASES, '[cases.a]\nmodel = "model.onnx"\nset = { sockets = 2 }', "write `overrides`"),
        (CASES, '[cases.v1.5]\nmodel = "model.onnx"', "needs quotes"),
        (CASES, "[cases.a]\ndims = { batch = 4 }", "cases.a.model"),
        (BASELINE, '{"format": 2}', "Upgrade dojoc"),
        (BASELINE, '{"format": 1, "step_seconds": {"a": NaN}}', "finite"),
        (BASELINE, "<<<<<<< HEAD", "cannot read the baseline"),
    ],
)
def test_a_bad_file_is_refused_and_left_alone(path, text, cause):
    path.write_text(text)
    assert cause in refusal("gate", CASES, "--update")
    assert path.read_text() == text


def test_an_unknown_case_is_wrong_usage():
    assert "no case 'z'" in refusal("gate", CASES, "--case", "z", status=2)


@pytest.mark.parametrize(
    ("helper", "imports"),
    [
        ("sizes.py", "from sizes import WIDTH"),
        ("parts/sizes.py", "from parts.sizes import WIDTH"),
        (
            "lib/sizes.py",
            "import os, sys; sys.path.append(os.path.dirname(__file__) + '/lib'); from sizes import WIDTH",
        ),
    ],
)
def test_a_case_sees_nothing_of_a_model_in_another_folder(helper, imports):
    torch = pytest.importorskip("torch")
    for width in (3, 5):
        path = Path(f"project/v{width}", helper)
        path.parent.mkdir(parents=True)
        path.write_text(f"WIDTH = {width}; print('imported', WIDTH)")
        Path(f"project/v{width}/net.py").write_text(
            f"import torch; {imports}\n"
            "def build():\n"
            "    found = torch.get_default_dtype()\n"
            "    torch.set_default_dtype(torch.float64)\n"
            "    raise ValueError(f'{WIDTH} {found}')\n"  # Tells what it saw, and spares the compile
        )
    CASES.write_text("".join(f'[cases.{n}]\nmodel = "v{w}/net.py:build"\n' for n, w in zip("abc", (3, 5, 3))))
    result = dojoc("gate", CASES, "--update", "--json", status=1)
    seen = [case["error"].rpartition(": ")[2] for case in json.loads(result.stdout)["cases"].values()]
    assert seen == ["3 torch.float32", "5 torch.float32", "3 torch.float32"]
    assert result.stderr.count("imported 3") == 1
    assert torch.get_default_dtype() == torch.float32
