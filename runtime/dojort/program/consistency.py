"""Whether the parts of a stored program fit together. Whether it computes anything sensible shows when it runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import isfinite, prod
from pathlib import Path

from dojort.errors import DojocError, ProgramError
from dojort.kernel.access import Access
from dojort.kernel.body import ARITIES, COMBINES, Body
from dojort.machine.model import Machine
from dojort.program.code import Band, Code, Facts, Port, Stage
from dojort.program.instructions import Buffer, Compute, Fetch, Instruction, Loop, Shards, Store, walk
from dojort.program.split import Split

_LARGEST = 2**62  # Positions and sizes are computed in int64.


class InconsistentError(ValueError):
    pass


@contextmanager
def blaming_file(path: str | Path) -> Iterator[None]:
    """Not every contradiction within a file that was edited can be found without following its instructions."""
    try:
        yield
    except (DojocError, OSError):
        raise
    except Exception as error:
        if isinstance(error, MemoryError):
            raise ProgramError(f"{path} needs more memory than this host has, or is damaged ({error})") from error
        raise ProgramError(
            f"{path} is damaged: its instructions do not fit together ({type(error).__name__}: {error}). "
            "Compile it again. If it is just as dojoc wrote it, this is a bug."
        ) from error


def check_consistency(code: Code) -> None:
    stages = code.stages
    require(bool(stages) and {len(stage.bands) for stage in stages} == {code.replicas} != {0}, "stages lack bands")
    steps = sum(len(stage.schedule) for stage in stages)
    require(1 <= code.microbatches <= max(steps, 1), "it has {} micro-batches", code.microbatches)
    check_facts(code.facts)
    for number, stage in enumerate(stages):
        try:
            _StageCheck(code, stage).run()
        except InconsistentError as error:
            raise InconsistentError(f"in stage {number}, {error}") from None
    for link in code.links:
        for number, section, side in ((link.source, link.after, "outputs"), (link.target, link.before, "inputs")):
            exists = number in range(len(stages)) and section in stages[number].runs
            require(exists and link.name in getattr(stages[number], side), "the link {!r} lacks an end", link.name)
    for name, port in code.inputs.items():
        _check_port(code, name, port, [stage.inputs[name] for stage in stages if name in stage.inputs])
    for name, port in code.outputs.items():
        homes = [stage.outputs[name] for stage in stages if name in stage.outputs]
        require(bool(homes), "no stage gives the output {!r}", name)
        _check_port(code, name, port, homes[:1])
    for key, name in code.state_dict.items():
        require(name in code.images, "no array holds {!r}", key)


def check_facts(facts: Facts) -> None:
    figures = (facts.flops, facts.recomputed_flops, facts.bound_seconds)
    require(all(0 <= figure < 1e100 for figure in figures), "its flops or its bound are not possible")
    require(all(isfinite(each or 0) for each in (facts.solver_gap, facts.predicted_seconds)), "its gap is not finite")


def require(holds: bool, message: str, *details: object) -> None:
    if not holds:
        raise InconsistentError(message.format(*details))


def is_shape(lengths: Sequence[int]) -> bool:
    return min(lengths, default=0) >= 0 and prod(filter(None, lengths)) < _LARGEST


def _check_port(code: Code, name: str, port: Port, homes: Iterable[Shards]) -> None:
    require(is_shape(port.shape) and port.batch_dim in (None, *range(len(port.shape))), "{!r} has no shape", name)
    for home in homes:
        parts = code.replicas * code.microbatches
        whole = tuple(n * (parts if dim == port.batch_dim else 1) for dim, n in enumerate(home.layout.sizes))
        require(whole == port.shape, "{!r} has the shape {}, but is stored as {}", name, port.shape, whole)


def _check_band(machine: Machine, band: Band) -> None:
    height, mesh = machine.die.rows, band.mesh
    inside = 0 <= band.first_row < band.first_row + band.rows <= height * machine.die_rows
    aligned = band.first_row % height + band.rows <= height or band.first_row % height == band.rows % height == 0
    require(inside and aligned, "{} rows from row {} are not a band of the machine", band.rows, band.first_row)
    die, cores = machine.band(band.first_row, band.rows).die, set(mesh.table)
    is_full = mesh.die_rows > 0 and 0 < mesh.die_rows * mesh.die_columns == len(cores) == len(mesh.table)
    is_live = cores.isdisjoint(die.dead) and all(0 <= x < die.columns and 0 <= y < die.rows for x, y in cores)
    require(is_full and is_live, "its mesh is not {} x {} live cores", mesh.die_rows, mesh.die_columns)


class _StageCheck:
    def __init__(self, code: Code, stage: Stage) -> None:
        self._code, self._stage = code, stage
        for band in stage.bands:
            _check_band(code.machine, band)
        meshes = [(band.mesh, code.machine_of(band)) for band in stage.bands]
        self._sides = {
            "y": min(mesh.die_rows * machine.die_rows for mesh, machine in meshes),
            "x": min(mesh.die_columns * machine.die_columns for mesh, machine in meshes),
        }
        self._capacities = {"sram": code.machine.core.sram, "dram": code.machine.dram_bytes}
        # Repeated layers are checked once.
        self._split, self._access, self._body = cache(self._check_split), cache(check_access), cache(check_body)

    def run(self) -> None:
        stage = self._stage
        for section, microbatch in stage.schedule:
            exists = section in range(len(stage.sections)) and microbatch in range(self._code.microbatches)
            require(exists, "the schedule runs section {} of micro-batch {}, which it lacks", section, microbatch)
        for total in stage.totals:
            require(total.section in stage.runs and total.combine in COMBINES, "an all-reduce is malformed")
        require(stage.state.keys() <= stage.images.keys(), "some state has no array to start from")
        require(all(stage.layers), "a layer has no name")
        named = (stage.inputs, stage.outputs, stage.images, stage.state)
        for home in (*(h for homes in named for h in homes.values()), *stage.zeroed, *(t.home for t in stage.totals)):
            self._shards(home)
        self._instructions((*stage.setup, *stage.instructions), 0)

    def _instructions(self, instructions: Sequence[Instruction], depth: int) -> None:
        for each in instructions:
            require(0 <= each.origin < len(self._stage.layers), "a {} is of an unknown layer", each.kind)
            if isinstance(each, Loop):
                splits = (inner.split for inner in walk(each.body) if isinstance(inner, Fetch | Store | Compute))
                counts = {trips for split in splits for _, trips in split.loops[depth : depth + 1]}
                require(each.trips in counts, "a loop has {} trips, but its body is cut for others", each.trips)
                self._instructions(each.body, depth + 1)
            elif isinstance(each, Fetch | Store | Compute):
                try:
                    self._instruction(each)
                except InconsistentError as error:
                    layer = self._stage.layers[each.origin][0]
                    raise InconsistentError(f"in a {each.kind} of the layer {layer!r}, {error}") from None

    def _instruction(self, each: Fetch | Store | Compute) -> None:
        self._split(each.split)
        factors = len(each.split.sizes)
        if isinstance(each, Store):
            self._buffer(each.buffer)
            self._shards(each.target)
            sizes = each.target.layout.sizes
            require(each.split.sizes[: len(sizes)] == sizes, "its tiles are not those of its target")
            require(each.combine in (None, *COMBINES), "nothing is combined by {!r}", each.combine)
            return
        if isinstance(each, Fetch):
            views = each.indices
            self._buffer(each.buffer)
            self._shards(each.source)
            self._access(each.access, len(each.source.layout.sizes), factors)
            require(len(each.access.lookups) == len(views), "its lookups and its indices differ in number")
        else:
            views = (*each.operands, each.result)
            self._body(each.body, len(each.operands), factors)
            require(each.accumulate in (None, *COMBINES), "nothing is accumulated by {!r}", each.accumulate)
            if each.scratch:
                self._buffer(each.scratch)
        for view in views:
            self._buffer(view.buffer)
            self._access(view.access, len(view.buffer.shape), factors)

    def _shards(self, home: Shards) -> None:
        self._buffer(home.buffer)
        self._split(home.layout)
        require(home.buffer.shape == home.layout.tile, "a tensor's buffer is not the shape of its blocks")

    def _buffer(self, buffer: Buffer) -> None:
        is_sound = is_shape(buffer.shape) and min(buffer.slots, buffer.copies) > 0 and buffer.depth >= 0
        require(is_sound, "the buffer at {:#x} has no possible shape", buffer.address)
        fits = 0 <= buffer.address <= self._capacities[buffer.space] - buffer.bytes
        require(fits, "the buffer at {:#x} lies outside the {}", buffer.address, buffer.space.upper())

    def _check_split(self, split: Split) -> None:
        factors = range(len(split.sizes))
        is_sound = len(split.tile) == len(factors) and is_shape(split.tile) and min(split.sizes, default=0) >= 0
        # A weight that stays in SRAM is loaded with the padding of its loop.
        is_sound = is_sound and all(length <= 2 * size + 1 for length, size in zip(split.tile, split.sizes))
        require(is_sound, "the sizes {} cannot be cut into tiles of {}", split.sizes, split.tile)
        for factor, trips in split.loops:
            require(factor in factors and 1 <= trips <= split.sizes[factor], "no factor takes {} trips", trips)
        for side, length in self._sides.items():
            axes = sorted((axis.stride, axis.count) for axis in split.axes if axis.side == side)
            nested = all(
                count > 0 and stride == prod(n for _, n in axes[:at]) for at, (stride, count) in enumerate(axes)
            )
            require(
                nested and prod(count for _, count in axes) <= length, "its cuts along {} do not fit the mesh", side
            )
        require(all(axis.factor in factors for axis in split.axes), "it cuts a factor that it lacks")
        for factor, (size, block) in enumerate(zip(split.sizes, split.block)):
            covered = block * prod(axis.count for axis in split.axes_of(factor))
            require(size <= covered < _LARGEST, "its tiles cover {} of {} positions", covered, size)


def check_access(access: Access, rank: int, factors: int) -> None:
    dims = sorted(dim for index in access.indexes for dim in index.dims)
    require(dims == list(range(rank)), "an access does not index each of {} dimensions once", rank)
    for index in access.indexes:
        known = all(0 <= factor < factors and 0 < abs(coefficient) < _LARGEST for factor, coefficient in index.terms)
        require(known and abs(index.offset) < _LARGEST, "an access has a term that is not possible")


def check_body(body: Body, operands: int, factors: int) -> None:
    require(bool(body), "its body is empty")
    for position, step in enumerate(body):
        arity = len(step.call.inputs) if step.fn == "call" and step.call else ARITIES.get(step.fn)
        require(arity == len(step.args), "there is no function {!r} of {} arguments", step.fn, len(step.args))
        numbers = {"load": operands, "scatter": factors}.get(step.fn.partition("_")[0])
        is_sound = (
            all(0 <= arg < position for arg in step.args)
            and all(0 <= factor < factors for factor in step.factors)
            and (numbers is None or (isinstance(step.value, int) and 0 <= step.value < numbers))
        )
        require(is_sound, "its step {} names a step, a factor or an operand that it lacks", position)
