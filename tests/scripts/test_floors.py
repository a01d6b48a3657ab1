"""What pyproject.toml admits. `scripts/test --floors` runs every test at the oldest of it."""

import re
import runpy
import tomllib
from importlib.metadata import packages_distributions, version

import ml_dtypes
import numpy as np
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.frontend.onnx.models import parse, run
from tests.paths import ROOT

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]


def test_each_dependency_has_a_floor_that_is_met(capsys):
    runpy.run_path(str(ROOT / "scripts/floors.py"))
    floors = dict(line.split("==") for line in capsys.readouterr().out.split())
    for name in (Requirement(each).name for each in DEPENDENCIES):
        assert Version(version(name)) >= Version(floors[name])
    assert "torch" in floors and "pytest" not in floors


def test_each_dependency_is_imported():
    text = "\n".join(file.read_text("utf-8") for top in ("dojoc", "runtime") for file in (ROOT / top).rglob("*.py"))
    providers = packages_distributions()
    modules = set(re.findall(r"^\s*(?:from|import) (\w+)", text, re.MULTILINE))
    imported = {canonicalize_name(name) for module in modules for name in providers.get(module, ())}
    assert {canonicalize_name(Requirement(each).name) for each in DEPENDENCIES} <= imported


def test_bfloat16_weights_are_read_as_floats():
    model = parse("g () => (y) { y = Cast <to = 1> (w) }", w=np.array([1.5, -2], ml_dtypes.bfloat16))
    assert run(model, {})[0].tolist() == [1.5, -2]
