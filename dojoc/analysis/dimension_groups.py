"""Finds the factors that move together from op to op, such as the tokens of a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dojoc.analysis.op_classes import Kind


def colours_of(kinds: Sequence[Kind]) -> dict[Kind, tuple[int, ...]]:
    """A number for each factor, shared with the dimensions that it reads. Those that appear first have the lowest."""
    *firsts, count = accumulate((len(kind.profile.op.sizes) for kind in kinds), initial=0)
    first = dict(zip(kinds, firsts))
    links = [
        (first[kind] + factor, first[source] + dim)
        for kind in kinds
        for at, source in kind.sources
        for dim, factor in enumerate(kind.profile.probes[at].major)
        if factor >= 0 and source.profile.op.sizes[dim] > 1
    ]
    graph = sparse.coo_array((np.ones(len(links)), np.array(links, int).reshape(-1, 2).T), shape=(count, count))
    colours = connected_components(graph, directed=False)[1].tolist()
    return {kind: tuple(colours[at : at + len(kind.profile.op.sizes)]) for kind, at in first.items()}
