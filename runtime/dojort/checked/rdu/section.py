"""One launch of a configuration on every rank: what its nodes share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from dojort.checked.memory import FaultError
from dojort.checked.rdu.boxes import Box, Tile, common, corners, overlaps_any, window
from dojort.checked.rdu.events import Events, Signal
from dojort.checked.rdu.fabric import Fabric
from dojort.checked.rdu.memory import Memories, named, span
from dojort.checked.rdu.ring import Known, Ring
from dojort.checked.rdu.streams import Streams
from dojort.dtypes import Array
from dojort.errors import ProgramError
from dojort.rdu.code import Buffer, Home, Kernel, Load, RduCode, Store, Table, buffers_of

Who = tuple[int, int]  # A node and a rank


@dataclass
class World:
    code: RduCode
    fabric: Fabric
    memories: Sequence[Memories]
    has_values: bool
    events: Events = field(default_factory=Events)
    messages: int = 0


class Launch:
    def __init__(self, world: World, number: int, streams: Streams) -> None:
        code, section = world.code, world.code.sections[number]
        self.world, self.number, self.streams = world, number, streams
        self.configuration = configuration = code.configurations[section.configuration]
        self.homes = list(map(Home, configuration.tensors, section.addresses))
        self.rings: dict[tuple[int, int], list[Ring]] = {}  # By reader and input, and then by rank
        self.outputs: dict[int, list[tuple[int, int, Buffer]]] = defaultdict(list)
        self._corners: dict[tuple[Home, int, int], Array] = {}  # Of what a node reads of a tensor on a rank
        self._readers: dict[Home, dict[int, list[list[Tile]]]] = defaultdict(dict)
        self._stores = {at: self.homes[n.tensor] for at, n in enumerate(configuration.nodes) if isinstance(n, Store)}
        self._origins = dict(section.origins)
        for reader, node in enumerate(configuration.nodes):
            for at, buffer in buffers_of(node).items():
                self.rings[reader, at] = [
                    Ring(each, buffer.bytes, world.has_values) for each in streams.into[reader, at]
                ]
                self.outputs[buffer.source].append((reader, at, buffer))
            self._note_reads(reader, node)
        self.watched = {n for home in self._stores.values() for n in self._readers[home]}
        stores = (node for node in configuration.nodes if isinstance(node, Store) and node.dim is not None)
        # For each kernel whose tiles are rows to store: their positions, by rank and tile
        self.positions: dict[int, dict[tuple[int, int], Array]] = {store.buffer.source: {} for store in stores}
        self.ended: dict[Who, Known] = {}
        self.progress = Signal()  # A node has ended, or has got further with an exchange.
        self.blocked: dict[Who, tuple[str, Who]] = {}  # What for, and whom it is up to

    def name(self, node: int) -> str:
        section = self.world.code.sections[self.number]
        layers = dict(zip(self.configuration.kernels, section.layers)).get(node)
        return f"{self.configuration.nodes[node].kind} {node}" + (f" ({layers[0]!r})" if layers else "")

    def where(self, who: Who) -> str:
        number, rank = who
        node, code = self.configuration.nodes[number], self.world.code
        unit = self.world.fabric.place(rank, node, "pcu") if isinstance(node, Kernel) else "the address units at (-1,0)"
        return f"{self.name(number)} on {unit}" + f" of rank {rank}" * (code.ranks > 1)

    def holder(self, reader: int) -> Kernel:
        """The kernel in whose PMUs a node's buffers lie."""
        node = self.configuration.nodes[reader]
        return self.configuration.kernels[node.buffer.source if isinstance(node, Store) else reader]

    def blame(self, who: Who, fault: FaultError) -> ProgramError:
        return ProgramError(f"{fault.kind} in section {self.number}, {self.where(who)}: {fault}")

    def until(
        self, who: Who, is_met: Callable[[], bool], signal: Signal, why: Callable[[], tuple[str, Who]]
    ) -> Iterator[Signal]:
        while not is_met():
            self.blocked[who] = why()
            yield signal
        self.blocked.pop(who, None)

    def deadlock(self) -> ProgramError:
        chain = [min(self.blocked)]
        while (following := self.blocked[chain[-1]][1]) in self.blocked and following not in chain:
            chain.append(following)
        cycle = chain[chain.index(following) :] if following in chain else chain[-1:]
        waits = "; ".join(f"{self.where(who)} waits for {self.blocked[who][0]}" for who in cycle[:6])
        return ProgramError(f"deadlock in section {self.number}: {waits}")

    def read(self, rank: int, tensor: int, box: Box) -> Array | None:
        home = self.homes[tensor]
        if origin := self._origins.get(tensor):
            box = tuple(range(each.start + first, each.stop + first) for each, first in zip(box, origin))
        try:
            return self.world.memories[rank].read(home, box)
        except FaultError as fault:
            writers = [store for store, written in self._stores.items() if written == home]
            if writers and fault.kind.startswith("read"):
                raise FaultError(
                    "read of in-flight memory", f"{self.name(writers[0])} of this section is to write {named(home)}"
                ) from None
            raise

    def require_alone(self, store: int) -> None:
        """Nothing orders two stores, nor a store and the readers of another tensor at its address."""
        home, ranks = self._stores[store], self.world.code.ranks
        users = [(node, other) for other, nodes in self._readers.items() for node in nodes if other != home]
        if isinstance(self.configuration.nodes[store], Load):  # A prefetch waits for no reader at all.
            users += [(node, home) for node in self._readers[home]]
        for node, other in [*users, *self._stores.items()]:
            if node != store and other.tensor.memory == home.tensor.memory:  # noqa: SIM102
                if common((span(home, ranks),), (span(other, ranks),)):
                    raise FaultError("race", f"it writes {named(home)}, over the {named(other)} of {self.name(node)}")

    def require_read(self, who: Who, box: Box, known: Known) -> None:
        """Whatever reads the old value must be known to have done so, by the data that has come or by `after`."""
        home = self._stores[who[0]]
        for node, boxes in self._readers[home].items():
            if (key := (home, node, who[1])) not in self._corners:
                self._corners[key] = corners(boxes[who[1]], len(box))
            if overlaps_any(box, self._corners[key][known.get(node, 0) :]):
                raise FaultError("race", f"it overwrites {named(home)}, which {self.name(node)} may yet read")

    def _note_reads(self, number: int, node: Load | Kernel | Store) -> None:
        if isinstance(node, Load):
            self._readers[self.homes[node.tensor]][number] = self.streams.made[number]
            if node.staging is not None and node.prefetch:
                self._stores[number] = self.homes[node.staging]
            elif node.staging is not None:
                staging = self.homes[node.staging]
                whole: Tile = tuple(map(range, staging.tensor.shape))
                self._readers[staging][number] = [[whole] * len(own) for own in self.streams.made[number]]
        for each in node.inputs if isinstance(node, Kernel) else ():
            if isinstance(each.feed, Table):
                home = self.homes[each.feed.tensor]
                self._readers[home][number] = [
                    [window(tile, each.access, home.tensor.shape) for tile in own]
                    for own in self.streams.counted[number]
                ]
