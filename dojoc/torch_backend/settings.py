"""The `options` of `torch.compile`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dojoc.options import OPTIMIZER_SETTINGS, Options
from dojort.errors import OptionError

# PyTorch supplies the shapes, weights, loss and optimizer here.
_WHOLE_MODEL_ONLY: tuple[str, ...] = ("dims", "shapes", "constants", "weights", "expert_load")
_WHOLE_MODEL_ONLY += ("train", "loss", "class_axis", "max_grad_norm", *OPTIMIZER_SETTINGS)


def parse(keywords: Mapping[str, Any]) -> tuple[Options, bool]:
    """The compile options, and whether unsupported operators may run on the host."""
    rest = dict(keywords)
    host_fallback = rest.pop("host_fallback", False)
    if not isinstance(host_fallback, bool):
        raise OptionError(f"host_fallback must be True or False, not {host_fallback!r}")
    if rest.pop("mode", "default") != "default":
        raise OptionError("the dojoc backend has no modes: choose with options={...}")
    given = (name for name in _WHOLE_MODEL_ONLY if rest.get(name) is not None)
    if misplaced := [name for name in given if rest[name] != Options.model_fields[name].default]:
        raise OptionError(f"the option {misplaced[0]!r} applies to dojoc.compile, not to torch.compile")
    return Options.from_keywords(**rest), host_fallback
