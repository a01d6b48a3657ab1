"""Interval arithmetic on what follows from positions and small constants, such as an attention mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.passes.inline import has_lookups, is_elementwise, overhangs
from dojoc.passes.statics import Statics
from dojort.dtypes import Array, DType
from dojort.kernel.access import Index
from dojort.kernel.body import Step

# The least and the greatest value in each of many boxes, as float64
Interval = tuple[Array, Array]

_DEEPEST = 16  # Ops between a mask and the positions that it is made from


class Intervals:
    def __init__(self, graph: Graph) -> None:
        self._producers: Mapping[Value, Op] = graph.producers
        self._statics = Statics(constant for constant in graph.constants if not constant.trainable)

    def of(self, op: Op, at: int, boxes: Sequence[Interval], depth: int = 0) -> Interval:
        """The range of the step `at`, while each factor stays within its entry of `boxes`."""
        found: dict[int, Interval] = {}

        def visit(number: int) -> Interval:
            if number not in found:
                step = op.body[number]
                if step.fn == "index":
                    found[number] = boxes[step.factors[0]]
                elif step.fn == "load":
                    found[number] = self._loaded(op, op.operands[step.number], boxes, depth)
                else:
                    found[number] = _applied(step, [visit(arg) for arg in step.args] if step.fn in _KNOWN else [])
            return found[number]

        with np.errstate(all="ignore"):
            return visit(at)

    def _loaded(self, op: Op, operand: Operand, boxes: Sequence[Interval], depth: int) -> Interval:
        value, indexes = operand.value, sorted(operand.access.indexes, key=lambda index: index.dims)
        maker, array = self._producers.get(value), self._statics.known(value)
        is_pattern = maker and depth < _DEEPEST and is_elementwise(maker) and not has_lookups(maker)
        if len(indexes) < len(value.shape) or operand.access.lookups or overhangs(op, operand):
            return _anything(value.dtype)
        places = [_positions(index, boxes) for index in indexes]
        if array is not None:
            return _within(array.astype(float), places)
        return (
            self.of(maker, len(maker.body) - 1, places, depth + 1) if maker and is_pattern else _anything(value.dtype)
        )


def _anything(dtype: DType) -> Interval:
    return (np.zeros(()), np.ones(())) if dtype is DType.BOOL else (np.array(-np.inf), np.array(np.inf))


def _positions(index: Index, boxes: Sequence[Interval]) -> Interval:
    low, high = (sum(c * boxes[f][(c < 0) != end] for f, c in index.terms) + index.offset for end in (False, True))
    return np.asarray(low, float), np.asarray(high, float)


def _within(array: Array, places: Sequence[Interval]) -> Interval:
    """An array that only rises or falls along each dimension has its extremes at a box's corners."""
    lows, highs = [], []
    if (
        array.size == max(array.shape, default=0) and places[array.shape.index(array.size)][0].size == 1
    ):  # Ranges of a list are cheap to search.
        first, last = np.broadcast_arrays(*places[array.shape.index(array.size)])
        cuts, padded = np.stack([first.ravel(), last.ravel() + 1], 1).ravel().astype(int), np.append(array, 0)
        low, high = (pick.reduceat(padded, cuts)[::2].reshape(first.shape) for pick in (np.minimum, np.maximum))
        return low, high
    for dim, ends in enumerate(places):
        before, after = (array.take(np.arange(array.shape[dim] - 1) + shift, dim) for shift in (0, 1))
        if not (rises := (before <= after).all()) and not (before >= after).all():
            return np.asarray(array.min()), np.asarray(array.max())
        lows.append(ends[not rises].astype(int))
        highs.append(ends[bool(rises)].astype(int))
    return array[tuple(lows)], array[tuple(highs)]


_KNOWN = {
    "const",
    "add",
    "sub",
    "mul",
    "neg",
    "max",
    "min",
    "lt",
    "le",
    "eq",
    "ne",
    "and",
    "or",
    "not",
    "where",
    "cast",
}


def _applied(step: Step, args: list[Interval]) -> Interval:
    fn, dtype = step.fn, step.dtype
    is_narrow = dtype.is_integer and dtype.bytes < 4  # It may wrap around.
    if fn not in _KNOWN or (is_narrow and fn in ("add", "sub", "mul", "neg")):
        return _anything(dtype)
    if fn == "const":
        return np.array(float(step.scalar)), np.array(float(step.scalar))
    (low, high), (least, most) = args[0], args[-1]
    if fn == "where":
        low, high = low > 0, high > 0
        lows, highs = zip(*args[1:])
        return (
            np.where(low, lows[0], np.where(high, np.minimum(*lows), lows[1])),
            np.where(low, highs[0], np.where(high, np.maximum(*highs), highs[1])),
        )
    if fn in ("eq", "ne"):
        sure, possible = (low == high) & (least == most) & (low == least), ~((high < least) | (most < low))
        return (1.0 * sure, 1.0 * possible) if fn == "eq" else (1.0 * ~possible, 1.0 * ~sure)
    if fn in ("lt", "le"):
        test = np.less if fn == "lt" else np.less_equal
        return 1.0 * test(high, least), 1.0 * test(low, most)
    if fn in ("and", "or", "not") and dtype is not DType.BOOL:
        return _anything(dtype)
    if fn in ("and", "min", "or", "max"):
        pick = np.minimum if fn in ("and", "min") else np.maximum
        return pick(low, least), pick(high, most)
    if fn == "not":
        return 1 - high, 1 - low
    if fn == "cast" and dtype is DType.BOOL:
        return 1.0 * ((low > 0) | (high < 0)), 1.0 * ((low != 0) | (high != 0))
    if fn == "mul":
        corners = np.broadcast_arrays(*(a * b for a, b in product(args[0], args[1])))
        low, high = np.min(corners, axis=0), np.max(corners, axis=0)
    elif fn != "cast":
        low, high = {"add": (low + least, high + most), "sub": (low - most, high - least), "neg": (-high, -low)}[fn]
    if dtype.is_float:  # Rounding keeps the order.
        low, high = (np.asarray(end).astype(dtype.numpy).astype(float) for end in (low, high))
        is_known = ~np.isnan(low + high) | (low < high)
    else:
        low, high = np.trunc(low), np.trunc(high)
        is_known = (low >= dtype.lowest) & (high <= dtype.highest)
    return np.where(is_known, low, -np.inf), np.where(is_known, high, np.inf)
