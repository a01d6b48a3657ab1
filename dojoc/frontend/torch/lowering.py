"""Walks a functional ATen graph and builds each node by its rule, or else by its decomposition."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.custom import apply_user_operator, user_operator
from dojoc.frontend.torch.decompose import decompose, mutates
from dojoc.frontend.torch.registry import Call, Context, apply_rule, named_arguments
from dojoc.frontend.torch.rules.complex_numbers import Complex, apply_complex_rule
from dojoc.frontend.torch.specialize import is_symbolic
from dojoc.frontend.torch.storage import Layout, strided
from dojoc.frontend.torch.tensors import ir_dtype, packed, tensors_in, to_numpy
from dojoc.frontend.torch.views import read_storage, read_view, write_view
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.errors import ModelError
from dojort.messages import abridged

_PLACES_SHOWN = 4
_AS_STRIDED = (
    torch.ops.aten.as_strided.default,
    torch.ops.aten.as_strided_copy.default,
    torch.ops.prims.as_strided.default,
)
_DATA_DEPENDENT = "its result depends on the contents of a tensor, but shapes must be known when compiling"


class UnsupportedOpsError(ModelError):
    """Lists every node of a graph that cannot be lowered."""

    def __init__(self, reasons: Mapping[fx.Node, str], dependents: Sequence[fx.Node], advice: str = "") -> None:
        self.reasons = reasons
        self.dependents = dependents  # Nodes that read a result which the IR cannot even represent
        places = defaultdict(list)
        for node, reason in reasons.items():
            places[f"{op_name(node)}: {reason}"].append(layer_name(node))
        lines = [f"  {problem} (at {abridged(names, _PLACES_SHOWN)})" for problem, names in places.items()]
        super().__init__("\n".join(["the model uses operators that are not supported:", *lines, advice]).rstrip())


def op_name(node: fx.Node) -> str:
    is_aten = isinstance(node.target, torch._ops.OpOverload)
    return str(node.target).removesuffix(".default") if is_aten else getattr(node.target, "__name__", str(node.target))


def layer_name(node: fx.Node) -> str:
    """The path of the module that the node came from, or else the node's own name."""
    if "path" in node.meta:
        return node.meta["path"] or node.name
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((path for path, _ in reversed(stack.values())), "")
    # Dynamo spells a path as the expression that reaches it: L['self']._modules['layers'][0].
    path = re.sub(r"\[(?:'([^']*)'|(\d+))\]", lambda found: f".{found[1] or found[2]}", path)
    return re.sub(r"^[LG]\.((self|fn)(\.|$))?", "", path).replace("_modules.", "") or node.name


class _Missing:
    """The result of a refused node, where not even a stand-in can be built."""


