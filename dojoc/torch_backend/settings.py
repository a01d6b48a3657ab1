"""The `options` of `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from dojoc.ir.graph import Graph
from dojort.errors import OptionError

if TYPE_CHECKING:
    from dojort import Program

# PyTorch supplies the shapes, weights, loss and optimizer here.
_WHOLE_MODEL_ONLY = ("dims", "shapes", "weights", "train", "loss", "lr", "momentum", "weight_decay")


def parse(keywords: Mapping[str, Any]) -> tuple[Callable[[Graph], Program], bool]:
    """The compiler with these options, and whether unsupported operators may run on the host."""
    from dojoc.compiler import compile_graph
    from dojoc.options import Options

    rest = dict(keywords)
    host_fallback = rest.pop("host_fallback", False)
    if not isinstance(host_fallback, bool):
        raise OptionError(f"host_fallback must be True or False, not {host_fallback!r}")
    if rest.pop("mode", "default") != "default":
        raise OptionError("the dojoc backend has no modes: choose with options={...}")
    if misplaced := [name for name in _WHOLE_MODEL_ONLY if name in rest]:
        raise OptionError(f"the option {misplaced[0]!r} applies to dojoc.compile, not to torch.compile")
    options = Options.from_keywords(**rest)
    return partial(compile_graph, options=options), host_fallback
