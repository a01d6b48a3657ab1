"""Graphs never change, so a fact about one is worked out once."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from dojoc.ir.graph import Graph

T = TypeVar("T")


def per_graph(analysis: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Keeps the result for as long as the graph lives. Callers share it, and must not change it."""
    key = f"{analysis.__module__}.{analysis.__name__}"

    @wraps(analysis)
    def cached(graph: Graph) -> T:
        if key not in vars(graph):
            vars(graph)[key] = analysis(graph)
        result: T = vars(graph)[key]
        return result

    return cached
