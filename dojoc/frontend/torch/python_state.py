"""Refuses a model whose `forward` carries Python state from one call to the next, which a trace would freeze.

State that is only written (a log, a count of calls) is harmless, and so is a cache of constants. Only a model that
changes some variable is traced again, to tell which it has.
"""

from __future__ import annotations

import datetime
import time
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.attributes import MISSING, Variable, fingerprint, restorer, variables_of
from dojoc.frontend.torch.decompose import mutates
from dojoc.frontend.torch.recorder import recorded_node
from dojoc.frontend.torch.tensors import memory_key
from dojoc.frontend.torch.trace import Trace
from dojoc.frontend.torch.unknowns import Unknown, refuse_chance
from dojort.errors import ModelError
from dojort.messages import abridged

_NAMES_SHOWN = 3
_RESTLESS = set(map(id, (datetime, datetime.datetime, uuid, uuid.uuid4, time.time, time.monotonic, time.perf_counter)))


@dataclass
class _Observation:
    """What one traced call of `forward` did."""

    program: Any = None
    changed: dict[Hashable, Variable] = field(default_factory=dict)
    left: dict[Hashable, Any] = field(default_factory=dict)  # Their new values, with zeros for traced tensors
    varying: set[Hashable] = field(default_factory=set)  # Those that hold a tensor which another call would change
    restless: list[str] = field(default_factory=list)  # The names of those that hold a clock or the like


def trace_steadily(module: torch.nn.Module, trace: Callable[[], Trace], is_trained: bool) -> Trace:
    """`trace()`, if every later call would give the same. The model's variables are left as they were."""
    numpy_state = fingerprint(np.random.random)
    first = _observe(module, trace, is_trained, [])
    # These cannot be replaced by stand-ins, but show in a second trace. SciPy holds on to NumPy's generator.
    suspects = first.restless + ["NumPy's random numbers"] * (fingerprint(np.random.random) != numpy_state)
    if suspects and _work(_observe(module, trace, is_trained, []).program) != _work(first.program):
        refuse_chance(" or ".join(suspects))
    if not first.changed:
        return first.program
    uses: list[str] = []
    with suppress(ModelError):
        unknowns = [(variable, Unknown(variable.name, uses)) for variable in first.changed.values()]
        blind = _observe(module, trace, is_trained, unknowns)
        if not uses and _work(blind.program) == _work(first.program) and blind.changed.keys() <= first.changed.keys():
            return first.program
    with suppress(ModelError):
        if _is_cached(module, trace, is_trained, first):
            return first.program
    names = list(dict.fromkeys(uses or (variable.name for variable in first.changed.values())))
    raise ModelError(
        f"forward changes {abridged(names, _NAMES_SHOWN)} and depends on it, but a trace would fix it for every run. "
        "Keep it in a buffer (register_buffer), call the model once first if only that call differs, "
        'or use torch.compile(backend="dojoc")'
    )


def _is_cached(module: torch.nn.Module, trace: Callable[[], Trace], is_trained: bool, first: _Observation) -> bool:
    """Whether the second call does the first one's work, less that of making constants, and settles."""
    second = _observe(module, trace, is_trained, [(first.changed[key], value) for key, value in first.left.items()])
    uses: list[str] = []
    if unsettled := second.changed.keys() | first.varying:  # These may still be only written.
        variables = first.changed | second.changed
        values = first.left | {key: _blinded(variables[key].name, key, first, second, uses) for key in unsettled}
        second = _observe(module, trace, is_trained, [(variables[key], value) for key, value in values.items()])
    if uses or not second.changed.keys() <= unsettled:
        return False
    kept = [value for key, value in first.left.items() if key not in unsettled]
    if not (cached := {memory_key(x) for x in pytree.tree_leaves(kept) if isinstance(x, torch.Tensor)}):
        return _work(second.program) == _work(first.program)
    written = [second.program.tensors[name] for node, name in second.program.held.items() if any(_writers(node))]
    if cached.intersection(map(memory_key, written)):
        return False
    earlier = iter(_operations(first.program))
    return all(operation in earlier for operation in _operations(second.program))


def _blinded(name: str, key: Hashable, first: _Observation, second: _Observation, uses: list[str]) -> Any:
    """A stand-in for the variable. A list that each call leaves equally long keeps its length."""
    old, new = first.left.get(key), second.left.get(key)
    if type(old) is list and type(new) is list and len(old) == len(new):
        return [Unknown(name, uses) for _ in old]
    return Unknown(name, uses)


