"""Counts the nodes that a model's own functions expand to, without expanding them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from dojoc.frontend.onnx.structure import subgraphs
from dojoc.ir.limits import check_limit
from dojort.errors import ModelError

MAX_NESTING = 64  # Of functions and subgraphs within each other

FunctionKey = tuple[str, str, str]  # Domain, name and overload


class Expansion:
    def __init__(self, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
        self._functions = functions
        self._sizes: dict[FunctionKey, tuple[int, int] | None] = {}  # None while it is being counted

    def nodes_in(self, nodes: Iterable[onnx.NodeProto]) -> int:
        """With each loop's body counted once, and each branch as the larger of its two."""
        return self._measure(nodes, 0)[0]

    def _measure(self, nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """How many nodes, and how many levels lie below them."""
        check_limit(depth, MAX_NESTING, "levels of functions and subgraphs")
        total = height = 0
        for node in nodes:
            inner = [self._measure(graph.node, depth + 1) for graph in subgraphs(node)]
            if (key := (node.domain, node.op_type, node.overload)) in self._functions:
                inner.append(self._function(key, depth + 1))
            total += 1 + max((count for count, _ in inner), default=0)
            height = max([height, *(levels + 1 for _, levels in inner)])
        check_limit(depth + height, MAX_NESTING, "levels of functions and subgraphs")
        return total, height

    def _function(self, key: FunctionKey, depth: int) -> tuple[int, int]:
        if key not in self._sizes:
            self._sizes[key] = None
            self._sizes[key] = self._measure(self._functions[key].node, depth)
        if (size := self._sizes[key]) is None:
            raise ModelError(f"the function {key[0]}.{key[1]} calls itself")
        return size
