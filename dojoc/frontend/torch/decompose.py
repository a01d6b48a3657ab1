"""PyTorch's own decompositions, traced one operator at a time for those that have no rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from dojoc.frontend.torch.custom import is_custom
from dojoc.frontend.torch.registry import named_arguments
from dojoc.frontend.torch.threads import tracing_alone
from dojort.errors import ModelError
from dojort.kernel.operators import HOW_TO_REGISTER
from dojort.messages import cause


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def decompose(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> GraphModule:
    """`op` as a functional graph of simpler operators, whose inputs are the tensors among the arguments, in order.

    If `op` has `written_arguments`, the graph gives its result and then a list of their new contents.
    """
    leaves, structure = pytree.tree_flatten((args, kwargs))
    return _trace(op, structure, *map(_describe, leaves))


def mutates(node: Node) -> bool:
    """Whether its operator declares that it writes to an argument."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def written_arguments(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The norms do not declare that they write to their running statistics."""
    if not (names := _writable(op)):
        return []
    given = named_arguments(op, args, kwargs)
    if not (op._schema.is_mutable or given.get("training") or given.get("use_input_stats")):
        return []
    return [x for x in pytree.tree_leaves([given[name] for name in names]) if x is not None]


@cache
def _writable(op: torch._ops.OpOverload) -> list[str]:
    hides_writes = op.namespace == "aten" and not ("_functional" in op.name() or "_backward" in op.name())
    return [
        formal.name
        for formal in op._schema.arguments
        if formal.is_write or (hides_writes and formal.name in ("running_mean", "running_var"))
    ]


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _Layout(tuple(leaf.shape), leaf.stride(), leaf.dtype)
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf


@lru_cache(maxsize=1024, typed=True)  # Layers repeat, and tracing takes far longer than lowering.
def _trace(op: torch._ops.OpOverload, structure: pytree.TreeSpec, *leaves: Any) -> GraphModule:
    def arguments(tensors: Iterable[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(tensors)
        args, kwargs = structure.unflatten([next(remaining) if isinstance(x, _Layout) else x for x in leaves])
        return [list(x) if isinstance(x, list) else x for x in args], kwargs  # The lists of a graph refuse changes.

    def run(*tensors: torch.Tensor) -> Any:
        args, kwargs = arguments(tensors)
        return _plain(_definition(op)(*args, **kwargs))

    def run_on_copies(*tensors: torch.Tensor) -> Any:
        written = {id(x) for x in written_arguments(op, *arguments(tensors))}
        args, kwargs = arguments(x.clone() if id(x) in written else x for x in tensors)
        return _plain(op(*args, **kwargs)), written_arguments(op, args, kwargs)

    # With oneDNN on, recurrent layers become one opaque operator.
    with (
        tracing_alone(),
        _disable_current_modes(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.autocast("cpu", enabled=False),
    ):
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype) for x in leaves if isinstance(x, _Layout)]
        writes = bool(written_arguments(op, *arguments(fakes)))
        try:
            with enable_python_dispatcher():
                if writes or any(map(mutates, (module := make_fx(run, tracing_mode="fake")(*fakes)).graph.nodes)):
                    functional = dispatch_functionalize(run_on_copies if writes else run, FunctionalTensorMode())
                    module = make_fx(functional, tracing_mode="fake")(*fakes)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"its decomposition cannot be traced ({cause(error)})") from error
    module.graph.eliminate_dead_code()
    return module


def _plain(result: Any) -> Any:
    """A named tuple would be traced as a call."""
    return tuple(result) if isinstance(result, tuple) else result


def _for_each(op: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    return [op(*(x[at] if isinstance(x, list) else x for x in args), **kwargs) for at in range(len(args[0]))]


def _definition(op: torch._ops.OpOverload) -> Callable[..., Any]:
    """The one that PyTorch itself runs and differentiates, unless that is a native kernel."""
    if op._opname.startswith("_foreach_") and hasattr(torch.ops.aten, op._opname.removeprefix("_foreach_")):
        return partial(_for_each, getattr(torch.ops.aten, op._opname.removeprefix("_foreach_")))
    is_native = op.has_kernel_for_dispatch_key(torch.DispatchKey.CPU)
    if op in decomposition_table and (is_native or not op._can_decompose()):
        return decomposition_table[op]
    if op._can_decompose():
        return op.decompose
    raise ModelError(f"no lowering. {HOW_TO_REGISTER}" if is_custom(op) else "no lowering")
