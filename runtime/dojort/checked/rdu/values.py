"""What the PCUs of a kernel compute of one tile."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from dojort.checked.rdu.boxes import Box, lengths, parts_of, within
from dojort.dtypes import Array, DType
from dojort.kernel.access import Access
from dojort.kernel.body import Body
from dojort.kernel.evaluate import UFUNCS, Frame, evaluate
from dojort.kernel.views import index_error
from dojort.rdu.code import Kernel


def operand(
    access: Access,
    tile: Box,
    shape: Sequence[int],
    dtype: DType,
    held: tuple[Box, Array] | None,
    earlier: Sequence[Array],
) -> Array:
    """With an axis per factor. `held` is the window of a tensor of that `shape`, unless the tile reads only padding."""
    positions, point = _positions(tile), np.zeros((1,) * len(tile), int)
    fill = np.asarray(access.fill, dtype.carrier)
    if held is None:
        return np.broadcast_to(fill, point.shape)
    (box, data), is_padding, chosen = held, point != 0, [point] * len(shape)
    for index in access.indexes:
        length = index.length(shape)
        if index.lookup is None:
            at = sum((step * positions[factor] for factor, step in index.terms), point + index.offset)
            is_padding = is_padding | (at < 0) | (at >= length)
        elif (wrong := (at := earlier[index.lookup])[(at < 0) | (at >= length)]).size:
            raise index_error(wrong[0], length)
        at = np.asarray(at, np.int64)
        for dim in reversed(index.dims):  # Padding reads any element that is held.
            at, chosen[dim] = at // shape[dim], (at % shape[dim] - box[dim].start) % len(box[dim])
    return np.where(is_padding, fill, np.asarray(data[tuple(chosen)], dtype.carrier))


def computed(kernel: Kernel, tile: Box, operands: Sequence[Array], sums: Array | None, is_last: bool) -> Array:
    """Each PCU adds its own part to the `sums` of the tiles and the PCUs before it. An epilogue follows the last."""
    (body, epilogue), rank = kernel.sum_and_epilogue, kernel.rank

    def value_of(steps: Body, arrays: Sequence[Array], box: Box) -> Array:
        frame = Frame(lengths(box), tuple(range(len(box))), _positions(box), kernel.nest.sizes)
        value = evaluate(steps, arrays, frame)
        return value.reshape(value.shape[:rank])

    result = np.zeros(lengths(tile[:rank]), body[-1].dtype.carrier) if sums is None else sums
    for part in parts_of(kernel, tile):
        cut = within(part, tile)
        own = [each[(*(s if n > 1 else slice(None) for s, n in zip(cut, each.shape)), ...)] for each in operands]  # type: ignore[arg-type]
        value = value_of(body, own, part)
        if (combine := body[-1].combine) and (sums is not None or any(each.start for each in cut[rank:])):
            value = UFUNCS[combine](result[cut[:rank]], value)
        result[cut[:rank]] = value
    if epilogue and is_last:
        total = np.expand_dims(result, tuple(range(rank, len(tile))))
        return np.broadcast_to(value_of(epilogue, [*operands, total], tile), result.shape)
    return result


@lru_cache(maxsize=4096)
def _positions(box: Box) -> tuple[Array, ...]:
    return np.ix_(*(np.arange(each.start, each.stop) for each in box))
