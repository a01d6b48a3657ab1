"""Evaluates a body with NumPy, on one tile or on the tiles of many cores at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from dojort.dtypes import Array, DType, Scalar, convert
from dojort.kernel.body import Body, Step, identity, prune
from dojort.kernel.invoke import invoke
from dojort.kernel.product import dot
from dojort.kernel.scalar import FUNCTIONS
from dojort.kernel.views import broadcast

UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

_APPLIED = {name: function.apply for name, function in FUNCTIONS.items() if name != "cast"} | {"clip": np.ndarray.clip}

# On floats, these can write their result over an argument.
_IN_PLACE: dict[str, Callable[..., Array]] = {
    "div": np.divide,
    "clip": np.ndarray.clip,
    "max": FUNCTIONS["max"].apply,
    "min": FUNCTIONS["min"].apply,
}
_IN_PLACE |= {name: function.apply for name, function in FUNCTIONS.items() if isinstance(function.apply, np.ufunc)}
# These never give a view of an argument.
_FRESH = {*_IN_PLACE, "dot", "erf", "sigmoid", "where"}
_FEW = 2**12  # Elements

# NumPy reduces a short axis (a pooling window) far more slowly than it combines that many slices.
_SHORT_AXIS = 8


@dataclass(frozen=True)
class Frame:
    """The axes that all of a body's arrays share. An array has length 1 along an axis that it does not vary with.

    Each factor has one axis within the tile. Any further axes run over cores.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]  # Per factor
    positions: tuple[Array, ...]  # Per factor, counted in the whole op
    sizes: tuple[int, ...]  # Per factor; positions from here on are padding
    microbatch: int = 0
    replica: int = 0
    _paddings: dict[int, _Padding | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    @staticmethod
    def whole(sizes: tuple[int, ...], microbatch: int = 0, replica: int = 0) -> Frame:
        positions = tuple(np.indices(sizes, sparse=True))
        return Frame(sizes, tuple(range(len(sizes))), positions, sizes, microbatch, replica)

    def spread(self, array: Array, factors: Sequence[int]) -> Array:
        """`array` at the tile's full length along `factors`."""
        return self.spread_axes(array, [self.axes[factor] for factor in factors])

    def spread_axes(self, array: Array, axes: Sequence[int]) -> Array:
        shape = list(array.shape)
        for axis in axes:
            shape[axis] = self.shape[axis]
        return broadcast(array, tuple(shape))

    def mask(self, array: Array, factors: Sequence[int], neutral: Scalar) -> Array:
        """`array` spread along `factors`, with `neutral` in their padding."""
        array = self.spread(array, factors)
        for factor in factors:
            if factor not in self._paddings:
                self._paddings[factor] = _Padding.of(self.positions[factor] >= self.sizes[factor])
            if padding := self._paddings[factor]:
                array = padding.filled(array, neutral)
        return array


class _Padding(NamedTuple):
    where: Array
    lanes: tuple[Any, ...]

    @staticmethod
    def of(where: Array) -> _Padding | None:
        if not where.any():
            return None
        return _Padding(where, tuple(at if n > 1 else slice(None) for at, n in zip(where.nonzero(), where.shape)))

    def filled(self, array: Array, neutral: Scalar) -> Array:
        """Looking at the padding is much cheaper than copying the array."""
        spread = broadcast(array, np.broadcast(array, self.where).shape)
        if (spread[self.lanes] == neutral).all():
            return array
        filled = spread.copy("K" if spread is array else "C")
        filled[self.lanes] = np.asarray(neutral, array.dtype)
        return filled


def evaluate(body: Body, operands: Sequence[Array], frame: Frame, across: Sequence[int] = ()) -> Array:
    """The last step's value, not yet rounded to the type that stores it. That step also reduces the axes `across`."""
    return Evaluator(body)(operands, frame, across)


class Evaluator:
    """`evaluate`, with all that follows from the body worked out once."""

    def __init__(self, body: Body) -> None:
        self._body = body = _with_fewer_passes(body)
        self._loads = [(at, step.number, step.dtype.carrier) for at, step in enumerate(body) if step.fn == "load"]
        self._constants: dict[int, list[Any]] = {}  # By the frame's count of axes: where the steps' values start
        last_use = {arg: position for position, step in enumerate(body) for arg in step.args}
        private: set[int] = set()  # Steps whose arrays nothing else shares
        self._steps = []
        for position, step in enumerate(body):
            if step.fn in ("load", "const"):
                continue
            spent = [arg for arg in step.args if last_use[arg] == position]
            can_overwrite = step.fn in _IN_PLACE and (step.dtype.is_float or step.fn in ("add", "sub", "mul"))
            spare = [arg for arg in spent if arg in private] if can_overwrite else []
            self._steps.append((position, step, _APPLIED.get(step.fn), spare, spent))
            if step.fn in _FRESH or (step.fn == "cast" and step.dtype.carrier != body[step.args[0]].dtype.carrier):
                private.add(position)
            else:  # Its result may be a view of an argument.
                private.difference_update(step.args)

    @np.errstate(all="ignore")  # Padding lanes hold anything.
    def __call__(self, operands: Sequence[Array], frame: Frame, across: Sequence[int] = ()) -> Array:
        body, axes = self._body, len(frame.shape)
        if axes not in self._constants:
            ones = (1,) * axes
            self._constants[axes] = [np.full(ones, s.value, s.dtype.carrier) if s.fn == "const" else None for s in body]
        values = self._constants[axes].copy()
        for position, number, carrier in self._loads:
            values[position] = np.asarray(operands[number], carrier)
        for position, step, function, spare, spent in self._steps:
            args = [values[arg] for arg in step.args]
            if spare and (out := _suited([values[arg] for arg in spare], args, step)) is not None:
                value = _IN_PLACE[step.fn](*args, out=out)
            elif function:
                value = function(*args)
            else:
                if step.fn == "dot":
                    args = [_as_multiplied(array, body[arg]) for array, arg in zip(args, step.args)]
                value = _evaluate_step(step, args, frame, across if position == len(body) - 1 else ())
            values[position] = np.asarray(value, step.dtype.carrier)
            for arg in spent:
                values[arg] = None
        result: Array = values[-1]
        return result


def _with_fewer_passes(body: Body) -> Body:
    """The same values. A product takes bytes as they are, and two constant bounds are one step that only NumPy has."""

    def bytes_behind(at: int) -> int:
        step = body[at]
        is_exact = step.fn == "cast" and step.dtype == DType.I32 and body[step.args[0]].dtype in (DType.I8, DType.U8)
        return step.args[0] if is_exact else at

    def is_bound(step: Step, fn: str) -> bool:
        return step.fn == fn and step.dtype.is_float and body[step.args[1]].fn == "const"

    def rewritten(step: Step) -> Step:
        if step.fn == "dot" and step.dtype == DType.I32:
            return replace(step, args=tuple(map(bytes_behind, step.args)))
        if is_bound(step, "min") and is_bound(lower := body[step.args[0]], "max"):
            return Step("clip", step.dtype, (*lower.args, step.args[1]))
        return step

    steps = tuple(map(rewritten, body))
    return body if steps == body else prune(steps, len(steps) - 1)


def _suited(spare: list[Array], args: list[Array], step: Step) -> Array | None:
    """One that can take the step's value. Fresh memory costs more than the sums, unless it is very little."""
    for array in spare:
        if array.size > _FEW and array.dtype == step.dtype.carrier and array.shape == np.broadcast(*args).shape:
            return array
    return None


def _as_multiplied(array: Array, source: Step) -> Array:
    return array if source.fn in ("load", "cast") or source.fn.startswith("decode") else convert(array, source.dtype)


def _evaluate_step(step: Step, args: list[Array], frame: Frame, across: Sequence[int]) -> Array:
    match step.fn:
        case "index":
            return frame.positions[step.factors[0]]
        case "microbatch":
            return np.full((1,) * len(frame.shape), frame.microbatch)
        case "replica":
            return np.full((1,) * len(frame.shape), frame.replica)
        case "cast":
            return convert(args[0], step.dtype)
        case "cumsum":
            return np.cumsum(frame.spread(args[0], step.factors), frame.axes[step.factors[0]], step.dtype.carrier)
        case "argsort":
            return np.argsort(frame.spread(args[0], step.factors), frame.axes[step.factors[0]], kind="stable")
    if call := step.call:
        return invoke(call, step.dtype, args, frame, across)
    reduced = [*(frame.axes[factor] for factor in step.factors), *across]
    args = [frame.spread_axes(arg, across) for arg in args] if across else args
    if step.fn == "dot":
        left, right = (frame.mask(arg, step.factors, 0) for arg in args)
        return dot(left, right, tuple(reduced), step.dtype.carrier)
    assert step.combine
    masked = frame.mask(args[-1], step.factors, identity(step.combine, step.dtype))
    if step.fn.startswith("scatter"):
        return _scatter(step, step.combine, args[0], masked, frame, reduced)
    return _reduce(masked, step.combine, reduced)


def _reduce(array: Array, combine: str, axes: Sequence[int]) -> Array:
    ufunc = UFUNCS[combine]
    if any(array.shape[axis] > _SHORT_AXIS for axis in axes):
        if combine == "max" and len(axes) == 1 and array.strides[axes[0]] == array.itemsize and array.size > _FEW:
            # Along rows, as in a softmax, NumPy finds where the largest lies (or a NaN) three times as fast.
            return np.take_along_axis(array, array.argmax(axes[0], keepdims=True), axes[0])
        return ufunc.reduce(array, tuple(axes), array.dtype, keepdims=True)
    # The innermost goes first, or it would be NumPy's inner loop.
    for axis in sorted(axes, key=lambda axis: abs(array.strides[axis])):
        if array.shape[axis] != 1:
            array = reduce(ufunc, np.split(array, array.shape[axis], axis))
    return array


def _scatter(step: Step, combine: str, targets: Array, updates: Array, frame: Frame, summed: list[int]) -> Array:
    """Each core keeps the updates that fall within its own tile of the target factor."""
    axis = frame.axes[step.number]
    bins = frame.shape[axis]
    targets, updates = np.broadcast_arrays(targets - frame.positions[step.number].take([0], axis), updates)
    shape = [bins if a == axis else 1 if a in summed else length for a, length in enumerate(targets.shape)]
    strides = [prod(shape[a + 1 :]) for a in range(len(shape))]
    lanes = np.indices([1 if a == axis else length for a, length in enumerate(shape)], sparse=True)
    first_bin = np.broadcast_to(sum(lane * stride for lane, stride in zip(lanes, strides)), targets.shape)
    mine = (targets >= 0) & (targets < bins)
    result = np.full(prod(shape), identity(combine, step.dtype), step.dtype.carrier)
    UFUNCS[combine].at(result, first_bin[mine] + targets[mine] * strides[axis], updates[mine])
    return result.reshape(shape)
