"""One core's part in a fetch or a store at indices that only the running program knows."""

from __future__ import annotations

from functools import partial
from math import prod

import numpy as np

from dojort.checked.compute import Operand
from dojort.checked.core import Core
from dojort.checked.memory import Use
from dojort.checked.notation import transfer_text
from dojort.checked.parcels import Home, Manifest, Origin, block_parcels, groups, looked_up_parcels, trip_offsets
from dojort.checked.transfers import TransferOrder
from dojort.dtypes import Array
from dojort.mesh.instructions import Fetch, Store, looked_up_factors

_GOLDEN = (5**0.5 - 1) / 2


class LookupOrder(TransferOrder):
    """No owner knows what it will be asked for, so the messages leave once all of them and all readers are there."""

    def __init__(
        self, transfer: Fetch | Store, home: Home, counters: tuple[int, ...], iteration: int, microbatch: int
    ) -> None:
        trips = [count for _, count in transfer.split.loops[: transfer.buffer.depth]]
        if isinstance(transfer, Fetch) and transfer.ahead:
            iteration += 1
            counters = tuple(map(int, np.unravel_index(iteration % prod(trips), trips)))
        super().__init__(transfer, home, partial(Manifest, ()), iteration, microbatch)
        self._indices = [Operand(view, transfer.split, counters, microbatch) for view in transfer.indices]
        self._members = {*self._workers, *self._owners} if iteration < prod(trips) else set()
        factors = transfer.access.factors | looked_up_factors(transfer)
        offsets = trip_offsets(transfer.split, counters[: transfer.buffer.depth])
        # The first of the cores that read the same tile asks for them all.
        self._askers = {
            workers[0]: (tuple(at + offsets[f] * (f in factors) for f, at in enumerate(origin)), workers)
            for origin, workers in groups(transfer.split, home.columns, factors)
        }

    def run(self, core: Core) -> bool:
        if core.member not in self._members:
            return True
        meeting, transfer = self._meeting(core), self._transfer
        if core.member in self._workers:
            if isinstance(transfer, Fetch):
                self._receive(core, meeting, transfer)
            else:
                self._hold(core, meeting, True)
            indices = [operand.read(core) for operand in self._indices]
            if core.member in self._askers:
                start, workers = self._askers[core.member]
                indices = (
                    indices
                    if core.team.world.has_values
                    else self._spread(start, core.team.routes.machine.noc.lookup_skew)
                )
                meeting.asked += looked_up_parcels(
                    self._home,
                    transfer.split,
                    transfer.access,
                    transfer.buffer.shape,
                    start,
                    workers,
                    indices,
                    self._is_store,
                )
        if isinstance(transfer, Store) and core.member in self._owners:
            self._is_worker, site = False, partial(transfer_text, transfer, self._home.edge is not None)
            meeting.blocks[core.member] = region = core.memories[self._block.buffer.space].update(self._block, site)
            core.hold(region, Use(self._semaphore, True, None, site, is_update=True))
        elif core.member in block_parcels(self._home):
            self._hold(core, meeting, False)
        core.expect(self._semaphore)
        meeting.reached[core.member] = core.seconds
        if len(meeting.reached) == len(self._members):
            members, seconds = core.team.members, max(meeting.reached.values())
            meeting.manifest = Manifest(sorted(meeting.asked, key=lambda parcel: parcel.workers))
            for number, parcel in enumerate(meeting.manifest.parcels):
                for member in (parcel.owner, *parcel.workers):
                    members[member].expect(self._semaphore)
                self._send(core.team, meeting, number, seconds)
            for member in self._members:
                members[member].signal(self._semaphore, seconds)
        return True

    def _spread(self, start: Origin, skew: float) -> list[Array]:
        """Stands in for indices in a run without values. Multiples of the golden ratio cover 1 / `skew` of the rows."""
        transfer, found = self._transfer, []
        within = np.indices(transfer.buffer.shape, sparse=True)
        lookups = (index for index in transfer.access.indexes if index.lookup is not None)
        for index, view in zip(lookups, transfer.indices):
            serial = np.zeros((), int)
            for factor in sorted(view.access.factors):
                serial = serial * transfer.split.sizes[factor] + start[factor] + within[factor]
            found.append(((serial + 1) * _GOLDEN % 1 / skew * index.length(self._home.layout.sizes)).astype(int))
        return found
