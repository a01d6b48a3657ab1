"""Runs a list of passes, and checks the graph after each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from operator import is_

from dojoc.ir.graph import Graph
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.verify import verify
from dojoc.passes.unroll import unroll


@dataclass(frozen=True)
class Pass:
    name: str
    rewrite: Callable[[Graph], Graph]
    # Without this it is given the turns unrolled, which is always right, but slows it and every later pass.
    takes_repeats: bool = False


def run_each(passes: Iterable[Pass], graph: Graph) -> Iterator[tuple[str, Graph]]:
    """Each pass's name and its result."""
    for each in passes:
        rewritten = None
        if graph.repeats and each.takes_repeats:
            with suppress(NotALoopError):
                rewritten = _verified(each.rewrite(graph), graph)
        graph = rewritten or _verified(each.rewrite(unroll(graph)), graph)
        yield each.name, graph


def _verified(graph: Graph, before: Graph) -> Graph:
    """If nothing has changed, it returns the old graph, which has its tables of producers and consumers at hand."""
    is_same = len(graph.ops) == len(before.ops) and all(map(is_, graph.ops, before.ops))
    if is_same and all(
        vars(graph)[each.name] is vars(before)[each.name] for each in fields(Graph) if each.name != "ops"
    ):
        return before
    verify(graph)
    return graph
