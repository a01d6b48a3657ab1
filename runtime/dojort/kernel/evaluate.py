"""Evaluates a body with NumPy, on one tile or on the tiles of many cores at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dojort.dtypes import Array, Scalar, convert
from dojort.kernel.body import Body, Step, identity
from dojort.kernel.invoke import invoke
from dojort.kernel.product import dot
from dojort.kernel.rewrite import with_fewer_passes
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
# BLAS sums a row five times as fast as NumPy, whose pairwise sums round less in rows longer than this.
_ONES = np.ones(2**12, np.float32)

# NumPy reduces a short axis (a pooling window) far more slowly than it combines that many slices.
_SHORT_AXIS = 8

# A step's position, its function, what picks its arguments from the steps' values, and the steps that it reads last
_Call = tuple[int, Callable[..., Array], Callable[[list[Any]], Sequence[Array]], list[int]]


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
            if padding := self.padding(factor):
                array = padding.filled(array, neutral)
        return array

    def padding(self, factor: int) -> _Padding | None:
        if factor not in self._paddings:
            self._paddings[factor] = _Padding.of(self.positions[factor] >= self.sizes[factor])
        return self._paddings[factor]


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


@np.errstate(all="ignore")  # Padding lanes hold anything.
def evaluate(body: Body, operands: Sequence[Array], frame: Frame, across: Sequence[int] = ()) -> Array:
    """The last step's value, not yet rounded to the type that stores it. That step also reduces the axes `across`."""
    return Evaluator(body, frame, across)(operands)


class Evaluator:
    """`evaluate`, for operands that keep their shapes. The caller silences NumPy's warnings.

    The first evaluation chooses the NumPy calls, and later ones repeat them.
    """

    def __init__(self, body: Body, frame: Frame, across: Sequence[int] = ()) -> None:
        self._body, self._frame, self._across = with_fewer_passes(body, frame.sizes), frame, across
        self._loads = [(at, step.number, step.dtype.carrier) for at, step in enumerate(self._body) if step.fn == "load"]
        self._constants: list[Any] = [
            np.asarray(step.value).astype(step.dtype.carrier) if step.fn == "const" else None for step in self._body
        ]
        self._calls: list[_Call] | None = None

    def __call__(self, operands: Sequence[Array]) -> Array:
        values = self._constants.copy()
        for position, number, carrier in self._loads:
            values[position] = np.asarray(operands[number], carrier)
        if self._calls is None:
            self._calls = self._first_calls(values)
        else:
            for position, function, arguments, spent in self._calls:
                values[position] = function(*arguments(values))
                for arg in spent:
                    values[arg] = None
        return self._in_frame(values[-1])

    def _in_frame(self, array: Array) -> Array:
        """Constants have no axes, with which NumPy starts sooner."""
        return array if array.ndim else array.reshape((1,) * len(self._frame.shape))

    def _first_calls(self, values: list[Any]) -> list[_Call]:
        body, calls = self._body, []
        last_use = {arg: position for position, step in enumerate(body) for arg in step.args}
        private: set[int] = set()  # Steps whose arrays nothing else shares
        for position, step in enumerate(body):
            if step.fn in ("load", "const"):
                continue
            spent = [arg for arg in step.args if last_use[arg] == position]
            function, args = _APPLIED.get(step.fn) or self._function(position, values), step.args
            if step.fn in _IN_PLACE and (step.dtype.is_float or step.fn in ("add", "sub", "mul")):
                spare = [arg for arg in spent if arg in private and _can_hold(values[arg], step, values)]
                function, args = _IN_PLACE[step.fn], (*args, *spare[:1])
            value = function(*[values[arg] for arg in args])
            values[position] = np.asarray(value, step.dtype.carrier)
            if values[position] is not value:
                function = partial(_as_array, step.dtype.carrier, function)
            calls.append((position, function, _getter(args), spent))
            if step.fn in _FRESH or (step.fn == "cast" and step.dtype.carrier != body[step.args[0]].dtype.carrier):
                private.add(position)
            else:  # Its result may be a view of an argument.
                private.difference_update(step.args)
            for arg in spent:
                values[arg] = None
        return calls

    def _function(self, position: int, values: Sequence[Array]) -> Callable[..., Array]:
        """Of a step that is not just a scalar function."""
        step, frame, sources = self._body[position], self._frame, [self._body[a] for a in self._body[position].args]
        across = self._across if position == len(self._body) - 1 else ()
        if step.fn == "cast":
            is_plain = step.dtype.numpy == step.dtype.carrier
            return partial(np.asarray, dtype=step.dtype.numpy) if is_plain else partial(convert, dtype=step.dtype)
        if step.fn != "dot" and not step.fn.startswith("reduce"):
            return lambda *args: _evaluate_step(step, list(map(self._in_frame, args)), frame, across)
        assert step.combine
        axes, neutral = (*(frame.axes[factor] for factor in step.factors), *across), identity(step.combine, step.dtype)
        combined = partial(_reduce, combine=step.combine, axes=axes)
        if step.fn == "dot":
            combined = partial(dot, summed=axes, dtype=step.dtype.carrier, largest=step.number if step.value else 0)

        def terms(array: Array, source: Step) -> Array:
            array = self._in_frame(as_multiplied(array, source) if step.fn == "dot" else array)
            return frame.mask(frame.spread_axes(array, across), step.factors, neutral)

        is_padded = any(frame.padding(factor) for factor in step.factors)
        if not is_padded and all(terms(values[arg], self._body[arg]) is values[arg] for arg in step.args):
            return combined
        return lambda *args: combined(*map(terms, args, sources))


