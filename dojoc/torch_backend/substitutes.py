"""Functions that take the place of PyTorch's own in Dynamo's graphs, before AOTAutograd traces them."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from dojoc.torch_backend.products import batched_linear, batched_matmul
from dojort.errors import ModelError


def functional_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """When it is off, eager PyTorch returns the argument itself, and tracing a copy."""
    return torch.nn.functional.dropout(input, p, training, inplace) if training and p else input


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return functional_dropout(input, p, train)


def split(input: Tensor, split_size: int, dim: int = 0) -> Sequence[Tensor]:
    return input.split(split_size, dim)


def as_strided(
    root: Tensor, input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """AOTAutograd can write through this view only if it is taken of no other view, so it is taken of the `root`."""
    base = root if root._base is None else root._base
    if base.dtype != input.dtype or _is_copy(root, input):
        return input.as_strided(size, stride, storage_offset)
    view = base.as_strided(size, stride, input.storage_offset() if storage_offset is None else storage_offset)
    if view.requires_grad and input.requires_grad and guard_or_false(_last_address(view) > _last_address(input)):
        return input.as_strided(size, stride, storage_offset)  # What lies beyond the input gets no gradient.
    return view.detach() if view.requires_grad and not input.requires_grad else view


def _last_address(x: Tensor) -> int:
    return x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))


def unfold(root: Tensor, input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A write through PyTorch's own is traced as its gradient, which drops the elements that are in no window."""
    windows = input.unfold(dimension, size, step)
    return as_strided(root, input, windows.shape, windows.stride())


def by_address(root: Tensor, view: Tensor) -> Tensor:
    if view.is_conj() or view.is_neg() or _is_copy(root, view):
        return view
    return as_strided(root, view, view.shape, view.stride())


def _is_copy(root: Tensor, x: Tensor) -> bool:
    """After a dropout that is off, Dynamo's examples may have other strides, and so a view where `reshape` copies."""
    return torch._C._has_storage(root) and torch._C._has_storage(x) and not torch._C._is_alias_of(root, x)


def set_item(root: Tensor, input: Tensor, index: Any, value: Any) -> None:
    """Writes through the part alone, since the rest of a broadcast would write the old values back."""
    if isinstance(index, list) and not all(isinstance(item, int) for item in index):  # It picks from the whole input.
        input[index] = value
        return
    # As in eager PyTorch, numbers and slices take a view first, and masks and lists of positions then pick from that.
    viewing, picking = list[Any](), list[Any]()
    for item in index if isinstance(index, tuple) else (index,):
        tensor = torch.as_tensor(item) if isinstance(item, Tensor | Sequence | bool) else None
        if tensor is not None and tensor.dtype in (torch.bool, torch.uint8):
            viewing += [slice(None)] * tensor.dim()
            picking.append(item)
        elif tensor is not None and tensor.dim():
            viewing.append(slice(None))
            picking.append(item)
        else:
            viewing.append(item)
            if item is None or item is ... or isinstance(item, slice):
                picking.append(... if item is ... else slice(None))
    view = by_address(root, input[tuple(viewing)])
    view[tuple(_in_first_copies(view, picking))] = value


def _in_first_copies(x: Tensor, picking: Sequence[Any]) -> Iterator[Any]:
    """Every position along a broadcast is the same memory, and only the first is written back."""
    items = [torch.as_tensor(item) if isinstance(item, Sequence | bool) else item for item in picking]
    is_mask = [isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8) for item in items]
    ranks = [item.dim() if masks else int(item is not ...) for item, masks in zip(items, is_mask)]
    dim = 0
    for item, masks, rank in zip(items, is_mask, ranks):
        yield item * 0 if isinstance(item, Tensor) and not masks and guard_or_false(x.stride(dim) == 0) else item
        dim += x.dim() - sum(ranks) if item is ... else rank


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    # Tracing takes their results for copies.
    **dict.fromkeys((torch.unsafe_split, "unsafe_split"), split),
    **dict.fromkeys((torch.unsafe_chunk, "unsafe_chunk"), torch.chunk),
    **dict.fromkeys((torch.unsafe_split_with_sizes, "unsafe_split_with_sizes"), torch.split_with_sizes),
    torch.nn.functional.linear: batched_linear,
    **dict.fromkeys((torch.matmul, operator.matmul, "matmul"), batched_matmul),
    torch.nn.functional.dropout: functional_dropout,
    **dict.fromkeys((torch.dropout, torch.ops.aten.dropout, torch.ops.aten.dropout.default), dropout),
}
_BY_ADDRESS: dict[Any, Callable[..., Tensor]] = {
    torch.as_strided: as_strided,
    "as_strided": as_strided,
    "unfold": unfold,
}


def substitute(root: fx.GraphModule) -> None:
    """Rewrites one of Dynamo's graphs in place."""
    for module in root.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        for node in module.graph.nodes:
            function = _SUBSTITUTES.get(node.target) if node.op in ("call_function", "call_method") else None
            if function and not (function is batched_matmul and node.kwargs):
                node.op, node.target = "call_function", function
        _pin_layouts(module.graph)
        module.recompile()