def _observe(
    module: torch.nn.Module, trace: Callable[[], Trace], is_trained: bool, given: list[tuple[Variable, Any]]
) -> _Observation:
    """Traces with the `given` values. It looks from within the call, since export puts some things back after it."""
    call = _Observation()
    before: dict[Hashable, tuple[Variable, Any, Any]] = {}
    inputs: list[fx.Node] = []
    saved = variables_of(module)
    call.restless = [each.name for each in saved.values() if id(each.get()) in _RESTLESS]

    def enter(_module: torch.nn.Module, args: Any) -> None:
        for variable, value in given:
            variable.set(value)
        before.update({key: (each, each.get(), fingerprint(each.get())) for key, each in variables_of(module).items()})
        inputs.extend(_nodes([args, [x for x in module.parameters() if is_trained and x.requires_grad]]))

    def leave(_module: torch.nn.Module, _args: Any, _result: Any) -> None:
        holders = {id(variable.holder) for variable, _, _ in before.values()} | containers
        added = {key: each for key, each in variables_of(module).items() if key not in before}
        call.changed = {key: each for key, (each, _, was) in before.items() if fingerprint(each.get()) != was}
        call.changed |= {key: each for key, each in added.items() if id(each.holder) in holders}
        call.changed = _without_buffers(module, call.changed, before)
        call.left = {key: _real(each.get()) for key, each in call.changed.items()}
        call.varying = {key for key, each in call.changed.items() if _varies(_nodes(each.get()), inputs)}

    with (
        _restoring(module, saved) as containers,
        module.register_forward_pre_hook(enter, prepend=True),
        module.register_forward_hook(leave),
    ):
        call.program = trace()
    return call


def _without_buffers(
    module: torch.nn.Module, changed: dict[Hashable, Variable], before: dict[Hashable, Any]
) -> dict[Hashable, Variable]:
    """Export follows a new value of a buffer, but neither a new buffer nor a new parameter."""
    buffers, parameters = ({id(vars(part)[name]) for part in module.modules()} for name in ("_buffers", "_parameters"))
    for key, each in changed.items():
        is_new = key not in before or before[key][1] is None
        if id(each.holder) in parameters or (id(each.holder) in buffers and is_new):
            raise ModelError(
                f"forward creates {each.name}, but a program's parameters and buffers are fixed: "
                "create it in __init__, or call the model once first"
            )
    return {key: each for key, each in changed.items() if id(each.holder) not in buffers}


@contextmanager
def _restoring(module: torch.nn.Module, variables: dict[Hashable, Variable]) -> Iterator[set[int]]:
    """Gives the ids of all that could hold a new variable."""
    saved = {key: (each, each.get(), restorer(each.get())) for key, each in variables.items()}
    values = [value for _, value, _ in saved.values()]
    holders = {id(each.holder) for each, _, _ in saved.values()} | set(map(id, values))
    holders |= {id(vars(value)) for value in values if type(getattr(value, "__dict__", None)) is dict}
    try:
        yield holders
    finally:
        for variable, value, restore in saved.values():
            variable.set(value)
            restore()
        for key, variable in variables_of(module).items():
            if key not in saved and id(variable.holder) in holders:
                variable.set(MISSING)


def _real(value: Any) -> Any:
    """A copy of any lists, with zeros for traced tensors, which no other trace accepts."""
    with (
        unset_fake_temporarily(),
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
    ):
        return pytree.tree_map_only(FakeTensor, lambda x: torch.zeros((), dtype=x.dtype).expand(x.shape), value)


def _nodes(tree: Any) -> list[fx.Node]:
    tensors = [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]
    if (export := get_proxy_mode()) is None:
        return list(filter(None, map(recorded_node, tensors)))
    return [slot.proxy.node for x in tensors if (slot := get_proxy_slot(x, export.tracer, None))]


def _varies(nodes: Iterable[fx.Node], inputs: list[fx.Node]) -> bool:
    """Whether they depend on the `inputs`, on chance, or on a buffer that changes."""
    pending, seen = list(nodes), set()
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node in inputs or is_random or (node.op != "call_function" and any(_writers(node))):
            return True
        pending += [*node.all_input_nodes, *_writers(node)]
    return False


def _writers(node: fx.Node) -> Iterator[fx.Node]:
    """The operations that write into it or into a view of it."""
    for user in node.users:
        if user.args and user.args[0] is node:
            if mutates(user):
                yield user
            elif getattr(user.target, "is_view", False):
                yield from _writers(user)


def _work(program: Trace) -> list[Any]:
    """A key that is equal for programs that compute the same."""
    graphs = [part.graph for part in program.module.modules() if hasattr(part, "graph")]
    code = [(node.format_node(), node.meta.get("has_gradients")) for graph in graphs for node in graph.nodes]
    code += [(name, None) for name in program.held.values()]
    literals = [x for name, x in program.tensors.items() if "lifted_tensor" in name and type(x) is torch.Tensor]
    return [code, [repr(x.tolist()) for x in literals if not x.is_meta]]


def _operations(program: Trace) -> list[str]:
    """Without views and without the tensors that they take, which may come from a cache or not."""
    return [
        f"{node.target}{fx.node.map_arg(node.args, lambda _: None)}"
        for node in program.graph.nodes
        if node.op == "call_function" and not getattr(node.target, "is_view", False)
    ]
