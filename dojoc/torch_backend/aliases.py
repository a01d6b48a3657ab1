"""Keeps what eager PyTorch does with tensors that share memory, where Dynamo and AOTAutograd lose it.

They trace a graph once, and do not check that later inputs overlap as the first ones did, or start where those did.
Nor do they tell autograd that one output is a view of another, unless it has a gradient already.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from dojoc.frontend.torch.sharing import overlapping
from dojoc.frontend.torch.storage import Layout, contains, empty
from dojoc.frontend.torch.threads import tracing_alone
from dojort.errors import ModelError

# Gives AOTAutograd's callable for a graph and its inputs, and whether that reads memory by its address.
Tracer = Callable[[fx.GraphModule, Sequence[Any]], tuple[Callable[..., Any], bool]]


class _WritesSharedMemory(Exception):
    """Ends a trace that would take overlapping inputs for separate ones."""


@dataclass
class _Observed:
    """What the graph did while it was traced."""

    written: frozenset[int] = frozenset()  # Positions of inputs
    returns_written: bool = False  # Whether an output is a view of one of those
    families: list[tuple[int | None, list[int]]] = field(default_factory=list)  # Outputs: a base, if one, and its views


class AliasedGraph:
    """One of Dynamo's graphs, traced again for each way in which its inputs lie in memory, if that matters."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], trace: Tracer) -> None:
        self._module, self._trace = module, trace
        self._observed, self._examples = _Observed(), examples
        self._offsets = _offsets(examples)
        self._cache: dict[Hashable, Callable[..., Any]] = {}
        self._first: Callable[..., Any] | None = None
        self._is_addressed = True
        placeholders = module.graph.find_nodes(op="placeholder")
        self._pinned = frozenset(at for at, node in enumerate(placeholders) if node.meta.get("is_pinned"))
        with module.graph.inserting_before(output := module.graph.output_node()):
            module.graph.call_function(self._observer(), (placeholders, output.args[0]))
        module.recompile()
        if all(_is_whole(examples[at]) for at in self._pinned):
            with suppress(_WritesSharedMemory):
                self._first, self._is_addressed = trace(module, examples)
        else:
            self._observed.written = frozenset(range(len(examples)))  # For all that is known
        self._examples = ()

    def run(self, *args: Any) -> Any:
        written = self._observed.written
        merges = [(_common_base(args, group, written), group) for group in _groups(args, written, self._pinned)]
        has_moved = (self._is_addressed or self._observed.returns_written) and _offsets(args) != self._offsets
        if self._first and not merges and not has_moved:
            return self._linked(self._first(*args))
        inputs, views = list(args), {}
        for base, members in merges:
            for at in members:
                inputs[at], views[at] = None, _View(len(inputs), Layout.of(args[at]), _base(args[at]) is not base)
            inputs.append(base)
        key = (*((Layout.of(x), x.requires_grad) if isinstance(x, Tensor) else x for x in inputs), *views.items())
        inputs = [x for at, x in enumerate(inputs) if at not in views]
        if key not in self._cache:
            with tracing_alone(), tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True))):
                self._cache[key], _ = self._trace(_from_bases(self._module, views, len(merges)), inputs)
        return self._linked(self._cache[key](*inputs))

    def _observer(self) -> Callable[..., None]:
        def observe(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            if not self._examples:
                return
            written = frozenset(at for at, x in enumerate(inputs) if isinstance(x, Tensor) and has_data_mutation(x))
            bases = {id(_base(inputs[at])) for at in written}
            tensors = {at: y for at, y in enumerate(outputs) if isinstance(y, Tensor)}
            families = defaultdict(list)
            for at, y in tensors.items():
                if y.dtype == _base(y).dtype:
                    families[id(_base(y))].append(at)
            self._observed = _Observed(
                self._observed.written | written,
                self._observed.returns_written or not bases.isdisjoint(families),
                [
                    (next((at for at in family if tensors[at]._base is None), None), family)
                    for family in families.values()
                    if len(family) > 1
                ],
            )
            if _groups(self._examples, written, self._pinned):
                raise _WritesSharedMemory

        return observe

    def _linked(self, outputs: Sequence[Any]) -> Sequence[Any]:
        """A later write into one view may bring a gradient, which the others must then have too."""
        outputs = list(outputs)
        for first, family in self._observed.families:
            if any(outputs[at].requires_grad or outputs[at]._base is not None for at in family):
                continue  # AOTAutograd has made those views itself.
            some = outputs[family[0]]
            base = _whole_storage(some) if first is None else outputs[first]
            for at in family:
                if at != first and (y := outputs[at]).untyped_storage() is base.untyped_storage():
                    outputs[at] = base.as_strided(y.shape, y.stride(), y.storage_offset())
        return outputs


@dataclass(frozen=True)
class _View:
    base: int  # Its position among the inputs
    layout: Layout
    is_detached: bool


def _groups(args: Sequence[Any], written: frozenset[int], pinned: frozenset[int]) -> list[list[int]]:
    """The positions of inputs that must be traced as views of one tensor.

    One is written, and may overlap another or itself, or is written by its address and is only a part of its storage.
    """
    if not written:
        return []
    plain = (Tensor, torch.nn.Parameter)
    tensors = {at: x for at, x in enumerate(args) if type(x) in plain and x.layout == torch.strided and not x.is_meta}
    storages = defaultdict(list)
    for at, x in tensors.items():
        storages[x.untyped_storage()].append(at)

    def needs_base(members: list[int]) -> bool:
        is_broadcast = any(0 in args[at].stride() for at in written.intersection(members))
        is_part = not all(_is_whole(args[at]) for at in pinned.intersection(members))
        return is_broadcast or is_part or _meet([_bytes(args[at]) for at in members])

    groups = [members for members in storages.values() if written.intersection(members) and needs_base(members)]
    if _meet([(storage.data_ptr(), storage.nbytes()) for storage in storages]):
        across = (group for group in overlapping(tensors) if len({args[at].untyped_storage() for at in group}) > 1)
        groups += [group for group in across if written.intersection(group)]
    return groups


def _common_base(args: Sequence[Any], group: list[int], written: frozenset[int]) -> Tensor:
    """By preference the tensor of which autograd takes them to be views."""
    tensors = [args[at] for at in sorted(group, key=lambda at: (not args[at].requires_grad, at not in written))]
    if len({x.untyped_storage() for x in tensors}) > 1:
        raise ModelError("the function writes into an input that overlaps another with a storage of its own: clone one")
    narrowest = min(tensors, key=lambda x: x.itemsize)
    bases = (base for base in map(_base, tensors) if _is_whole(base) and base.itemsize <= narrowest.itemsize)
    holding = (base for base in bases if all(contains(Layout.of(base), Layout.of(x)) for x in tensors))
    base = next(holding, _whole_storage(narrowest))
    if torch.is_grad_enabled() and any(x.requires_grad and _base(x) is not base for x in tensors):
        raise ModelError(
            "the function writes into memory that inputs with separate gradients share: "
            "pass one tensor and take its views within the function"
        )
    return base


def _from_bases(module: fx.GraphModule, views: dict[int, _View], count: int) -> fx.GraphModule:
    """The graph with `count` more inputs, from which it takes the `views` that it was given before."""
    graph, old = fx.Graph(), module.graph.find_nodes(op="placeholder")
    inputs = {at: graph.placeholder(f"input_{at}") for at in range(len(old) + count) if at not in views}
    for at, view in views.items():
        inputs[at] = graph.call_function(_viewer(view), (inputs[view.base],))
    for at, node in enumerate(old):
        if is_weight := node.meta.get("is_weight"):
            inputs[views[at].base if at in views else at].meta["is_weight"] = is_weight
    graph.output(graph.graph_copy(module.graph, {node: inputs[at] for at, node in enumerate(old)}))
    return fx.GraphModule(module, graph)


def _viewer(view: _View) -> Callable[[Tensor], Tensor]:
    def take(base: Tensor) -> Tensor:
        layout, parts = view.layout, view.layout.split(base.dtype)
        x = base.as_strided(parts.shape, parts.strides, parts.offset)  # Even of all of it: see `_pin_layouts`
        if layout.dtype != base.dtype:
            is_pair = layout.dtype.to_real() == base.dtype
            x = torch.view_as_complex(x) if is_pair else x.view(layout.dtype).view(layout.shape)
        x = x.conj() if layout.is_conjugate else x
        x = x._neg_view() if layout.is_negative else x
        return x.detach() if view.is_detached and x.requires_grad else x

    return take


def _base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def _is_whole(x: Tensor) -> bool:
    """Whether it starts its storage and has no gaps, without which PyTorch cannot trace a write by address."""
    layout = Layout.of(x)
    return not layout.offset and layout.span == x.numel() and not layout.overlaps_itself


def _whole_storage(x: Tensor) -> Tensor:
    return empty(Layout((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0, x.dtype), x)


def _bytes(x: Tensor) -> tuple[int, int]:
    return x.storage_offset() * x.itemsize, Layout.of(x).span * x.itemsize


def _meet(ranges: Sequence[tuple[int, int]]) -> bool:
    """Whether any two of these (start, length) overlap."""
    return any(start + length > after for (start, length), (after, _) in pairwise(sorted(r for r in ranges if r[1])))


def _offsets(args: Sequence[Any]) -> list[int]:
    return [x.storage_offset() for x in args if isinstance(x, Tensor) and x.layout == torch.strided]