def _getter(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Array]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _as_array(dtype: np.dtype[Any], function: Callable[..., Array], *args: Array) -> Array:
    return np.asarray(function(*args), dtype)


def _can_hold(array: Array, step: Step, values: Sequence[Array]) -> bool:
    """The step's value. Fresh memory costs more than the sums."""
    is_alike = array.size > 1 and array.dtype == step.dtype.carrier
    return is_alike and array.shape == np.broadcast(*(values[arg] for arg in step.args)).shape


def as_multiplied(array: Array, source: Step) -> Array:
    return array if source.fn in ("load", "cast") or source.fn.startswith("decode") else convert(array, source.dtype)


def _evaluate_step(step: Step, args: list[Array], frame: Frame, across: Sequence[int]) -> Array:
    match step.fn:
        case "index":
            return frame.positions[step.factors[0]]
        case "microbatch":
            return np.full((1,) * len(frame.shape), frame.microbatch)
        case "replica":
            return np.full((1,) * len(frame.shape), frame.replica)
        case "cumsum":
            return np.cumsum(frame.spread(args[0], step.factors), frame.axes[step.factors[0]], step.dtype.carrier)
        case "argsort":
            return np.argsort(frame.spread(args[0], step.factors), frame.axes[step.factors[0]], kind="stable")
    if call := step.call:
        return invoke(call, step.dtype, args, frame, across)
    reduced = [*(frame.axes[factor] for factor in step.factors), *across]
    args = [frame.spread_axes(arg, across) for arg in args] if across else args
    assert step.combine
    masked = frame.mask(args[-1], step.factors, identity(step.combine, step.dtype))
    return _scatter(step, step.combine, args[0], masked, frame, reduced)


def _reduce(array: Array, combine: str, axes: Sequence[int]) -> Array:
    ufunc = UFUNCS[combine]
    if any(array.shape[axis] > _SHORT_AXIS for axis in axes):
        if len(axes) == 1 and array.strides[axes[0]] == array.itemsize and array.size > _FEW:
            (axis,), length = axes, array.shape[axes[0]]
            if combine == "max":  # As in a softmax. NumPy finds where the largest lies (or a NaN) three times as fast.
                return np.take_along_axis(array, array.argmax(axis, keepdims=True), axis)
            if combine == "add" and array.dtype == _ONES.dtype and length <= _ONES.size:
                return np.vecdot(array.swapaxes(axis, -1), _ONES[:length])[..., None].swapaxes(axis, -1)
        return ufunc.reduce(array, tuple(axes), array.dtype, keepdims=True)
    if len(axes) == 2 and array.size > _FEW:
        array = _pooled(array, ufunc, *sorted(axes, key=array.strides.__getitem__))
    # The innermost goes first, or it would be NumPy's inner loop.
    for axis in sorted(axes, key=lambda axis: abs(array.strides[axis])):
        if array.shape[axis] != 1:
            array = reduce(ufunc, np.split(array, array.shape[axis], axis))
    return array


def _pooled(windows: Array, ufunc: np.ufunc, across: int, down: int) -> Array:
    """Windows that lie side by side in an image are combined by its whole rows, at every place. Others stay as is."""
    shape, strides, size = list(windows.shape), list(windows.strides), windows.itemsize
    kept = [axis for axis, length in enumerate(shape) if length > 1 and axis not in (across, down)]
    beside = [axis for axis in kept if strides[axis] in range(size, size * shape[across] + 1, size)]
    if strides[across] != size or len(beside) != 1 or 1 in (shape[down], shape[across]):
        return windows
    axis, step = beside[0], strides[beside[0]] // size
    shape[axis], shape[across] = 1, (shape[axis] - 1) * step + shape[across]
    rows = reduce(ufunc, np.split(as_strided(windows, shape, strides), shape[down], down))
    flat, starts = rows.ravel("K"), [tap * rows.strides[across] // size for tap in range(windows.shape[across])]
    totals = reduce(ufunc, (flat[start:][: flat.size - starts[-1]] for start in starts))
    shape, strides = list(windows.shape), list(rows.strides)
    shape[down], shape[across], strides[axis] = 1, 1, step * strides[across]
    return as_strided(totals, shape, strides).copy("K")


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
