"""Prints pip constraints that hold each dependency to the oldest release that pyproject.toml admits."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
extras = [each for name, group in project["optional-dependencies"].items() if name != "dev" for each in group]
for requirement in [*project["dependencies"], *extras]:
    floor = re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement)
    if not floor:
        raise SystemExit(f"{requirement} needs a floor in pyproject.toml")
    print(f"{floor[1]}=={floor[2]}")
