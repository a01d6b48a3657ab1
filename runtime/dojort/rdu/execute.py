"""Computes values by streaming tiles through the buffers, with one NumPy call per tile for all of a kernel's PCUs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from operator import add

import numpy as np

from dojort.dtypes import Array, as_stored, convert
from dojort.errors import DojocError, ProgramError
from dojort.kernel.access import Access
from dojort.kernel.body import Body
from dojort.kernel.evaluate import UFUNCS, Frame, evaluate
from dojort.kernel.views import affine_view, look_up
from dojort.rdu import tiles
from dojort.rdu.clock import RduTiming
from dojort.rdu.code import Home, Kernel, Load, RduCode, Section, Store, Table
from dojort.rdu.memory import Memory, Piece, Ring
from dojort.rdu.pipeline import Schedule
from dojort.rdu.rules import node_name
from dojort.rdu.wiring import Stream, Wiring


class RduSystem:
    """The memories of all ranks. The clock gives only the order in which nodes fire."""

    def __init__(self, code: RduCode, timing: RduTiming, memories: list[Memory]) -> None:
        self._code, self._timing, self._memories = code, timing, memories

    @staticmethod
    def loaded(code: RduCode, timing: RduTiming, array: Callable[[str], Array]) -> RduSystem:
        system = RduSystem(code, timing, [Memory(rank, code.ranks) for rank in range(code.ranks)])
        for name, home in code.images.items():
            system._put(home, array(name))
        return system

    def stepped(self, feeds: Mapping[str, Array]) -> RduSystem:
        """The system after one more step. This one stays as it is, so a step that fails loses nothing."""
        code = self._code
        system = RduSystem(code, self._timing, [memory.copy() for memory in self._memories])
        for name, home in code.input_homes.items():
            system._put(home, feeds[name])
        wirings = [Wiring(configuration, code.ranks) for configuration in code.configurations]
        for section, time in zip(code.sections, self._timing.times):
            _SectionRun(section, wirings[section.configuration], system._memories).run(time.schedule)
        return system

    def output(self, name: str) -> Array:
        return self._get(self._code.output_homes[name])

    def state(self, name: str) -> Array | None:
        """None for an array that no step changes."""
        home = self._code.images[name]
        return self._get(home).astype(home.tensor.dtype.numpy, copy=False) if name in self._code.state else None

    def _put(self, home: Home, array: Array) -> None:
        whole = as_stored(array, home.tensor.dtype)
        if whole.size < prod(home.tensor.shape):  # An update will extend it.
            whole = np.pad(whole, [(0, room - length) for room, length in zip(home.tensor.shape, whole.shape)])
        for memory in self._memories:
            memory.put(home, whole)

    def _get(self, home: Home) -> Array:
        tensor = home.tensor
        if 0 in tensor.shape:
            return np.zeros(tensor.shape, tensor.dtype.carrier)
        if tensor.shard is None:
            return self._memories[-1].own(home).data
        return np.concatenate([memory.own(home).data for memory in self._memories], tensor.shard)


def host_bytes(code: RduCode) -> float:
    """What computing values holds at the least: the arrays, and the tensors of the largest section."""

    def size(home: Home) -> float:
        return float(np.prod(home.tensor.shape, dtype=float)) * home.tensor.dtype.carrier.itemsize

    arrays = set(code.images.values())
    sections = (set(map(Home, code.configurations[s.configuration].tensors, s.addresses)) for s in code.sections)
    return sum(map(size, arrays)) + max((sum(map(size, homes - arrays)) for homes in sections), default=0)


class _SectionRun:
    def __init__(self, section: Section, wiring: Wiring, memories: Sequence[Memory]) -> None:
        self._section, self._wiring, self._memories = section, wiring, memories
        self._homes = list(map(Home, wiring.configuration.tensors, section.addresses))
        self._origins = dict(section.origins)
        self._rings = {s: [Ring(s.buffer.bytes, s.element_bytes) for _ in memories] for s in wiring.streams}
        self._inputs: dict[int, dict[int, Stream]] = defaultdict(dict)
        self._outputs: dict[int, list[Stream]] = defaultdict(list)
        for stream in wiring.streams:
            self._inputs[stream.reader][stream.input] = stream
            self._outputs[stream.source].append(stream)
            self._release(stream, 0)
        kernels = wiring.configuration.kernels
        self._extents = {number: tiles.extents(kernel.nest, wiring.ranks) for number, kernel in kernels.items()}
        self._windows = {
            number: [tiles.windows(k.nest, each.access, wiring.source(each.feed)[0], wiring.ranks) for each in k.inputs]
            for number, k in kernels.items()
        }
        self._sums: dict[tuple[int, int], Piece] = {}  # By kernel and rank
        stores = (node for node in wiring.configuration.nodes if isinstance(node, Store) and node.dim is not None)
        # For each kernel whose tiles are rows to store: their positions, by rank and tile
        self._positions: dict[int, dict[tuple[int, int], Array]] = {store.buffer.source: {} for store in stores}

    def run(self, schedule: Schedule) -> None:
        configuration = self._wiring.configuration
        nodes = configuration.nodes
        written = [(memory, tensor) for tensor in configuration.written for memory in self._memories]
        for memory, tensor in written:
            memory.begin_writing(self._homes[tensor], tensor in configuration.read)
        numbers = np.repeat(np.arange(len(nodes)), self._wiring.firings)
        firings = np.concatenate([np.arange(count) for count in self._wiring.firings])
        order = np.concatenate([schedule.starts(number) for number in range(len(nodes))]).argsort(kind="stable")
        for number, firing in zip(numbers[order].tolist(), firings[order].tolist()):
            try:
                match node := nodes[number]:
                    case Load():
                        self._load(number, node, firing)
                    case Kernel():
                        self._compute(number, node, firing)
                    case Store():
                        self._store(number, node, firing)
            except DojocError as error:
                raise type(error)(f"in {node_name(configuration, self._section.layers, number)}: {error}") from None
        for memory, tensor in written:
            memory.end_writing(self._homes[tensor])

    def _load(self, number: int, load: Load, firing: int) -> None:
        boxes, home, row = self._wiring.loaded(load)[0], self._homes[load.tensor], self._staging_row(load, firing)
        origin = self._origins.get(load.tensor, (0,) * len(home.tensor.shape))
        for rank, memory in enumerate(self._memories if row or not load.prefetch else ()):
            start, stop = boxes.of(rank, firing)
            shape = [max(b - a, 0) for a, b in zip(start, stop)]
            if not all(shape):
                data = np.zeros(shape, load.dtype.carrier)
            elif row and not load.prefetch:
                data = memory.read(row[0], [row[1], 0], [row[1] + 1, prod(shape)]).reshape(shape)
            else:
                data = memory.read(home, *(list(map(add, corner, origin)) for corner in (start, stop)))
                data = data if load.dtype == home.tensor.dtype else convert(data, load.dtype)
            if row and load.prefetch:
                padded = np.pad(data.ravel(), (0, row[0].tensor.shape[1] - data.size))
                memory.write(row[0], Piece([row[1], 0], padded[None]))
            elif all(shape):
                self._send(number, rank, firing, Piece(start, data))

    def _staging_row(self, load: Load, tile: int) -> tuple[Home, int] | None:
        if load.staging is None:
            return None
        rows = (home := self._homes[load.staging]).tensor.shape[0]
        row, rest = divmod(tile * rows, prod(load.nest.trips(self._wiring.ranks)))
        return (home, row) if rest < rows else None

    def _store(self, number: int, store: Store, firing: int) -> None:
        for rank, (memory, ring) in enumerate(zip(self._memories, self._rings[self._inputs[number][0]])):
            for piece in ring.release(firing + 1):
                if store.dim is None:
                    memory.write(self._homes[store.tensor], piece)
                else:
                    positions = self._positions[store.buffer.source].pop((rank, firing))
                    memory.write_rows(self._homes[store.tensor], piece, store.dim, positions)

    def _compute(self, number: int, kernel: Kernel, firing: int) -> None:
        ranks, (body, epilogue) = range(len(self._memories)), kernel.sum_and_epilogue
        tile, left = divmod(firing + 1, self._wiring.firings[number] // self._wiring.tiles[number])
        combine = body[-1].combine
        for rank in ranks:
            start, stop = self._extents[number].of(rank, firing)
            if _is_filled(start, stop):
                operands, frame = self._operands(number, kernel, rank, firing)
                piece = Piece(start[: kernel.rank], _evaluated(body, operands, frame, kernel.rank))
                if earlier := self._sums.get((number, rank)):
                    piece = _combined([earlier, piece], combine)
                if epilogue and not left:
                    sums = piece.data.reshape(piece.data.shape + (1,) * (len(start) - kernel.rank))
                    piece = Piece(piece.start, _evaluated(epilogue, [*operands, sums], frame, kernel.rank))
                self._sums[number, rank] = piece
        for stream in self._inputs[number].values():
            self._release(stream, firing + 1)
        if left:
            return
        made = {rank: self._sums.pop((number, rank)) for rank in ranks if (number, rank) in self._sums}
        shard = kernel.nest.shard
        if kernel.shares and shard is not None and shard >= kernel.rank:
            made = {0: _combined(list(made.values()), combine)}
        for maker, piece in made.items():
            rounded = Piece(piece.start, convert(piece.data, kernel.dtype))
            for rank in ranks if kernel.shares else [maker]:
                self._send(number, rank, tile - 1, rounded)

    def _operands(self, number: int, kernel: Kernel, rank: int, firing: int) -> tuple[list[Array], Frame]:
        start, stop = self._extents[number].of(rank, firing)
        lengths = tuple(b - a for a, b in zip(start, stop))
        positions = tuple(at + first for at, first in zip(np.indices(lengths, sparse=True), start))
        operands: list[Array] = []
        for at, (each, boxes) in enumerate(zip(kernel.inputs, self._windows[number])):
            low, high = boxes.of(rank, firing)
            shape, dtype = self._wiring.source(each.feed)
            if not _is_filled(low, high):
                operands.append(np.full((1,) * len(lengths), each.access.fill, dtype.carrier))
                continue
            if isinstance(each.feed, Table):
                data = self._memories[rank].own(self._homes[each.feed.tensor])
                if not data.holds(low, high):
                    raise ProgramError(f"rank {rank} looks up rows that another rank holds")
                window = data.view(low, high)
            else:
                stream = self._inputs[number][at]
                window = self._rings[stream][rank].window(low, high, stream.needs.last[firing])
            if each.access.lookups:
                indexes = _shifted(each.access, shape, low, [0] * len(start)).indexes
                operands.append(look_up(window, indexes, positions, dict(enumerate(operands)), each.access.fill))
            else:
                indexes = _shifted(each.access, shape, low, start).indexes
                operands.append(affine_view(window, indexes, lengths, each.access.fill))
        if number in self._positions:
            self._positions[number][rank, firing] = operands[0].reshape(operands[0].shape[: kernel.rank]).copy()
        return operands, Frame(lengths, tuple(range(len(lengths))), positions, kernel.nest.sizes)

    def _send(self, number: int, rank: int, tile: int, piece: Piece) -> None:
        for stream in self._outputs[number]:
            dtype = stream.buffer.dtype
            self._rings[stream][rank].push(tile, Piece(piece.start, convert(piece.data, dtype)) if dtype else piece)

    def _release(self, stream: Stream, firing: int) -> None:
        for ring in self._rings[stream]:
            ring.release(int(stream.needs.kept[firing]))


def _evaluated(body: Body, operands: Sequence[Array], frame: Frame, rank: int) -> Array:
    result = evaluate(body, operands, frame)
    return np.broadcast_to(result.reshape(result.shape[:rank]), frame.shape[:rank])


def _is_filled(start: Sequence[int], stop: Sequence[int]) -> bool:
    return all(a < b for a, b in zip(start, stop))


def _combined(pieces: Sequence[Piece], combine: str | None) -> Piece:
    if combine is None:
        raise ProgramError("it cuts a factor that its body needs whole")
    with np.errstate(all="ignore"):
        return Piece(pieces[0].start, np.asarray(reduce(UFUNCS[combine], (piece.data for piece in pieces))))


def _shifted(access: Access, shape: Sequence[int], corner: Sequence[int], origin: Sequence[int]) -> Access:
    """Into a window that starts at `corner`, from a tile that starts at `origin`."""
    indexes = []
    for index in access.indexes:
        skipped = 0
        for dim in index.dims:
            skipped = skipped * shape[dim] + corner[dim]
        moved = sum(coefficient * origin[factor] for factor, coefficient in index.terms)
        indexes.append(replace(index, offset=index.offset + moved - skipped))
    return Access(tuple(indexes), access.fill)
