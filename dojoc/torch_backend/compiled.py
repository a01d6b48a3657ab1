"""An ATen graph as a callable that compiles itself once for each set of input shapes."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from dojoc.frontend.torch.lowering import UnsupportedOpsError, op_name
from dojoc.torch_backend import settings
from dojoc.torch_backend.specialized import Specialized

_ADVICE = 'Pass options={"host_fallback": True} to run them on the host, untimed.'


class HostFallbackWarning(UserWarning):
    """Some operators run in PyTorch, so the programs' modelled times leave them out."""


def reads_by_address(module: fx.GraphModule) -> bool:
    """Whether it matters where in their storages its inputs start."""
    return any("as_strided" in op_name(node) for node in module.graph.nodes if node.op == "call_function")


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, weights: frozenset[str], keywords: Mapping[str, Any]) -> None:
        self._module, self._weights, self._keywords = module, weights, keywords
        self._cache: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}

    def run(self, *args: Any) -> Any:
        key = tuple((x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in args)
        if key not in self._cache:
            self._cache[key] = self._compile(args)
        return self._cache[key](args)

    def _compile(self, args: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        options, host_fallback = settings.parse(self._keywords)
        try:
            return Specialized(self._module, args, self._weights, options).run
        except UnsupportedOpsError as error:
            if not host_fallback:
                raise UnsupportedOpsError(error.reasons, error.dependents, _ADVICE) from None
            return partial(_call, self._around({*error.reasons, *error.dependents}))

    def _around(self, refused: set[fx.Node]) -> fx.GraphModule:
        """The graph cut into runs of nodes, which take turns on the machine and on the host."""
        piece_of: dict[fx.Node, int] = {}
        piece = 0  # Odd on the host
        for node in self._module.graph.nodes:
            if node.target is operator.getitem:
                piece_of[node] = piece_of[node.args[0]]
            else:
                piece += (node in refused) != piece % 2
                piece_of[node] = piece
        hosted = (node for node, at in piece_of.items() if at % 2 and node.target is not operator.getitem)
        names = ", ".join(dict.fromkeys(map(op_name, hosted)))
        warnings.warn(f"running on the host, outside the modelled time: {names}", HostFallbackWarning, stacklevel=2)
        whole = split_module(self._module, None, piece_of.__getitem__, keep_original_order=True)
        for node in whole.graph.find_nodes(op="call_module"):
            if int(node.target.removeprefix("submod_")) % 2 == 0:
                compiled = CompiledGraph(whole.get_submodule(node.target), self._weights, self._keywords)
                whole.get_submodule(node.target).forward = compiled.run
        return whole


def _call(module: fx.GraphModule, args: Sequence[Any]) -> Any:
    return module(*args)
