"""What a MODEL names, as far as that can be told without loading any framework."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from dojort.errors import ModelError

HUB_PREFIX = "hf:"
_REPOSITORY = re.compile(r"https?://[^/]+/([\w.-]+/[\w.-]+).*|(\w[\w.-]*/[\w.-]+)")  # In a page's address, or alone


def is_hugging_face(model: Any) -> bool:
    """`hf:ORG/NAME`, a folder or a config file."""
    if not isinstance(model, str | os.PathLike):
        return False
    name = os.fspath(model)
    return name.startswith(HUB_PREFIX) or name.lower().endswith(".json") or os.path.isdir(os.path.expanduser(name))


def refuse_unprefixed_repository(model: Any) -> None:
    """Without its prefix, a repository would be reported as a missing file."""
    if not isinstance(model, str) or model.lower().endswith((".onnx", ".pt2", ".py", ".json")):
        return
    if (found := _REPOSITORY.fullmatch(model)) and not os.path.exists(model.partition("/")[0]):
        repository = HUB_PREFIX + (found[1] or found[2])
        raise ModelError(f"{model}: no such file. For a model on the Hugging Face Hub, write {repository}")


def model_file(model: str) -> Path:
    """MODEL without its `:FUNCTION`."""
    return Path(re.sub(r"(?<=\.py):\w*$", "", model))


def model_stem(model: str) -> str:
    """What files that are made from it are named after. A dot in a repository's or a folder's name is no suffix."""
    if model.startswith(HUB_PREFIX):
        return model.removeprefix(HUB_PREFIX).partition("@")[0].rstrip("/").rpartition("/")[2]
    path = Path(os.path.abspath(model_file(model).expanduser()))
    return path.name if path.is_dir() else path.parent.name if path.name == "config.json" else path.stem
