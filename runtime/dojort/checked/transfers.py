"""One core's part in a fetch, a store or a wait.

A message leaves once all its senders have reached the instruction, and each receiver's signal that it has too has
crossed the route. A `Ready` sends that signal sooner. Each of them holds its own elements until its own wait, which
ends when all of its own messages have arrived.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import ceil, log2, prod

from dojort.checked.bursts import LEAST_BURSTS, bursts_of
from dojort.checked.core import Core, Order, Team
from dojort.checked.memory import FaultError, Part, Region, Use, slot_of
from dojort.checked.network import Sizes
from dojort.checked.notation import ready_text, transfer_text, wait_text
from dojort.checked.parcels import (
    Home,
    Manifest,
    Parcel,
    block_parcels,
    origins,
)
from dojort.dtypes import Array, DType, convert
from dojort.kernel.evaluate import UFUNCS
from dojort.mesh.instructions import LAUNCH, Fetch, Ready, Store, Wait, semaphore, wire_type

_READY = 2  # In place of a semaphore's parity, so that no wait takes it


def combined(combine: str | None, parts: Sequence[Array], dtype: DType) -> Array:
    """Each sum is rounded to the type in which it travels on."""
    widened = [part.astype(dtype.carrier, copy=False) for part in parts]
    return reduce(lambda a, b: convert(UFUNCS[combine or ""](a, b), dtype), widened)


class _Meeting:
    """One region's progress in one transfer."""

    def __init__(self, manifest: Manifest, position: int) -> None:
        self.manifest, self.position = manifest, position
        self.absent = [len(parcel.workers) + 1 for parcel in manifest.parcels]
        self.reached: dict[int, float] = {}  # When each member came to the instruction
        self.signalled: dict[int, float] = {}  # When each receiver sent its signal, if that was sooner
        self.tiles: dict[int, Region] = {}
        self.blocks: dict[int, Region] = {}
        self.asked: list[Parcel] = []  # In a lookup, by the readers that have come


