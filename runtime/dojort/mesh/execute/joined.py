"""Joins the tiles of all cores and trips, where the instructions show that together they are one op on whole tensors.

A buffer holds windows of a tensor, and an instruction indexes that buffer. Both are affine in the core, the trip and
the place in the tile. If they add up to a function of the op's own positions, the tensor can be read directly, with no
padding or copy. If they do not, as in a faulty program, each function here gives None, and the tiles are cut for real.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import chain, repeat
from math import prod
from operator import lt
from typing import NamedTuple

from dojort.dtypes import Array, convert
from dojort.kernel.access import Access, Index
from dojort.kernel.body import needed_whole
from dojort.kernel.evaluate import Frame
from dojort.kernel.slabs import Slabs
from dojort.kernel.views import affine_view, broadcast, look_up
from dojort.mesh.execute import blocks
from dojort.mesh.execute.memory import Extent, Windows
from dojort.mesh.execute.tape import Tape, Value
from dojort.mesh.instructions import Compute, Fetch, Shards, Store, View, looked_up_factors
from dojort.mesh.split import Split, window

# A loop that looks up more elements than this, as of experts, holds only one trip's at a time.
_ELEMENTS = 2**22


def computed(
    tape: Tape, compute: Compute, operands: Sequence[Extent], loops: int, microbatch: int, replica: int
) -> Windows | None:
    """What all the trips of the `loops` around it write."""
    split, buffer = blocks.shared(compute.split), compute.result.buffer
    rank, read = len(buffer.shape), _operands(compute.operands, operands, split, loops)
    if read is None or not _is_one_op(compute, loops):
        return None
    shapes = [(held.shape, access) for held, access in read]
    slabs = Slabs(compute.body, shapes, Frame.whole(split.sizes, microbatch, replica), rank, buffer.dtype)
    if loops and not slabs.are_small:
        return None
    tensor, depth = tape.add(slabs, *(held.tensor for held, _ in read)), buffer.depth
    if compute.result.whole:
        split, depth = blocks.block_layout(split, rank), 0
    return Windows(tensor, split.sizes[:rank], buffer.dtype, split, blocks.plain_access(rank), depth)


def stored(tape: Tape, store: Store, source: Extent, loops: int) -> Windows | None:
    split, layout, dtype = blocks.shared(store.split), blocks.shared(store.target.layout), store.target.buffer.dtype
    plain = blocks.plain_access(rank := len(layout.sizes))
    is_each_tile_once = store.buffer.depth == loops and _walks(split, loops, range(rank))
    if store.indices or split.sizes[:rank] != layout.sizes or not is_each_tile_once:
        return None
    if (tensor := _tensor(View(store.buffer, plain), source, split, loops, layout.sizes)) is None:
        return None
    if source.dtype != dtype:
        tensor = tape.add(lambda array: convert(array, dtype), tensor)
    return Windows.blocks_of(tensor, dtype, layout)


def looked_up(tape: Tape, fetch: Fetch, source: Extent, indices: Sequence[Extent], loops: int) -> Windows | None:
    split, access, buffer = blocks.shared(fetch.split), fetch.access, fetch.buffer
    moving = access.factors | looked_up_factors(fetch)
    shape = tuple(size if factor in moving else 1 for factor, size in enumerate(split.sizes))
    plain = blocks.shared(Access.plain([factor if factor in moving else None for factor in range(len(shape))]))
    table, read = tensor_of(source, fetch.source), _operands(fetch.indices, indices, split, loops)
    if table is None or read is None or buffer.shape != blocks.window_shape(split, plain):
        return None
    if fetch.ahead or buffer.depth != loops or (loops and prod(shape) > _ELEMENTS):
        return None
    if any(factor in moving for factor, _ in split.loops[loops:]):
        return None
    positions, accesses = Frame.whole(split.sizes).positions, [each for _, each in read]

    def rows(tensor: Array, *arrays: Array) -> Array:
        found = {
            number: affine_view(array, each.indexes, split.sizes, each.fill)
            for number, each, array in zip(access.lookups, accesses, arrays)
        }
        return broadcast(look_up(tensor, access.indexes, positions, found, access.fill, buffer.dtype.carrier), shape)

    return Windows(tape.add(rows, table, *(held.tensor for held, _ in read)), shape, buffer.dtype, split, plain, loops)


def tensor_of(extent: Extent, home: Shards) -> Value | None:
    """The tensor whose blocks these are, if putting them together would only give it back."""
    layout = blocks.shared(home.layout)
    return _tensor(View(home.buffer, blocks.plain_access(len(layout.sizes))), extent, layout, 0, layout.sizes)


def _tensor(view: View, extent: Extent, split: Split, loops: int, shape: tuple[int, ...]) -> Value | None:
    if (read := _operands([view], [extent], split, loops)) is None:
        return None
    ((held, access),) = read
    return held.tensor if held.shape == shape and access.indexes == _in_order(shape) else None


@lru_cache(maxsize=4096)
def _in_order(shape: tuple[int, ...]) -> tuple[Index, ...]:
    return Access.plain([dim if length > 1 else None for dim, length in enumerate(shape)]).indexes


def _walks(split: Split, loops: int, factors: Collection[int]) -> bool:
    """Whether the loops over `factors` are just the first `loops`."""
    return all((factor in factors) == (level < loops) for level, (factor, _) in enumerate(split.loops))


def _is_one_op(compute: Compute, loops: int) -> bool:
    """Whether each tile is a part of the result, or else adds to a total just as the body would."""
    split, body, buffer, last = compute.split, compute.body, compute.result.buffer, compute.body[-1]
    rank, looped = len(buffer.shape), [factor for factor, _ in split.loops[:loops]]
    read = [view.access.factors for view in compute.operands]
    used = set(range(rank)).union(*read, *(step.factors for step in body))
    cut = {*looped, *(axis.factor for axis in split.axes)}
    if cut & needed_whole(body, rank, len(split.sizes)) or not _walks(split, loops, used):
        return False
    if buffer.shape != (split.block if compute.result.whole else split.tile)[:rank]:
        return False
    parts = sum(factor < rank for factor in looped)
    if buffer.depth != (0 if compute.result.whole else parts) or any(factor >= rank for factor in looped[:parts]):
        return False
    if compute.accumulate is None:
        return parts == loops
    is_unrounded = buffer.dtype == last.dtype == last.dtype.wide
    return is_unrounded and last.combine == compute.accumulate and not compute.result.whole


def _operands(
    views: Sequence[View], extents: Sequence[Extent], split: Split, loops: int
) -> list[tuple[Windows, Access]] | None:
    """On the first trip: what each buffer holds windows of, and how the factors of `split` index that tensor."""
    if loops > len(split.loops) or not all(split.sizes) or any(map(lt, blocks.padded_shape(split), split.sizes)):
        return None
    counts, found = tuple(trips for _, trips in split.loops[:loops]), []
    for view, extent in zip(views, extents):
        held, buffer = extent.held, view.buffer
        if not isinstance(held, Windows) or held.depth != buffer.depth or any(extent.trip):
            return None
        if held.trips != counts[: held.depth] or buffer.shape != blocks.window_shape(held.split, held.access):
            return None
        cutting = _Cutting(held.shape, held.split, held.access, held.depth)
        if (indexes := _composed(cutting, split, view.access, view.whole, loops)) is None:
            return None
        found.append((held, Access(indexes, held.access.fill)))
    return found


class _Cutting(NamedTuple):
    """How windows are cut from a tensor of this shape."""

    shape: tuple[int, ...]
    split: Split
    access: Access
    depth: int


@lru_cache(maxsize=8192)
def _composed(cutting: _Cutting, split: Split, access: Access, whole: bool, loops: int) -> tuple[Index, ...] | None:
    """From the factors of `split` into the tensor, where `access` leads from a tile into a window."""
    reach = list(map(min, split.sizes, split.block if whole else split.tile))
    if (pairs := _paired(cutting, access, reach)) is None:
        return None
    cut, indexes = cutting.split, []
    for across, within in pairs:
        theirs, own = defaultdict(int, across.terms), defaultdict(int, within.terms)
        # Each way to move along a factor: the factor, the step along it, and the step along this index of the tensor
        ways = [(factor, 1, own[factor]) for factor, length in enumerate(split.tile) if length > 1]
        for axis, other in zip(split.grid_axes, cut.grid_axes):
            ways += [(axis.factor, split.steps[axis], theirs[other.factor] * cut.steps[other])] * (axis.count > 1)
        fetched = [theirs[factor] * cut.tile[factor] for factor, _ in cut.loops[: cutting.depth]]
        for (factor, trips), moved in zip(split.loops[:loops], chain(fetched, repeat(0))):
            ways += [(factor, split.tile[factor], moved + whole * own[factor] * split.tile[factor])] * (trips > 1)
        ways = [(factor, step, moved) for factor, step, moved in ways if step < split.sizes[factor]]
        terms = {factor: moved for factor, step, moved in ways if step == 1 and moved}
        if any(moved != terms.get(factor, 0) * step for factor, step, moved in ways):
            return None
        indexes.append(Index(across.dims, tuple(sorted(terms.items())), within.offset))
    return tuple(indexes)


def _paired(cutting: _Cutting, access: Access, reach: Sequence[int]) -> list[tuple[Index, Index]] | None:
    """Each index of the tensor, as it moves from window to window, and as a tile moves within the first window."""
    held, indexes = window(cutting.access, cutting.split.tile), cutting.access.indexes
    # Per dimension of the buffer: the index of the tensor that it moves along, and how far
    moves = [(at, stride) for at, run in enumerate(held.runs) for stride, _ in run.dims]
    pairs = {at: (index, Index(index.dims, (), run.start)) for at, (index, run) in enumerate(zip(indexes, held.runs))}
    for index in access.indexes:
        if index.overhangs(held.shape, reach) or index.lookup is not None:
            return None
        if not index.dims:
            continue
        at, stride = moves[index.dims[0]]
        (across, within), held_so_far = pairs[at], held.shape[index.dims[0]]
        for dim in index.dims[1:]:  # A merging reshape: the window must be one stretch of the merged dimensions.
            inner, length = moves[dim][0], indexes[moves[dim][0]].length(cutting.shape)
            is_dense = all(held.runs[each].dims == ((1, held.runs[each].dims[0][1]),) for each in (at, inner))
            is_inside = not indexes[inner].overhangs(cutting.shape, blocks.padded_shape(cutting.split))
            if not (is_dense and is_inside and (held_so_far == 1 or held.shape[dim] == length)):
                return None
            (next_across, next_within), held_so_far = pairs.pop(inner), held_so_far * held.shape[dim]
            across, within = _merged(across, next_across, length), _merged(within, next_within, length)
        moved = tuple((factor, stride * coefficient) for factor, coefficient in index.terms)
        pairs[at] = across, _merged(within, Index((), moved, stride * index.offset), 1)
    return list(pairs.values())


def _merged(outer: Index, inner: Index, length: int) -> Index:
    terms = Counter({factor: coefficient * length for factor, coefficient in outer.terms})
    terms.update(dict(inner.terms))
    return Index(outer.dims + inner.dims, tuple(terms.items()), outer.offset * length + inner.offset)
