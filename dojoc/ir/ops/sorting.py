"""Sorts an axis of any length, as a tree of merges in which no core ever holds more than a run."""

from __future__ import annotations

from math import nan

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import apply, cast, iota, where
from dojoc.ir.ops.indexing import gather_elements
from dojoc.ir.ops.movement import broadcast_to, pad, reshape, slice_axis, transpose, view
from dojoc.ir.ops.reduction import RUN, reduce, scan
from dojort.dtypes import DType
from dojort.kernel.access import Access, Index


def argsort(x: Tensor, axis: int) -> Tensor:
    """Ascending and stable, with NaN last."""
    axis = x.axis(axis)
    length = x.shape[axis]
    if length <= 4 * RUN or not x.size:
        return scan(x, "argsort", axis, DType.I64)
    dims = [*range(axis), *range(axis + 1, x.rank), axis]
    moved = transpose(cast(x, x.dtype.wide), dims)
    total = RUN << ((length - 1) // RUN).bit_length()
    last = nan if x.dtype.is_float else moved.dtype.highest
    keys = pad(reshape(moved, (x.size // length, length)), [(0, 0), (0, total - length)], last)
    order = _sorted_runs(keys, broadcast_to(iota(x.builder, (1, total), 1), keys.shape))
    for level in range((total // RUN).bit_length() - 1):
        merging = gather_elements(keys, order, 1)
        order = _sorted_runs(keys, gather_elements(order, _merged_runs(merging, RUN << level), 1))
    return transpose(reshape(slice_axis(order, 1, 0, length), moved.shape), [dims.index(d) for d in range(x.rank)])


def _sorted_runs(keys: Tensor, order: Tensor) -> Tensor:
    """`order` with each of its runs sorted by the keys that it names."""
    runs = (order.shape[0], order.shape[1] // RUN, RUN)
    within = argsort(reshape(gather_elements(keys, order, 1), runs), 2)
    return reshape(gather_elements(reshape(order, runs), within, 2), order.shape)


def _merged_runs(keys: Tensor, width: int) -> Tensor:
    """Where each run of the merge of two sorted neighbours of this `width` comes from: first the left one's share."""
    rows, pairs, runs = keys.shape[0], keys.shape[1] // (2 * width), 2 * width // RUN

    def along(axis: int, length: int) -> Tensor:
        return iota(keys.builder, [length if dim == axis else 1 for dim in range(4)], axis)

    # An element of the left comes before a boundary if it beats the one of the right that would take its place.
    halves = reshape(keys, (rows, pairs, 2, width))
    outer = Index((0,), ((0, 1),)), Index((1,), ((1, 1),))
    mirrored = Access((*outer, Index((2,), (), 1), Index((3,), ((2, RUN), (3, -1)), -1)))
    left, right = slice_axis(halves, 2, 0, 1), view(halves, (rows, pairs, runs + 1, width), mirrored)
    rival = along(2, runs + 1) * RUN - 1 - along(3, width)
    wins = (rival >= 0) & ((rival >= width) | (left <= right) | apply("ne", right, right))
    taken = reduce(cast(wins, DType.I64), "add", [3], keepdims=True)
    start, stop, place = slice_axis(taken, 2, 0, -1), slice_axis(taken, 2, 1, None), along(3, RUN)
    source = where(start + place < stop, start, width + along(2, runs) * RUN - stop) + place
    return reshape(source + along(1, pairs) * (2 * width), keys.shape)
