"""One unit's own program. docs/rdu.md explains the notation."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from dojoc.report.text import counted, dimensions
from dojort.errors import ProgramError
from dojort.kernel.access import Access
from dojort.machine.rdu import runs_in_the_tail
from dojort.rdu.code import Buffer, Kernel, Load, Nest, RduCode, Section, Store, Table
from dojort.rdu.floor import Floor
from dojort.rdu.wiring import Wiring


def rdu_listing(code: RduCode, x: int, y: int) -> list[str]:
    """For the unit at column `x` and row `y` of every socket in use. Column -1 holds the address units."""
    machine, floor = code.machine, Floor.of(code)
    width, height = code.stages * machine.tiles[0] * machine.die.columns, machine.tiles[1] * machine.die.rows
    if not (-1 <= x < width and 0 <= y < height):
        raise ProgramError(
            f"the unit ({x},{y}) is out of range: on {machine.name}, X runs from 0 to {width - 1} and Y from 0 to "
            f"{height - 1}. X = -1 gives the address units"
        )
    cell = y % floor.height * floor.width + x % floor.width
    kind = "address units" if x < 0 else ("dead unit", "PCU", "PMU")[floor.kinds.flat[cell]]
    sites = np.flatnonzero((floor.pcus == cell) | (floor.pmus == cell)).tolist()
    title = f"The {kind} at ({x},{y}) of {machine.name}"
    if x >= 0 and not sites:
        return [f"{title} is in no site, so it has no program. Its switch still forwards traffic."]
    lines = [title + (f": site {sites[0]} of {floor.sites}" if x >= 0 else "")]
    if kind == "PMU" and code.store_bytes:
        lines.append(
            f"From {machine.core.sram - code.store_bytes:#08x} up it is a part of the store, in every section."
        )
    wirings = [Wiring(configuration, code.ranks) for configuration in code.configurations]
    for number, section in enumerate(code.sections):
        lister = _Lister(code, floor, section, wirings[section.configuration])
        own = lister.address_units() if x < 0 else lister.pcu(sites[0]) if kind == "PCU" else lister.pmu(sites[0])
        lines += ["", f"section {number}:", *(f"  {line}" for line in list(own) or ["(idle)"])]
    return lines


class _Lister:
    def __init__(self, code: RduCode, floor: Floor, section: Section, wiring: Wiring) -> None:
        self._code, self._floor, self._section, self._wiring = code, floor, section, wiring
        self._configuration = wiring.configuration
        self._layers = dict(zip(self._configuration.kernels, section.layers))

    def pcu(self, site: int) -> Iterator[str]:
        for number, kernel in self._at(site):
            if site not in kernel.computing_sites:
                continue
            place = np.unravel_index(kernel.computing_sites.index(site), kernel.parts)
            lengths = [-(-tile // parts) for tile, parts in zip(kernel.nest.tile, kernel.parts)]
            own = (
                f"f{f} {at * n}:{min((at + 1) * n, kernel.nest.tile[f])}"
                for f, (at, n) in enumerate(zip(place, lengths))
            )
            yield f"# kernel {number}: {', '.join(self._layers[number])}"
            yield f"counters  {self._counters(kernel.nest)}"
            yield f"part      {', '.join(own) or 'all'} of each tile"
            for at, each in enumerate(kernel.inputs):
                feed = each.feed
                source = f"rows of {self._tensor(feed.tensor)}" if isinstance(feed, Table) else f"buffer {number}.{at}"
                yield f"input     ${at} = {source} at {_access(each.access)}"
            for position, step in enumerate(kernel.body):
                if step.fn not in ("load", "const"):
                    unit = "systolic" if step.fn == "dot" else "tail" if runs_in_the_tail(step) else "simd"
                    args = ", ".join(_argument(kernel, arg) for arg in step.args)
                    over = f" over {', '.join(f'f{factor}' for factor in step.factors)}" * bool(step.factors)
                    yield f"{unit:9} %{position} = {step.label} {args}".rstrip() + over
            readers = ", ".join(f"{s.reader}.{s.input}" for s in self._wiring.streams if s.source == number)
            shared = ", on every rank" * kernel.shares
            yield f"output    {_argument(kernel, len(kernel.body) - 1)} as {kernel.dtype} to buffer {readers}{shared}"

    def pmu(self, site: int) -> Iterator[str]:
        for number, kernel in self._at(site):
            stripes = self._configuration.stripes(number, self._code.machine.pmu.row_bytes)
            spans = [f"{end - size:#08x}:{end:#08x}" for size, end in zip(stripes, accumulate(stripes))]
            stripe = f"stripe {site - kernel.first_site} of {kernel.sites}"
            yield f"# kernel {number}, {stripe}: {', '.join(self._layers[number])}"
            streams = {(stream.reader, stream.input): stream for stream in self._wiring.streams}
            for span, (reader, at, buffer) in zip(spans, self._configuration.held[number]):
                stream = streams[reader, at]
                tiles, largest = len(stream.needs.elements), int(stream.needs.elements.max()) * stream.element_bytes
                room = f"{buffer.bytes:,} B, room for {buffer.bytes // max(largest, 1)} of {counted(tiles, 'tile')}"
                yield f"buffer    {reader}.{at}  {span}  {room}; from {self._source(buffer)} to {self._node(reader)}"
            if kernel.scratch_bytes:
                yield f"scratch   {spans[-1]}  {kernel.scratch_bytes:,} B"

    def address_units(self) -> Iterator[str]:
        for number, node in enumerate(self._configuration.nodes):
            if isinstance(node, Load):
                readers = ", ".join(f"{s.reader}.{s.input}" for s in self._wiring.streams if s.source == number)
                when = "before the first step" if node.once else self._counters(node.nest)
                source = f"{self._tensor(node.tensor)} at {_access(node.access)}"
                if node.staging is not None:
                    rows = self._configuration.tensors[node.staging].shape[0]
                    staged = f"{counted(rows, 'tile')} {'to' if node.prefetch else 'from'} {self._tensor(node.staging)}"
                    source += f", {staged}" + "," * (not node.prefetch)
                kind, target = ("prefetch", "") if node.prefetch else ("load", f" to buffer {readers}")
                yield f"{kind:9} {number}: {source}{target}; {when}{self._after(node)}"
            elif isinstance(node, Store):
                where = f", at the positions in input 0 along dimension {node.dim}" * (node.dim is not None)
                yield f"store     {number}: buffer {number}.0 to {self._tensor(node.tensor)}{where}{self._after(node)}"
            else:
                tables = (each.feed.tensor for each in node.inputs if isinstance(each.feed, Table))
                yield from (f"look up   rows of {self._tensor(table)} for kernel {number}" for table in tables)

    def _after(self, node: Load | Store) -> str:
        return f", after {', '.join(map(self._node, node.after))}" * bool(node.after)

    def _at(self, site: int) -> list[tuple[int, Kernel]]:
        return [item for item in self._configuration.kernels.items() if 0 <= site - item[1].first_site < item[1].sites]

    def _counters(self, nest: Nest) -> str:
        trips = nest.trips(self._code.ranks)
        counters = [f"f{factor} in {count} x {nest.tile[factor]}" for factor, count in zip(nest.loops, trips)]
        among = [f"f{nest.shard} among {self._code.ranks} ranks"] * (nest.shard is not None)
        return ", ".join(among + counters) or "one tile"

    def _tensor(self, number: int) -> str:
        tensor = self._configuration.tensors[number]
        words = f"{tensor.space} {self._section.addresses[number]:#x} {tensor.dtype}[{dimensions(tensor.shape)}]"
        origin = dict(self._section.origins).get(number)
        words += f" of stage {tensor.stage}" * (self._code.stages > 1)
        return f"{words} from {list(origin)}" if origin else words

    def _node(self, number: int) -> str:
        return f"{self._configuration.nodes[number].kind} {number}"

    def _source(self, buffer: Buffer) -> str:
        node, route = self._configuration.nodes[buffer.source], "y then x" if buffer.y_first else "x then y"
        if isinstance(node, Kernel):
            y, x = divmod(int(self._floor.pcus[node.first_site]), self._floor.width)
            return f"kernel {buffer.source} at ({x},{y}), {route},"
        return f"load {buffer.source} of {self._tensor(node.tensor)}, {route},"


def _argument(kernel: Kernel, position: int) -> str:
    step = kernel.body[position]
    return f"${step.value}" if step.fn == "load" else f"{step.value:g}" if step.fn == "const" else f"%{position}"


def _access(access: Access) -> str:
    positions = []
    for index in access.indexes:
        terms = [f"{coefficient}*" * (coefficient != 1) + f"f{factor}" for factor, coefficient in index.terms]
        terms += [f"${index.lookup}"] * (index.lookup is not None) + [str(index.offset)] * bool(index.offset)
        positions.append("+".join(terms).replace("+-", "-") or "0")
    return f"[{', '.join(positions)}]"
