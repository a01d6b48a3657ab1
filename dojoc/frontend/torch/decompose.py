"""PyTorch's own decompositions, traced one operator at a time for those that have no rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.custom import is_custom
from dojoc.frontend.torch.tensors import cause
from dojort.errors import ModelError
from dojort.kernel.operators import HOW_TO_REGISTER


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def decompose(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> GraphModule:
    """`op` as a functional graph of simpler operators, whose inputs are the tensors among the arguments, in order."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    return _trace(op, structure, *map(_describe, leaves))


def mutates(node: Node) -> bool:
    """Whether its operator declares that it writes to an argument."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _Layout(tuple(leaf.shape), leaf.stride(), leaf.dtype)
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf


@lru_cache(maxsize=1024, typed=True)  # Layers repeat, and tracing takes far longer than lowering.
def _trace(op: torch._ops.OpOverload, structure: pytree.TreeSpec, *leaves: Any) -> GraphModule:
    definition = _definition(op)

    def run(*tensors: torch.Tensor) -> Any:
        remaining = iter(tensors)
        args, kwargs = structure.unflatten([next(remaining) if isinstance(x, _Layout) else x for x in leaves])
        args = [list(x) if isinstance(x, list) else x for x in args]  # Those of a graph refuse changes.
        result = definition(*args, **kwargs)
        return tuple(result) if isinstance(result, tuple) else result  # A named tuple would be traced as a call.

    # With oneDNN on, recurrent layers become one opaque operator.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), torch.autocast("cpu", enabled=False):
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype) for x in leaves if isinstance(x, _Layout)]
        try:
            with enable_python_dispatcher():
                module = make_fx(run, tracing_mode="fake")(*fakes)
                if any(map(mutates, module.graph.nodes)):
                    module = make_fx(dispatch_functionalize(run, FunctionalTensorMode()), tracing_mode="fake")(*fakes)
        except Exception as error:
            raise ModelError(f"its decomposition cannot be traced ({cause(error)})") from error
    module.graph.eliminate_dead_code()
    return module


def _definition(op: torch._ops.OpOverload) -> Callable[..., Any]:
    """The one that PyTorch itself runs and differentiates, unless that is a native kernel."""
    is_native = op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
    if op in decomposition_table and (is_native or not op._can_decompose()):
        return decomposition_table[op]
    if op._can_decompose():
        return op.decompose
    raise ModelError(f"no lowering. {HOW_TO_REGISTER}" if is_custom(op) else "no lowering")