class TransferOrder(Order):
    """Owners hold the blocks of the tensor's home, and workers the tiles."""

    def __init__(
        self, transfer: Fetch | Store, home: Home, manifest: Callable[[], Manifest], iteration: int, microbatch: int
    ) -> None:
        self._transfer, self._home, self._manifest = transfer, home, manifest
        self._semaphore = semaphore(transfer.tag, iteration)
        self._is_store = isinstance(transfer, Store)
        self._looks_up = bool(transfer.indices) and (isinstance(transfer, Store) or transfer.access.looks_up_rows)
        shards = transfer.target if isinstance(transfer, Store) else transfer.source
        self._tile, self._block = slot_of(transfer.buffer, microbatch, iteration), slot_of(shards.buffer, microbatch)
        self._workers = origins(transfer.split, home.columns)
        self._owners = home.owners
        self._is_worker = True  # The part that a core is playing, for messages

    def shown(self, core: Core) -> str:
        return self._text(self._meeting(core).manifest, core.member, self._is_worker)

    def _text(self, manifest: Manifest, member: int, is_worker: bool) -> str:
        """An owner has a line of its own only if it serves another core, and the DRAM at the edge never has."""
        served = {worker for number in manifest.of_owner.get(member, ()) for worker in manifest.parcels[number].workers}
        return transfer_text(self._transfer, is_worker or self._home.edge is not None or served == {member})

    def culprit(self, core: Core, fault: FaultError) -> Core:
        if core.member != self._home.edge:
            return core
        parcels = self._meeting(core).manifest.parcels
        touching = (parcel for parcel in parcels if fault.element is None or fault.element in parcel.in_home())
        return core.team.members[next((parcel.workers[0] for parcel in touching), 0)]

    def _meeting(self, core: Core) -> _Meeting:
        meetings, key = core.team.world.meetings, (core.team, core.position)
        return meetings.get(key) or meetings.setdefault(key, _Meeting(self._manifest(), core.position))

    def _join(self, core: Core) -> _Meeting:
        meeting, tag = self._meeting(core), self._transfer.tag
        if tag in core.signalled:
            meeting.signalled[core.member] = core.signalled.pop(tag)
            core.wait((tag, _READY))
        return meeting

    def _hold(self, core: Core, meeting: _Meeting, is_worker: bool, part: Part = None, needed: Part = None) -> Region:
        self._is_worker = is_worker
        slot, is_write = self._tile if is_worker else self._block, is_worker != self._is_store
        memory = core.memories[slot.buffer.space]
        site = partial(self._text, meeting.manifest, core.member, is_worker)
        region = memory.write(slot, site, part, needed) if is_write else memory.read(slot, part)
        core.hold(region, Use(self._semaphore, is_write, part, site))
        (meeting.tiles if is_worker else meeting.blocks)[core.member] = region
        return region

    def _receive(self, core: Core, meeting: _Meeting, fetch: Fetch) -> None:
        region = self._hold(core, meeting, True)
        if core.team.world.has_values:  # What no message brings is outside the tensor.
            region.elements.fill(convert(fetch.access.fill, fetch.buffer.dtype))

    def _post(self, core: Core, meeting: _Meeting, numbers: Sequence[int]) -> None:
        core.expect(self._semaphore, len(numbers))
        meeting.reached[core.member] = core.seconds
        for number in numbers:
            meeting.absent[number] -= 1
            if not meeting.absent[number]:
                self._send(core.team, meeting, number)

    def _copy(self, core: Core, manifest: Manifest) -> None:
        """A device that runs kernels computes nothing while its parcels cross its link."""
        machine = core.team.routes.machine
        if machine.core.runs_kernels:
            own = (manifest.parcels[number] for number in manifest.of_worker.get(core.member, ()))
            elements = sum(parcel.elements for parcel in own if parcel.owner != core.member)
            rate = machine.die.edge_bandwidth * machine.noc.efficiency
            core.seconds += elements * wire_type(self._transfer).bytes / rate

    def _send(self, team: Team, meeting: _Meeting, number: int, earliest: float = 0.0) -> None:
        transfer, world, manifest = self._transfer, team.world, meeting.manifest
        parcel = manifest.parcels[number]
        ends = ((parcel.owner,), parcel.workers)
        senders, receivers = ends[::-1] if self._is_store else ends
        landings = meeting.blocks if self._is_store else meeting.tiles
        payload, places = self._payload(meeting, parcel) if world.has_values else (None, None)
        seconds = max(earliest, *(meeting.reached[member] for member in (parcel.owner, *parcel.workers)))
        arrivals: list[float] = []

        def arrive(receiver: int, seconds: float) -> None:
            if payload is not None:
                landings[receiver].elements[places] = payload
            team.members[receiver].signal(self._semaphore, seconds)
            arrivals.append(seconds)
            for sender in senders if len(arrivals) == len(receivers) else ():
                team.members[sender].signal(self._semaphore, max(arrivals))

        if world.network is None:
            for receiver in receivers:
                arrive(receiver, seconds)
            return
        world.messages += 1
        lanes = team.routes.lanes(parcel.owner, self._block.buffer.space, parcel.workers, self._is_store)
        siblings = max(len(manifest.of_owner[parcel.owner]), len(manifest.of_worker[parcel.workers[0]]))
        least = -(-LEAST_BURSTS // siblings)
        bursts = bursts_of(parcel, number, lanes, self._block, wire_type(transfer), world.network.packet, least)
        machine, sharers = team.routes.machine, len(parcel.workers)
        together = machine.noc.reduce_efficiency if self._is_store else machine.noc.multicast_efficiency
        on_links, in_dram = together if sharers > 1 else 1, machine.dram.random_share if self._looks_up else 1
        if (on_links, in_dram) != (1, 1):
            bursts = [(lane, Sizes(s.wire / on_links, s.stored / in_dram, s.sums)) for lane, s in bursts]
        for lane in {id(lane): lane for lane, _ in bursts}.values():
            for worker, distance in lane.distances:
                receiver = parcel.owner if self._is_store else worker
                seconds = max(seconds, meeting.signalled.get(receiver, meeting.reached[receiver]) + distance)
        # Each sender begins with the receivers after itself, so that they do not all begin with the same one.
        turn = (meeting.position, (receivers[0] - senders[0]) % len(team.members))
        relaying = ceil(log2(sharers)) * machine.noc.relay_latency
        if any(worker != parcel.owner for worker in parcel.workers):
            relaying += machine.software_seconds(float(prod(transfer.buffer.shape) * wire_type(transfer).bytes))
        world.network.send(seconds + team.setup_seconds + relaying, bursts, transfer.queue, arrive, turn, team)

    def _payload(self, meeting: _Meeting, parcel: Parcel) -> tuple[Array, Array]:
        """What the message carries, and where it lands."""
        transfer = self._transfer
        if isinstance(transfer, Fetch):
            return meeting.blocks[parcel.owner].elements[parcel.in_home()], parcel.in_tile()
        in_tile = parcel.in_tile()
        parts = [convert(meeting.tiles[worker].elements[in_tile], wire_type(transfer)) for worker in parcel.workers]
        total = combined(transfer.combine, parts, wire_type(transfer))
        return convert(total, transfer.target.buffer.dtype), parcel.in_home()


class FetchOrder(TransferOrder):
    _transfer: Fetch

    def run(self, core: Core) -> bool:
        member = core.member
        if member in self._workers or member in self._owners:
            meeting = self._join(core)
            manifest = meeting.manifest
            if member in self._workers:
                self._receive(core, meeting, self._transfer)
                self._post(core, meeting, manifest.of_worker.get(member, ()))
            if member in manifest.of_owner:
                self._hold(core, meeting, False, partial(manifest.in_home, member))
                self._post(core, meeting, manifest.of_owner[member])
            self._copy(core, manifest)
        return True


class StoreOrder(TransferOrder):
    _transfer: Store

    def run(self, core: Core) -> bool:
        member, store = core.member, self._transfer
        if member not in self._workers and member not in self._owners:
            return True
        meeting = self._join(core)
        manifest = meeting.manifest
        if member in manifest.of_worker:
            self._hold(core, meeting, True)
            if len(rivals := manifest.parcels[manifest.of_worker[member][0]].workers) > 1 and not store.combine:
                raise FaultError("race", f"{len(rivals)} cores store to the same elements, and nothing combines them")
            self._post(core, meeting, manifest.of_worker[member])
        if member in manifest.of_owner:
            numbers = manifest.of_owner[member]
            is_all = sum(manifest.parcels[number].elements for number in numbers) == prod(self._block.buffer.shape)
            part = None if is_all else partial(manifest.in_home, member)
            self._hold(core, meeting, False, part, partial(_in_tensor, self._home, member))
            self._post(core, meeting, numbers)
        elif member in self._owners and member not in block_parcels(self._home):  # It still computes on its padding.
            self._is_worker = False
            core.memories[self._block.buffer.space].write(self._block, partial(transfer_text, store, False))
        self._copy(core, manifest)
        return True


class ReadyOrder(Order):
    def __init__(self, ready: Ready, microbatch: int, columns: int) -> None:
        self._ready, self._receivers = ready, origins(ready.split, columns)
        self._slot = slot_of(ready.buffer, microbatch)._replace(contents=ready.kind)

    def run(self, core: Core) -> bool:
        if core.member in self._receivers:
            site = partial(ready_text, self._ready)
            region = core.memories["sram"].write(self._slot, site)
            core.hold(region, Use((self._ready.tag, _READY), True, None, site))
            core.signalled[self._ready.tag] = core.seconds
        return True

    def shown(self, core: Core) -> str:
        return ready_text(self._ready)


class WaitOrder(Order):
    def __init__(self, wait: Wait, counters: tuple[int, ...]) -> None:
        self._wait, self._semaphores = wait, wait.semaphores(counters)

    def run(self, core: Core) -> bool:
        if self._wait.tag == LAUNCH:
            core.seconds += core.team.routes.machine.core.kernel_cycles / core.team.routes.machine.core.clock
        return all(map(core.wait, self._semaphores))

    def shown(self, core: Core) -> str:
        return wait_text(self._wait)


def _in_tensor(home: Home, member: int) -> Array:
    return block_parcels(home)[member].in_home()
