"""A graph's stored values, as the arrays that its program is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from dojoc.ir.graph import Graph
from dojoc.options import Options
from dojoc.progress import progress
from dojort.dtypes import Array
from dojort.host_memory import require_host_memory

Reader = Callable[[Graph, Collection[str]], Mapping[str, Array] | None]


def weights_for(
    options: Options, reads_later: bool, graph: Graph, names: Collection[str]
) -> Mapping[str, Array] | None:
    """By default copies, so that later changes to the model or its files leave the program as it is."""
    if not options.weights:
        return None
    unread = _Unread(graph, names)
    require_host_memory(unread.bytes, "the weights", "Use --no-weights to time it only.")
    if reads_later:
        return unread
    progress.info("reading the weights")
    return {name: array.copy() for name, array in unread.items()}


class _Unread(Mapping[str, Array]):
    def __init__(self, graph: Graph, names: Collection[str]) -> None:
        stored = (*graph.constants, *(state.initial for state in graph.state))
        self._stored = {each.value.name: each for each in stored if each.value.name in names}
        self.bytes = sum(each.value.bytes for each in self._stored.values())

    def __getitem__(self, name: str) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self._stored[name].read(), self._stored[name].value.dtype.numpy, order="C")

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