@dataclass
class _Walk:
    context: Context
    module: fx.GraphModule
    traced: Mapping[fx.Node, Any]
    expanding: tuple[torch._ops.OpOverload, ...] = ()  # The decompositions that this graph lies within

    def run(self, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
        self.built = dict(zip(self.module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        reasons, dependents = {}, []
        for node in self.module.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            if any(self.built[source] is _Missing for source in node.all_input_nodes):
                dependents.append(node)
                self.built[node] = self._stand_in(node)
                continue
            try:
                self.built[node] = self._build(node) if self.expanding else self._build_named(node)
            except ModelError as error:
                if self.expanding:
                    raise ModelError(f"needs {op_name(node)}: {error}") from error
                reasons[node] = str(error)
                self.built[node] = self._stand_in(node)
        if reasons:
            raise UnsupportedOpsError(reasons, dependents)
        return self.built

    def _stand_in(self, node: fx.Node) -> Any:
        """Zeros, so that the rest of the graph can still be tried."""
        try:
            if self.traced[node] is None or is_symbolic(self.traced[node]):
                return _Missing
            return pytree.tree_map_only(torch.Tensor, self._zeros, self.traced[node])
        except ModelError:
            return _Missing

    def _zeros(self, like: torch.Tensor) -> Tensor | Complex:
        zeros = ops.full(self.context.builder, like.shape, 0, ir_dtype(like.dtype.to_real()))
        return Complex(zeros, zeros) if like.is_complex() else zeros

    def _build_named(self, node: fx.Node) -> Any:
        with self.context.builder.layer(layer_name(node)):
            return self._build(node)

    def _build(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            found = operator.attrgetter(node.target)(self.module)
            if not isinstance(found, torch.Tensor):
                return found
            return unpacked(self.context.builder.constant(to_numpy(packed(found)).copy()), found)
        traced = self.traced[node]
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise ModelError("control flow and other operators with subgraphs have no lowering")
        if is_symbolic(traced) or mutates(node):  # Only such writes are left in a functional graph.
            raise ModelError(_DATA_DEPENDENT)
        if isinstance(traced, int | float):
            return traced
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.built.__getitem__)
        if node.target is operator.getitem:
            result = args[0][args[1]]
        elif node.target in (read_view, write_view):
            result = node.target(*args)
        elif not isinstance(node.target, torch._ops.OpOverload):
            raise ModelError("no lowering")
        else:
            result = self._build_op(node, args, kwargs)
        return self._conform(result, traced) if isinstance(traced, torch.Tensor) else result

    def _build_op(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        op, call, draws = node.target, Call(self.context, self.traced[node]), self.context.draws
        tensors = tensors_in([*args, *kwargs.values()], (Tensor, Complex))
        arguments = named_arguments(op, args, kwargs)
        is_complex = any(x.is_complex() for x in tensors_in(self.traced[n] for n in (node, *node.all_input_nodes)))
        if op in _AS_STRIDED:
            view = strided(self.traced[node.args[0]], *list(arguments.values())[1:])
            result = read_storage(node.args[0], self.traced, self.built, view)
        elif op is torch.ops.aten.as_strided_scatter.default:
            (x, part, *place), base = arguments.values(), self.traced[node.args[0]]
            result = write_view(x, Layout.of(base), strided(base, *place), part)
        elif is_complex:
            result = apply_complex_rule(op, call, arguments)
        elif defined := user_operator(op):
            result = apply_user_operator(defined, arguments, call.traced)
        else:
            result = apply_rule(op, call, arguments)
        if result is NotImplemented:
            if op in self.expanding:
                raise ModelError("no lowering")
            parts = decompose(op, *fx.node.map_arg((node.args, node.kwargs), self.traced.__getitem__))
            traced = {part: part.meta.get("val") for part in parts.graph.nodes}
            result = returned(parts, _Walk(self.context, parts, traced, (*self.expanding, op)).run(tensors))
        literals = self.context.literals
        is_literal = all(isinstance(x, Tensor) and x.value in literals for x in tensors)
        if isinstance(result, Tensor) and is_literal and draws == self.context.draws:
            literals.add(result.value)
        return result

    def _conform(self, result: Any, traced: torch.Tensor) -> Any:
        if isinstance(result, Complex):
            return result.map(lambda part: self._conform(part, traced))
        result = result() if callable(result) else result
        if result.shape != tuple(traced.shape):
            raise ModelError(f"its lowering gives the shape {result.shape}, not {tuple(traced.shape)}")
        return ops.cast(result, ir_dtype(traced.dtype.to_real()))


def lower(
    context: Context, module: fx.GraphModule, traced: Mapping[fx.Node, Any], inputs: Sequence[Any]
) -> dict[fx.Node, Any]:
    """What each node becomes, given a tensor or number for each input and what `trace_values` found."""
    return _Walk(context, module, traced).run(inputs)


def unpacked(built: Tensor, source: torch.Tensor) -> Tensor | Complex:
    """What rules take for `source`, given the value that holds it `packed`."""
    return Complex.unpack(built) if source.is_complex() else built


def returned(module: fx.GraphModule, built: Mapping[fx.Node, Any]) -> Any:
    return fx.node.map_arg(module.graph.output_node().args[0], built.__getitem__)
