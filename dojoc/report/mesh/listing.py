"""One core's own instructions, with its addresses, tiles and peers. docs/cli.md explains the notation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap

import numpy as np

from dojoc.report.mesh.peers import Peers, cores_in_words, is_within, peers_of
from dojoc.report.text import dimensions
from dojort.dtypes import Array
from dojort.errors import ProgramError
from dojort.kernel.access import Access
from dojort.machine.mesh import Fabric
from dojort.mesh.code import Code
from dojort.mesh.instructions import (
    LAUNCH,
    Buffer,
    Compute,
    Exchange,
    Fetch,
    Instruction,
    Loop,
    Ready,
    Repeat,
    Statement,
    Store,
    Wait,
)
from dojort.mesh.order import Wiring
from dojort.mesh.split import Split, window


def listing(code: Code, x: int, y: int) -> list[str]:
    """The instructions of the core at physical column `x` and row `y`."""
    machine = code.machine
    width, height = machine.width, machine.height
    name = f"Core ({x},{y}) of {machine.name}"
    if not (0 <= x < width and 0 <= y < height):
        raise ProgramError(
            f"the core ({x},{y}) is out of range: on {machine.name}, "
            f"X runs from 0 to {width - 1} and Y from 0 to {height - 1}"
        )
    if (x // machine.die.columns, y // machine.die.rows) in machine.dead_dies:
        return [f"{name} is on a dead die (system.dead). It has no instructions."]
    if (x % machine.die.columns, y % machine.die.rows) in machine.die.dead:
        return [f"{name} is dead (die.dead). It has no instructions; its router still forwards traffic."]
    for number, stage in enumerate(code.stages):
        for replica, region in enumerate(stage.regions):
            if 0 <= x - region.x < region.columns and 0 <= y - region.y < region.rows:
                fabric = Fabric(code.machine_of(region), region.mesh)
                fabric.x, fabric.y = (
                    fabric.x + region.x,
                    fabric.y + region.y,
                )  # Peers are named as in the whole machine.
                for row, column in np.argwhere((fabric.x == x) & (fabric.y == y)).tolist():
                    place = f"row {row}, column {column} of the {fabric.rows} x {fabric.columns} mesh"
                    owner = f" of stage {number}, replica {replica}" * (len(code.stages) * code.replicas > 1)
                    return [
                        f"{name}: {place}{owner}",
                        *_stage_lines(code, number, _Lister(code, number, fabric, (row, column))),
                    ]
    return [f"{name} is a spare: it is live, but not in this program's mesh, so it has no instructions."]


def _stage_lines(code: Code, number: int, lister: _Lister) -> list[str]:
    stage = code.stages[number]

    def block(title: str, lines: Iterable[str]) -> list[str]:
        return ["", f"{title}:", *_indented(list(lines) or ["(nothing on this core)"])]

    lines = block("setup (once, before the first step)", lister.section(stage.setup))
    if len(stage.schedule) > 1:
        order = " ".join(f"{section}.{microbatch}" for section, microbatch in stage.schedule)
        lines += block("step, as section.micro-batch", wrap(order, 100))
    for at, section in enumerate(stage.sections):
        title = f"section {at}" if len(stage.schedule) > 1 else "step"
        lines += block(title, lister.section(section))
    return lines


class _Lister:
    def __init__(self, code: Code, number: int, fabric: Fabric, core: tuple[int, int]) -> None:
        stage = code.stages[number]
        self._code, self._number, self._wiring = code, number, Wiring(code)
        self._stage, self._fabric, self._core = stage, fabric, core
        self._started: set[int] = set()  # The tags of the transfers that this core takes part in
        homes = stage.images | stage.inputs | stage.outputs
        self._lasting = {home.buffer: name for name, home in homes.items()}
        # What each buffer holds at this point of the program
        self._names = {home.buffer: "<accumulator>" for home in stage.zeroed} | self._lasting

    def section(self, instructions: Iterable[Statement]) -> Iterator[str]:
        origin = None
        for instruction in instructions:
            if isinstance(instruction, Repeat):
                yield from self._repeat(instruction)
                origin = None
                continue
            lines = self._lines(instruction, 0)
            if lines and instruction.origin != origin:
                origin = instruction.origin
                yield f"# {', '.join(self._stage.layers[origin])}"
            yield from lines

    def _repeat(self, repeat: Repeat) -> list[str]:
        last = self._stage.layers[repeat.origin + (repeat.turns - 1) * repeat.stride][0]
        body = list(self.section(repeat.body))
        tables = [
            f"table    {buffer.space.upper()} {' '.join(f'{address:#x}' for address in addresses)}"
            for buffer, addresses in repeat.addresses
        ]
        tables += ["table    the rows that each turn reads"] * bool(repeat.accesses)
        tables += ["table    the constants of each turn"] * bool(repeat.constants)
        return [f"repeat   {repeat.turns} turns, of which the last starts with {last}", *_indented([*tables, *body])]

    def _lines(self, instruction: Instruction, depth: int) -> list[str]:
        match instruction:
            case Loop():
                # A loop waits for the previous trip's store before it comes to the store itself.
                self._started |= {s.tag for s in instruction.body if isinstance(s, Store) and self._store(s, 0)}
                body = [line for each in instruction.body for line in self._lines(each, depth + 1)]
                return [f"loop     i{depth} in 0:{instruction.trips}", *_indented(body)] if body else []
            case Wait(tag=tag) if tag == LAUNCH:
                return ["launch"]
            case Wait():
                line = f"wait     t{instruction.tag}" + "  this slot" * bool(instruction.trips)
                return [line] if instruction.tag in self._started else []
            case Ready():
                line = f"ready    t{instruction.tag}  {_buffer(instruction.buffer)}"
                return [line] if is_within(instruction.split, self._core) else []
            case Compute():
                self._record(instruction.result.buffer, instruction.origin)
                return self._compute(instruction, depth) if is_within(instruction.split, self._core) else []
            case Exchange():
                return self._exchange(instruction)
            case Fetch():
                lines = self._fetch(instruction, depth)
                self._names[instruction.buffer] = self._names.get(instruction.source.buffer, "")
            case Store():
                self._record(instruction.target.buffer, instruction.origin)
                lines = self._store(instruction, depth)
        if lines:
            self._started.add(instruction.tag)
        return lines

    def _exchange(self, each: Exchange) -> list[str]:
        """All the cores of a region take part."""
        home, result = each.home.buffer, each.target.buffer
        name, links = self._names.get(home, ""), [self._code.links[at] for at in self._wiring.links(self._number, each)]
        words = [f"{each.action:8} {home.space.upper()} {_buffer(home)}", name]
        words += [f"to stage {k.target}" if each.action == "send" else f"from stage {k.source}" for k in links]
        words += [f"({each.combine})"] * bool(each.combine) + ["among the replicas"] * each.is_collective
        words += [f"in the {each.when} run"] * (each.when != "every" and self._code.microbatches > 1)
        lines = [" ".join(filter(None, words))]
        if each.result:
            self._names.setdefault(result, name)
            lines.append(_detail(f"into {result.space.upper()} {_buffer(result)}, with shards along dim {each.dim}"))
        return lines

    def _record(self, buffer: Buffer, origin: int) -> None:
        self._names[buffer] = self._lasting.get(buffer) or f"<{self._stage.layers[origin][0]}>"

    def _fetch(self, fetch: Fetch, depth: int) -> list[str]:
        peers, source, tag = self._peers(fetch), fetch.source.buffer, f"t{fetch.tag}"
        name, lines = self._names.get(source, ""), []
        if is_within(fetch.split, self._core):
            part = self._window(fetch.split, fetch.access, min(depth, fetch.buffer.depth))
            when = "  for the next trip" if fetch.ahead else "  for the first trip" * (depth < fetch.buffer.depth)
            verb = "load" if source.space == "dram" else "receive"
            lines = [f"{verb:8} {tag}  {_buffer(fetch.buffer)} <- {name}{part}{when}"]
            lines += [_detail("into its own DRAM")] * (fetch.buffer.space == "dram")
            lines += [_detail(f"at the indices in {_buffer(view.buffer)}") for view in fetch.indices]
            if not peers.owners.any():
                lines.append(_detail("all outside the tensor, so filled locally"))
            else:
                lines.append(_detail(f"from {self._place(source, peers.owners)}"))
                if peers.sharers.sum() > 1:
                    lines.append(_detail(f"multicast to {self._cores(peers.sharers)}"))
        if (readers := self._others(peers.workers)).any():
            block = self._window(fetch.source.layout, Access.plain(range(len(source.shape))), 0)
            lines += [f"send     {tag}  from {_home(source)} = {name}{block}", _detail(f"to {self._cores(readers)}")]
        return lines

    def _store(self, store: Store, depth: int) -> list[str]:
        peers, target, tag = self._peers(store), store.target.buffer, f"t{store.tag}"
        name, plain, lines = self._names.get(target, ""), Access.plain(range(len(target.shape))), []
        if peers.owners.any():
            verb = "store" if target.space == "dram" else "send"
            lines = [
                f"{verb:8} {tag}  {_buffer(store.buffer)} -> {name}{self._window(store.split, store.access, depth)}"
            ]
            lines.append(_detail(f"to {self._place(target, peers.owners)}"))
            if store.combine:
                lines.append(_detail(f"combined ({store.combine}) on the way among {self._cores(peers.sharers)}"))
        if (writers := self._others(peers.workers)).any():
            lines.append(f"receive  {tag}  {_home(target)} = {name}{self._window(store.target.layout, plain, 0)}")
            lines.append(_detail(f"from {self._cores(writers)}{f', combined ({store.combine})' * bool(store.combine)}"))
        return lines

    def _compute(self, compute: Compute, depth: int) -> list[str]:
        split, rank = compute.split, len(compute.result.buffer.shape)
        starts = split.origin(*self._core)
        ranges = [
            f"{start}:{start + length}{_moves(split, {factor: 1}, depth)}"
            for factor, (start, length) in enumerate(zip(starts, split.tile))
        ]
        tile = f"tile [{', '.join(ranges[:rank])}] of {dimensions(split.sizes[:rank])}"
        if ranges[rank:]:
            tile += f", reducing [{', '.join(ranges[rank:])}] of {dimensions(split.sizes[rank:])}"
        if any(start >= size for start, size in zip(starts, split.sizes)):
            tile += "; all padding"
        elif any(start + block > size for start, block, size in zip(starts, split.block, split.sizes)):
            tile += "; past the end lies padding"
        functions = " ".join(step.label for step in compute.body if step.fn not in ("load", "const")) or "copy"
        assign = f"{compute.accumulate}=" if compute.accumulate else "="
        details = [tile, *(f"reads {_buffer(v.buffer)} {self._names.get(v.buffer, '')}" for v in compute.operands)]
        details += [f"scratch {_buffer(compute.scratch)}"] if compute.scratch else []
        return [f"compute  {_buffer(compute.result.buffer)} {assign} {functions}", *map(_detail, details)]

    def _window(self, split: Split, access: Access, depth: int) -> str:
        """The positions that this core's tile covers, within `depth` loops."""
        origin, parts = split.origin(*self._core), []
        for index, run in zip(access.indexes, window(access, split.tile).runs):
            start = run.start + sum(coefficient * origin[factor] for factor, coefficient in index.terms)
            spans = [_span(start * (at == 0), stride, length) for at, (stride, length) in enumerate(run.dims)]
            text = "?" if index.lookup is not None else " + ".join(spans) + _moves(split, dict(index.terms), depth)
            parts.append((index.dims, text))
        labelled = (f"dims {'*'.join(map(str, dims))}: {text}" if dims[1:] else text for dims, text in sorted(parts))
        return f"[{', '.join(labelled)}]"

    def _peers(self, transfer: Fetch | Store) -> Peers:
        return peers_of(transfer, self._core, self._fabric)

    def _place(self, home: Buffer, owners: Array) -> str:
        if home.space == "dram" and self._fabric.machine.dram.is_local:
            return f"DRAM {home.address:#x} of {self._cores(owners)}"
        return f"DRAM {home.address:#x}" if home.space == "dram" else f"{home.address:#08x} on {self._cores(owners)}"

    def _others(self, cores: Array) -> Array:
        others = cores.copy()
        others[self._core] = False
        return others

    def _cores(self, cores: Array) -> str:
        return cores_in_words(cores, self._fabric) if self._others(cores).any() else "this core"


def _buffer(buffer: Buffer) -> str:
    slots = "|".join(f"{buffer.address + slot * buffer.slot_bytes:#08x}" for slot in range(buffer.slots))
    return f"{slots} {buffer.dtype}[{dimensions(buffer.shape)}]{f' (ring of {buffer.copies})' * (buffer.copies > 1)}"


def _home(buffer: Buffer) -> str:
    """A core that has DRAM of its own also serves others from there."""
    return "DRAM " * (buffer.space == "dram") + _buffer(buffer)


def _span(start: int, stride: int, length: int) -> str:
    return f"{start}:{start + stride * length}{f':{stride}' * (stride != 1)}"


def _moves(split: Split, coefficients: dict[int, int], depth: int) -> str:
    """How a position moves with the counters of the enclosing loops."""
    loops = enumerate(factor for factor, _ in split.loops[:depth])
    return "".join(f" {coefficients[f] * split.tile[f]:+}*i{level}" for level, f in loops if f in coefficients)


def _detail(text: str) -> str:
    return f"{'':11}{text}".rstrip()


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]
