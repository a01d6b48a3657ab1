"""Seeded inputs that a model accepts, worked out from what its graph does with each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dojoc.ir.graph import Graph, Value
from dojort.dtypes import Array, DType

_SMALL_INTEGERS = 8


@dataclass
class _Use:
    rows: int | None = None  # Of the shortest table that the input indexes
    leaves_integers: bool = False  # It becomes a float or a condition, as a mask does
    is_divisor: bool = False


def seeded_inputs(graph: Graph) -> Iterator[dict[str, Array]]:
    """Candidates, boldest first. Later ones suit a model that takes a logarithm, or that adds to an index."""
    uses = _integer_uses(graph)
    for is_signed, index_share in ((True, 1.0), (True, 0.5), (False, 1.0), (False, 0.0)):
        rng = np.random.default_rng(0)
        yield {
            value.name: np.asarray(_draw(value, uses.get(value), rng, is_signed, index_share)).astype(value.dtype.numpy)
            for value in graph.inputs
            if value.name not in graph.defaults
        }


def _draw(value: Value, use: _Use | None, rng: np.random.Generator, is_signed: bool, index_share: float) -> Array:
    if value.dtype is DType.BOOL or "mask" in value.name.lower():
        return _mask(value.shape)
    if use is None:
        return rng.standard_normal(value.shape) if is_signed else rng.uniform(0.1, 0.9, value.shape)
    lowest, highest = int(value.dtype.lowest), int(value.dtype.highest)
    if use.rows is not None:
        return rng.integers(0, min(max(int(use.rows * index_share), 1), highest + 1), value.shape)
    if value.dtype.bytes == 1:  # Pixels, or quantised values
        return rng.integers(lowest if is_signed else 1, highest + 1, value.shape)
    is_mask = use.leaves_integers and not use.is_divisor
    return _mask(value.shape) if is_mask else rng.integers(1, _SMALL_INTEGERS, value.shape)


def _mask(shape: tuple[int, ...]) -> Array:
    """Each row ends in some zeros, so something is left unmasked whichever value stands for "masked"."""
    if not shape:
        return np.ones(())
    return np.broadcast_to(np.arange(shape[-1]) < max(shape[-1] * 3 // 4, 1), shape)


def _integer_uses(graph: Graph) -> dict[Value, _Use]:
    """Follows each integer input for as long as what is computed from it is an integer."""
    uses = {value: _Use() for value in graph.inputs if value.dtype.is_integer}
    reached = {value: {value} for value in uses}

    def limit(inputs: set[Value], rows: int) -> None:
        for value in inputs:
            uses[value].rows = min(rows, uses[value].rows or rows)

    for op in graph.ops:
        operands = [reached.get(operand.value, set()) for operand in op.operands]
        for operand in op.operands:
            for index in operand.access.indexes:
                if index.lookup is not None:
                    limit(operands[index.lookup], index.length(operand.value.shape))
        steps: list[set[Value]] = []
        for step in op.body:
            args = [steps[arg] for arg in step.args]
            if step.fn.startswith("scatter"):
                limit(args.pop(0), op.sizes[step.number])
            if step.fn in ("div", "mod", "fmod") and step.dtype.is_integer:
                for value in args[1]:
                    uses[value].is_divisor = True
            inputs = operands[step.number] if step.fn == "load" else set().union(*args)
            if not step.dtype.is_integer:
                for value in inputs:
                    uses[value].leaves_integers = True
            steps.append(inputs if step.dtype.is_integer and step.fn != "argsort" else set())
        reached[op.result] = steps[-1]
    return uses
