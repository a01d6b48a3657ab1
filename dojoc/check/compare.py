"""How far a result is from its reference, and how far it may be."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf

import numpy as np

from dojoc.ir.graph import Graph
from dojort.dtypes import Array, DType


@dataclass(frozen=True)
class Tolerance:
    precision: str
    outputs: float  # Of each output's largest magnitude
    updates: float  # Of the largest change that a training step makes to any weight


_TOLERANCES = (
    Tolerance("fp32", 1e-4, 1e-3),
    Tolerance("fp16", 1e-2, 5e-2),
    Tolerance("bf16", 5e-2, 1e-1),
    Tolerance("int8", 1e-1, 2e-1),
    Tolerance("fp8", 2.5e-1, 5e-1),
    Tolerance("cfp8", 2.5e-1, 5e-1),
    Tolerance("int4", 5e-1, 5e-1),
)


def tolerance_of(graph: Graph, *formats: str | None) -> Tolerance:
    """That of the coarsest format in which either the program or the reference computes."""
    types = {op.result.dtype for op in graph.ops} | {operand.value.dtype for op in graph.ops for operand in op.operands}
    used = {"fp32", *formats, *({DType.F16: "fp16", DType.BF16: "bf16"}.get(dtype) for dtype in types)}
    return [tolerance for tolerance in _TOLERANCES if tolerance.precision in used][-1]


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float  # Relative, as the tolerance is. Infinite for a fault that has no size
    tolerance: float
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def compare(
    name: str, actual: Array | None, expected: Array, tolerance: float, scale: float | None = None
) -> Comparison:
    """Integers must be equal, and so must each NaN and infinity. `scale` defaults to the largest expected magnitude."""
    if actual is None:
        return Comparison(name, inf, tolerance, "the program has no such output")
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        kinds = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Comparison(name, inf, tolerance, "it is {}, but should be {}".format(*kinds))
    if not DType.of(expected.dtype).is_float:
        wrong = int(np.count_nonzero(actual != expected))
        return Comparison(name, wrong / max(expected.size, 1), 0.0, f"{wrong:,} of {expected.size:,} elements differ")
    actual, expected = (array.astype(np.float64).ravel() for array in (actual, expected))
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return Comparison(name, inf, tolerance, "NaN or infinity is in different places")
    worst = float(np.abs(actual[finite] - expected[finite]).max(initial=0))
    scale = largest(expected) if scale is None else scale
    detail = "" if finite.all() else f"{np.count_nonzero(~finite):,} of {finite.size:,} are NaN or infinite in both"
    return Comparison(name, worst / scale if scale else inf if worst else 0.0, tolerance, detail)


def worst_of(name: str, comparisons: list[Comparison]) -> Comparison:
    worst = max(comparisons, key=lambda comparison: (not comparison.passed, comparison.error))
    return replace(worst, name=name, detail="; ".join(filter(None, [f"worst in {worst.name}", worst.detail])))


def largest(array: Array) -> float:
    """The largest finite magnitude."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
