"""Whether the parts of a stored mesh program fit together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod

from dojort.kernel.body import COMBINES
from dojort.machine.mesh import Mesh
from dojort.machine.model import Machine
from dojort.machine.region import faults_of
from dojort.mesh.code import Code, Link, Stage
from dojort.mesh.instructions import (
    Buffer,
    Compute,
    Exchange,
    Fetch,
    Instruction,
    Loop,
    Ready,
    Repeat,
    Shards,
    Store,
    walk,
)
from dojort.mesh.split import Split
from dojort.mesh.turns import all_buffers, exchanges_in, turn_of
from dojort.program.consistency import (
    LARGEST,
    InconsistentError,
    check_access,
    check_body,
    check_facts,
    is_shape,
    require,
)
from dojort.program.facts import Port


def check_consistency(code: Code) -> None:
    stages = code.stages
    require(bool(stages) and {len(stage.regions) for stage in stages} == {code.replicas} != {0}, "stages lack regions")
    steps = sum(len(stage.schedule) for stage in stages)
    require(1 <= code.microbatches <= max(steps, 1), "it has {} micro-batches", code.microbatches)
    check_facts(code.facts)
    for fault in faults_of(code.machine, (region for stage in stages for region in stage.regions)):
        raise InconsistentError(fault)
    for number, stage in enumerate(stages):
        try:
            _StageCheck(code, stage).run()
        except InconsistentError as error:
            raise InconsistentError(f"in stage {number}, {error}") from None
    for link in code.links:
        _check_link(code, link)
    for name, cut in code.sharded.items():
        shapes = [stage.images[name].layout.sizes for stage in stages if name in stage.images]
        require(bool(shapes), "no stage holds the sharded {!r}", name)
        for shape in shapes:
            _check_shard(cut.whole_shape(shape), shape, cut.dim, code.replicas)
    for name, port in code.inputs.items():
        _check_port(code, name, port, [stage.inputs[name] for stage in stages if name in stage.inputs])
    for name, port in code.outputs.items():
        homes = [stage.outputs[name] for stage in stages if name in stage.outputs]
        require(bool(homes), "no stage gives the output {!r}", name)
        _check_port(code, name, port, homes[:1])
    for key, name in code.state_dict.items():
        require(name in code.images, "no array holds {!r}", key)


def _check_link(code: Code, link: Link) -> None:
    for number, side in ((link.source, "outputs"), (link.target, "inputs")):
        exists = number in range(len(code.stages)) and link.name in getattr(code.stages[number], side)
        require(exists, "the link {!r} lacks an end", link.name)
    forms = {(home.layout.sizes, home.buffer.dtype) for home in code.ends_of(link)}
    require(len(forms) == 1 and link.source != link.target, "the ends of the link {!r} do not match", link.name)


def _check_shard(whole: Sequence[int], shard: Sequence[int], dim: int, replicas: int) -> None:
    expected = [-(-length // replicas) if at == dim else length for at, length in enumerate(whole)]
    require(dim in range(len(shard)) and expected == list(shard), "{} is no shard of {}", shard, whole)


def _check_port(code: Code, name: str, port: Port, homes: Iterable[Shards]) -> None:
    require(is_shape(port.shape) and port.batch_dim in (None, *range(len(port.shape))), "{!r} has no shape", name)
    for home in homes:
        parts = code.replicas * code.microbatches
        whole = tuple(n * (parts if dim == port.batch_dim else 1) for dim, n in enumerate(home.layout.sizes))
        if (dim := port.batch_dim) is not None and len(whole) > dim:  # It may be padded.
            is_padded = whole[dim] // parts == -(-port.shape[dim] // parts) or (
                name not in code.inputs and port.shape[dim] < whole[dim] < 2 * port.shape[dim]
            )
            whole = (*whole[:dim], port.shape[dim], *whole[dim + 1 :]) if is_padded else whole
        require(whole == port.shape, "{!r} has the shape {}, but is stored as {}", name, port.shape, whole)


def _check_mesh(mesh: Mesh, machine: Machine) -> None:
    die, cores = machine.die, set(mesh.table)
    is_full = mesh.die_rows > 0 and 0 < mesh.die_rows * mesh.die_columns == len(cores) == len(mesh.table)
    is_live = cores.isdisjoint(die.dead) and all(0 <= x < die.columns and 0 <= y < die.rows for x, y in cores)
    require(is_full and is_live, "its mesh is not {} x {} live cores", mesh.die_rows, mesh.die_columns)


class _StageCheck:
    def __init__(self, code: Code, stage: Stage) -> None:
        self._code, self._stage = code, stage
        meshes = {(region.mesh, code.machine_of(region)) for region in stage.regions}
        for mesh, machine in meshes:
            _check_mesh(mesh, machine)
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
        require(stage.state.keys() <= stage.images.keys(), "some state has no array to start from")
        require(all(stage.layers), "a layer has no name")
        named = (stage.inputs, stage.outputs, stage.images, stage.state)
        for home in (*(h for homes in named for h in homes.values()), *stage.zeroed):
            self._shards(home)
        require(not exchanges_in(stage.setup), "its setup has an exchange")
        self._instructions(stage.setup, 0)
        for each in stage.statements:
            if isinstance(each, Repeat):
                self._repeat(each)
            else:
                self._instructions([each], 0)

    def _repeat(self, repeat: Repeat) -> None:
        tables = [table for _, table in (*repeat.addresses, *repeat.accesses, *repeat.constants)]
        is_sound = min(repeat.turns, repeat.stride) > 0 and all(len(table) == repeat.turns for table in tables)
        require(is_sound, "a repeat's tables are not those of {} turns", repeat.turns)
        last = repeat.origin + (repeat.turns - 1) * repeat.stride
        require(0 <= repeat.origin <= last < len(self._stage.layers), "a repeat is of unknown layers")
        require(all(step.fn == "const" for _, table in repeat.constants for step in table), "a constant is none")
        for _, accesses in repeat.accesses:
            forms = {tuple((i.dims, i.terms, i.lookup) for i in access.indexes) for access in accesses}
            require(len(forms) == 1, "the turns of a repeat differ in more than their offsets")
        for buffer in all_buffers([repeat]):
            self._buffer(buffer)
        self._instructions((*repeat.body, *turn_of(repeat, repeat.turns - 1)), 0)

    def _instructions(self, instructions: Sequence[Instruction], depth: int) -> None:
        for each in instructions:
            require(0 <= each.origin < len(self._stage.layers), "a {} is of an unknown layer", each.kind)
            if isinstance(each, Loop):
                splits = (inner.split for inner in walk(each.body) if isinstance(inner, Fetch | Store | Compute))
                counts = {trips for split in splits for _, trips in split.loops[depth : depth + 1]}
                require(each.trips in counts, "a loop has {} trips, but its body is cut for others", each.trips)
                self._instructions(each.body, depth + 1)
            elif isinstance(each, Exchange):
                require(not depth, "an exchange stands in a loop")
                self._exchange(each)
            elif isinstance(each, Ready):
                require(not depth and each.buffer.space == "sram", "a ready signal stands in a loop, or is for DRAM")
                self._split(each.split)
                self._buffer(each.buffer)
            elif isinstance(each, Fetch | Store | Compute):
                try:
                    self._instruction(each)
                except InconsistentError as error:
                    layer = self._stage.layers[each.origin][0]
                    raise InconsistentError(f"in a {each.kind} of the layer {layer!r}, {error}") from None

    def _exchange(self, each: Exchange) -> None:
        whole, shard = each.whole_and_shard
        self._shards(whole)
        self._shards(shard)
        is_sound = (each.combine in COMBINES) == (each.action in ("allreduce", "reducescatter"))
        is_sound &= (each.result is not None) == (each.action in ("reducescatter", "allgather"))
        require(is_sound and whole.buffer.dtype == shard.buffer.dtype, "an exchange ({}) is malformed", each.action)
        if each.result:
            _check_shard(whole.layout.sizes, shard.layout.sizes, each.dim, self._code.replicas)

    def _instruction(self, each: Fetch | Store | Compute) -> None:
        self._split(each.split)
        factors = len(each.split.sizes)
        if isinstance(each, Store):
            self._buffer(each.buffer)
            self._shards(each.target)
            sizes = each.target.layout.sizes
            for view in each.indices:
                self._buffer(view.buffer)
                self._access(view.access, len(view.buffer.shape), len(sizes))
                is_sound = len(each.indices) == 1 and not each.combine and 0 <= each.dim < len(sizes) <= factors
                require(is_sound, "its indices are not possible")
                sizes = (*sizes[: each.dim], each.split.sizes[each.dim], *sizes[each.dim + 1 :])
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
            require(size <= covered < LARGEST, "its tiles cover {} of {} positions", covered, size)
