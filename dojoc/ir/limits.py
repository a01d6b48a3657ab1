"""How large a graph may be. docs/limits.md gives the same figures."""

from __future__ import annotations

from math import prod

from dojort.errors import ModelError

MAX_OPERATIONS = 2_000_000  # Nodes, and the ops that they become, after unrolling
MAX_RANK = 32
MAX_ELEMENTS = 2**48  # Of one tensor. Attention's scores count, although they are never stored.
MAX_EVALUATED_ELEMENTS = 2**28  # Of anything that is computed while importing


def check_limit(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ModelError(f"{count:,} {what} are beyond the limit of {limit:,} (see docs/limits.md)")
    return count


def check_shape(shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0:
        raise ModelError(f"the shape {shape} has a negative length")
    check_limit(len(shape), MAX_RANK, "dimensions")
    # NumPy cannot make even an empty array whose other lengths are too large.
    check_limit(prod(filter(None, shape)), MAX_ELEMENTS, "elements in one tensor")


def check_table(*shape: int) -> None:
    check_limit(prod(filter(None, shape)), MAX_EVALUATED_ELEMENTS, "elements to compute while compiling")