def _pin_layouts(graph: fx.Graph) -> None:
    """Makes all views of a written storage go through `as_strided`, where its strides matter.

    A traced write through a transpose may leave other strides behind than eager PyTorch does. Addresses then no longer
    apply, and after a graph break `reshape` copies where it should not.
    """
    returned = set(graph.output_node().all_input_nodes)
    for examples in _written_families(graph):
        root, *others = examples
        _refuse_lost_gradient(examples, returned)
        views = [node for node in others if node.target in _BY_ADDRESS]
        is_exposed = root.op != "placeholder" and not returned.isdisjoint(examples)
        # A write through a broadcast is traced as its gradient, which adds the copies up. And one of several results
        # is taken for a copy.
        is_mistaken = any(_is_broadcast(examples[node]) or _is_one_of_several(node) for node in others)
        if not (views or is_mistaken or (is_exposed and any(map(_is_transposed, examples.values())))):
            continue
        if root.op.startswith("call_") and not _is_one_of_several(root) and _fills_memory(examples[root]):
            root = _cloned(graph, root)
        root.meta["is_pinned"] = True
        last_input = graph.find_nodes(op="placeholder")[-1] if root.op == "placeholder" else root
        with graph.inserting_after(last_input):
            whole = graph.call_function(by_address, (root, root))
        root.replace_all_uses_with(whole, lambda user, whole=whole: user is not whole and user.op != "output")
        for node in views:
            node.op, node.target, node.args = "call_function", _BY_ADDRESS[node.target], (root, *node.args)
        for node in others if is_mistaken else ():
            for write in [user for user in node.users if user.target is operator.setitem and user.args[0] is node]:
                write.target, write.args = set_item, (root, *write.args)
            with graph.inserting_after(node):
                view = graph.call_function(by_address, (root, node))
            node.replace_all_uses_with(view, lambda user, view=view: user is not view)


def _cloned(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """A `reshape` that copies is traced as a view of a hidden tensor, and `as_strided` cannot write through that."""
    with graph.inserting_after(node):
        clone = graph.call_method("clone", (node,))
    node.replace_all_uses_with(clone, lambda user: user is not clone, propagate_meta=True)
    return clone


def _refuse_lost_gradient(examples: dict[fx.Node, Tensor], returned: set[fx.Node]) -> None:
    """AOTAutograd makes a returned view anew from the first tensor in its memory, with that one's gradient."""
    root, *_ = examples.values()
    revived = [x for node, x in examples.items() if node.target in ("detach", torch.detach) and x.grad_fn]
    if root.requires_grad and any(examples[node]._base is x for node in returned & examples.keys() for x in revived):
        raise ModelError(
            "the function returns a view of a detached tensor into which it wrote a value with a gradient, "
            "which tracing would lose: clone the detached tensor before writing into it"
        )


def _written_families(graph: fx.Graph) -> Iterator[dict[fx.Node, Tensor]]:
    """Each tensor in a written storage with its views. Inputs stay apart, since later calls may overlap otherwise."""
    storages: dict[torch.UntypedStorage, dict[fx.Node, Tensor]] = defaultdict(dict)
    real: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # Of the examples that are wrongly copies
    for node in graph.nodes:
        if isinstance(example := node.meta.get("example_value"), Tensor) and torch._C._has_storage(example):
            storage = example.untyped_storage()
            if _is_dropout_off(node):
                given = node.all_input_nodes[0].meta["example_value"].untyped_storage()
                real[storage] = real.get(given, given)
            storages[real.get(storage, storage)][node] = example
    for examples in storages.values():
        if any(x.is_inference() or x._version or _is_in_written_list(node) for node, x in examples.items()):
            roots: dict[fx.Node, fx.Node] = {}
            for node in examples:
                sources = (node.all_input_nodes[0] if _is_one_of_several(node) else node).all_input_nodes
                roots[node] = next((roots[source] for source in sources if source in roots), node)
            for root in dict.fromkeys(roots.values()):
                yield {node: x for node, x in examples.items() if roots[node] is root}


def _is_dropout_off(node: fx.Node) -> bool:
    if node.target not in (dropout, functional_dropout):
        return False
    given = dict(zip(("input", "p", "training"), node.args)) | node.kwargs
    return not (given.get("p", True) and given.get("training", given.get("train", True)))


def _is_in_written_list(node: fx.Node) -> bool:
    """Tracing a `_foreach_` write counts no version."""
    names = (getattr(user.target, "__name__", "") for user in node.users)
    return any(name.startswith("_foreach_") and name.endswith("_") for name in names)


def _is_one_of_several(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(node.all_input_nodes[0].meta.get("example_value"), Sequence)


def _fills_memory(x: Tensor) -> bool:
    return not _is_broadcast(x) and guard_or_false(x.numel() * x.element_size() == x.untyped_storage().nbytes())


def _is_broadcast(x: Tensor) -> bool:
    return any(
        guard_or_false(stride == 0) and not guard_or_false(size < 2) for size, stride in zip(x.shape, x.stride())
    )


def _is_transposed(x: Tensor) -> bool:
    return any(guard_or_false(outer < inner) for outer, inner in pairwise(x.stride()))
