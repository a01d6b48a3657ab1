"""Walks and orders the nodes of ONNX graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx
from onnx import NodeProto

from dojort.errors import ModelError
from dojort.messages import abridged


def label(node: NodeProto) -> str:
    return node.name or f"{node.op_type}:{next(filter(None, node.output), '')}"


def subgraphs(node: NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def keeps_condition(body: onnx.GraphProto) -> bool:
    """Whether a loop's body only passes its condition on."""
    copies = {info.name for info in body.input[1:2]}
    for node in body.node:
        if node.op_type == "Identity" and copies.intersection(node.input):
            copies.update(node.output)
    return any(info.name in copies for info in body.output[:1])


def check_text(model: onnx.ModelProto) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    graph = model.graph
    names = [named.name for group in (graph.input, graph.output, graph.initializer) for named in group]
    names += [dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim]
    names += [entry.key for info in graph.value_info for entry in info.metadata_props]
    for nodes in (graph.node, *(function.node for function in model.functions)):
        names += [name for node in all_nodes(nodes) for name in (node.name, node.op_type, node.domain, *node.output)]
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"the model is damaged: the name {name!r} is not UTF-8")


def _reads(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from around it."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in _reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return names


def in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """The file's own order if it can run, since that usually keeps few values alive."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if (other := producers.setdefault(name, position)) != position:
                raise ModelError(f"the nodes {label(nodes[other])!r} and {label(node)!r} both produce {name!r}")
    needs = {at: [producers[name] for name in _reads(node) if name in producers] for at, node in enumerate(nodes)}
    if all(earlier < position for position, needed in needs.items() for earlier in needed):
        return nodes
    try:
        return [nodes[position] for position in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        cycle = [label(nodes[position]) for position in error.args[1][:-1]]
        raise ModelError(f"the graph has a cycle through the nodes {abridged(cycle)}") from None
