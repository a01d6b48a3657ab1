"""Traces `forward` by noting each operator that it calls, in a small part of the time that `torch.export` takes.

All of the model's Python runs, in every layer. Autograd does not, which leaves operators such as `linear` whole. So a
model that deals with autograd, with autocast or with a tensor's values cannot be followed, and is left to export.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx
from torch._guards import TracingContext, tracing
from torch._higher_order_ops import utils
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from dojoc.frontend.torch.custom import is_custom
from dojoc.frontend.torch.fakes import CPU, Fakes
from dojoc.frontend.torch.gradients import inference_as_grad_mode
from dojoc.frontend.torch.storage import Layout
from dojoc.frontend.torch.tensors import tensors_in
from dojoc.frontend.torch.threads import patching
from dojoc.frontend.torch.trace import Trace, add_call
from dojort.errors import ModelError
from dojort.messages import cause

aten, Tensor = torch.ops.aten, torch.Tensor
_NUMBERS = (type(None), bool, int, float, str)
_ATTRIBUTES = (*_NUMBERS, complex, torch.dtype, torch.layout, torch.memory_format)
_UNFOLLOWED_CALLS = {
    *(Tensor.backward, Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad),
    *(Tensor.requires_grad_, Tensor.requires_grad.__set__, Tensor.grad.__get__, Tensor.grad.__set__),
    *(torch.autograd.grad, torch.autograd.backward, Tensor.data.__set__, Tensor._base.__get__, Tensor._is_view),
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.apply_),
}
_AUTOGRAD_QUESTIONS = {each.__get__ for each in (Tensor.requires_grad, Tensor.grad_fn, Tensor.is_leaf, Tensor._version)}
_UNFOLLOWED_OPS = (aten._make_dual, aten._unpack_dual, aten.set_, aten.set_data)


class UnfollowedError(Exception):
    """The model does something that only `torch.export` can follow, or can refuse in the right words."""


def record(module: torch.nn.Module, inputs: tuple[Any, ...], fakes: Fakes, for_training: bool) -> Trace:
    recorder, inputs = _Recorder(module, fakes, for_training), pytree.tree_map_only(Tensor, Tensor.detach, inputs)
    with fakes.active(), recorder.standing_in():
        arguments = pytree.tree_map(recorder.input, inputs)
        try:
            with recorder.listening():
                result = module(*arguments)
        except ModelError:
            recorder.require_followed()
            raise
        except Exception as error:
            recorder.give_up(cause(error))
        recorder.require_followed()
        return recorder.finish(result)


def recorded_node(x: torch.Tensor) -> fx.Node | None:
    return vars(x).get("recorded_node")


class _Recorder(TorchDispatchMode):
    def __init__(self, module: torch.nn.Module, fakes: Fakes, for_training: bool) -> None:
        super().__init__()
        self._fakes, self._for_training = fakes, for_training
        self._graph = fx.Graph()
        self._held: dict[fx.Node, str] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._stand_ins: dict[int, torch.Tensor] = {}  # By the id of a real tensor
        self._owners: dict[torch.UntypedStorage, torch.Tensor] = {}  # The stand-in that has each
        self._attributes: dict[int, str] = {}  # The names of tensors that are neither parameters nor buffers
        self._parts = list(module.named_modules(remove_duplicate=False))
        self._path = ""
        self._literals = 0
        self._reason: str | None = None

    def note_unfollowed(self, reason: str) -> None:
        """The next operator ends the trace."""
        self._reason = self._reason or reason

    def give_up(self, reason: str) -> NoReturn:
        self.note_unfollowed(reason)  # The model might catch the error.
        raise UnfollowedError(self._reason)

    def require_followed(self) -> None:
        if self._reason:
            self.give_up(self._reason)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """The module has fake tensors for its parameters and buffers."""
        slots = []
        for path, part in self._parts:
            prefix = f"{path}." if path else ""
            for table in (part._parameters, part._buffers):
                slots += [(table, key, prefix + key, x) for key, x in table.items() if x is not None]
            for key, x in vars(part).items():
                if type(x) is Tensor:
                    self._attributes.setdefault(id(x), prefix + key)
        try:
            for table, key, name, x in slots:
                table[key] = self._stand_in(x, name)
            yield
        finally:
            for table, key, _, x in slots:
                table[key] = x
            for _, part in self._parts:
                if isinstance(part, torch.nn.RNNBase):
                    part._update_flat_weights()

    def input(self, x: Any) -> Any:
        node = self._graph.placeholder("input")
        if isinstance(x, Tensor):
            x = self._placeholder(node, x)
        elif type(x) not in _NUMBERS:
            self.give_up(f"an input is a {type(x).__name__}")
        return x

    @contextmanager
    def listening(self) -> Iterator[None]:
        paths, names = {id(part): path for path, part in self._parts}, Counter(id(part) for _, part in self._parts)
        call = torch.nn.Module.__call__

        def call_layer(part: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if names[id(part)] > 1:  # Export sees by which of them it was reached.
                self.give_up(f"the layer {paths[id(part)]} has several names")
            outer, self._path = self._path, paths.get(id(part), self._path)
            try:
                return call(part, *args, **kwargs)
            finally:
                self._path = outer

        with (
            mock.patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True),
            # Dynamo must not start: it would leave every function that it met here uncompiled from then on.
            tracing(TracingContext(None)),
            patching(utils, "_set_compilation_env", lambda: self.give_up("an operator with subgraphs, such as cond")),
            patching(torch.nn.Module, "__call__", call_layer),
            # Every `autograd.Function.apply` calls it, even one that was looked up earlier.
            patching(torch._functorch.utils, "unwrap_dead_wrappers", lambda _: self.give_up("an autograd.Function")),
            inference_as_grad_mode(),
            torch.enable_grad(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            self,
            _Calls(self),
        ):
            yield

    def finish(self, result: Any) -> Trace:
        leaves, structure = pytree.tree_flatten(result)
        self._graph.output(self._nodes(self._arguments(leaves)))
        holder = torch.nn.Module()
        holder.graph = self._graph
        return Trace(holder, self._held, self._tensors, structure, list(range(len(leaves))))

    def __torch_dispatch__(self, op: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return CPU
        try:
            return self._call(aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op, args, kwargs or {})
        except Exception as error:
            self.give_up(cause(error))

    def _call(self, op: OpOverload, given: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        self.require_followed()
        if _is_unfollowed(op, self._for_training):
            self.give_up(f"forward calls {op}")
        args, kwargs = self._arguments(given), dict(zip(keywords, self._arguments(keywords.values())))
        nodes = self._nodes(args), dict(zip(kwargs, self._nodes(kwargs.values())))
        result = self._fakes.call(op, args, kwargs)
        if op._schema.is_mutable:
            self._note_writes(op, args, kwargs)
        node = add_call(self._graph, _name(op), op, *nodes)
        node.meta = meta = {"path": self._path, "has_gradients": torch.is_grad_enabled()}
        if not isinstance(result, tuple | list):
            self._bind(result, node)
            return result
        for at, x in enumerate(result):
            part = add_call(self._graph, "getitem", operator.getitem, (node, at), {})
            part.meta = meta
            self._bind(x, part)
        return result if len(op._schema.returns) == 1 else tuple(result)

    def _note_writes(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """What autograd would check and count."""
        formals = [(at, formal.name) for at, formal in enumerate(op._schema.arguments) if formal.is_write]
        for x in tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in formals):
            if any(length > 1 and not stride for length, stride in zip(x.shape, x.stride())):
                self.give_up(f"forward calls {op} on a broadcast tensor")
            if (owner := self._owners.get(x.untyped_storage())) is not None:
                if owner.requires_grad or (owner is x and torch.Tag.inplace_view in op.tags):
                    self.give_up(f"forward changes a weight or an input with {op}")
                torch.autograd.graph.increment_version(owner)

    def _bind(self, x: Any, node: fx.Node) -> None:
        if x is not None:
            self._require_plain(x, (FakeTensor,))
            vars(x).setdefault("recorded_node", node)

    def _arguments(self, values: Any) -> list[Any]:
        """The values, with fake tensors in place of real ones."""
        found = []
        for x in values:
            if isinstance(x, Tensor):
                x = x if type(x) is FakeTensor else self._stand_in(x)
            elif isinstance(x, list | tuple):
                x = self._arguments(x)
            elif isinstance(x, torch.device) and x.type in ("cpu", "meta"):
                x = CPU
            elif not isinstance(x, _ATTRIBUTES):
                self.give_up(f"an operator is given a {type(x).__name__}")
            found.append(x)
        return found

    def _nodes(self, values: Any) -> list[Any]:
        found = []
        for x in values:
            if isinstance(x, Tensor):
                if (x := recorded_node(x)) is None or x.graph is not self._graph:
                    self.give_up("forward uses a tensor of another trace")
            elif isinstance(x, list):
                x = self._nodes(x)
            found.append(x)
        return found

    def _stand_in(self, real: torch.Tensor, name: str | None = None) -> torch.Tensor:
        if id(real) not in self._stand_ins:
            if not (name := name or self._attributes.get(id(real))):
                name, self._literals = f"lifted_tensor_{self._literals}", self._literals + 1
            node = self._graph.placeholder("held")
            self._held[node], self._tensors[name] = name, real
            self._stand_ins[id(real)] = self._placeholder(node, real)
        return self._stand_ins[id(real)]

    def _placeholder(self, node: fx.Node, real: torch.Tensor) -> torch.Tensor:
        self._require_plain(real, (Tensor, torch.nn.Parameter))
        if real.grad_fn or real.device.type not in ("cpu", "meta"):
            self.give_up("a tensor is on another device, or was computed with gradients")
        layout = Layout.of(real)
        fake = self._fakes.new(layout, requires_grad=real.requires_grad)
        fake.recorded_node, fake._is_param = node, isinstance(real, torch.nn.Parameter)
        node.meta["val"], self._owners[fake.untyped_storage()] = self._fakes.sample(layout), fake
        return fake

    def _require_plain(self, x: Any, kinds: tuple[type, ...]) -> None:
        if type(x) not in kinds or x.layout != torch.strided or x.is_conj() or x.is_neg() or x.is_quantized:
            self.give_up(f"a {type(x).__name__} is not a plain dense tensor")


class _Calls(TorchFunctionMode):
    """Sees what a model does with tensors, where no operator would tell."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _UNFOLLOWED_CALLS or (function in _AUTOGRAD_QUESTIONS and _is_computed(args[0])):
            self._recorder.give_up(f"forward uses {torch.overrides.resolve_name(function)}")
        if torch.is_autocast_enabled("cpu") or torch._C._functorch.peek_interpreter_stack() is not None:
            # An error would keep this call from leaving the region, if that is its job.
            self._recorder.note_unfollowed("forward uses autocast or a transform of torch.func")
        if isinstance(function, torch._ops.HigherOrderOperator) or (kwargs and kwargs.get("requires_grad")):
            self._recorder.give_up(f"forward calls {function.__name__}")
        return function(*args, **kwargs or {})


def _is_computed(x: torch.Tensor) -> bool:
    return (node := recorded_node(x)) is not None and node.op != "placeholder"


@cache
def _name(op: OpOverload) -> str:
    """The name that `torch.export` gives the operator's nodes."""
    return fx.Graph()._target_to_str(op._opname)


@cache
def _is_unfollowed(op: OpOverload, for_training: bool) -> bool:
    """A user's operator may have a backward of its own."""
    return op.overloadpacket in _UNFOLLOWED_OPS or (for_training and is_custom(op))
