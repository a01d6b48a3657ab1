"""Sends what passes between regions through the mesh or over Ethernet, whichever ends sooner on an idle machine."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import product

from dojort.checked.bursts import LEAST_BURSTS, bursts_of
from dojort.checked.core import Team
from dojort.checked.memory import Slot
from dojort.checked.network import Arrive, Lane, Network
from dojort.checked.parcels import Parcel
from dojort.checked.routes import Routes
from dojort.checked.wires import Wires
from dojort.mesh.code import Link

# A parcel's lanes among these regions, by Ethernet or not
Router = Callable[[Sequence[Routes], Parcel, bool], list[Lane]]


class Ways:
    def __init__(self) -> None:
        self._by_ethernet: dict[Hashable, bool] = {}

    def send(
        self,
        name: Hashable,
        teams: Sequence[Team],
        seconds: float,
        messages: Sequence[tuple[Parcel, Arrive]],
        router: Router,
        slot: Slot,
        sinks: Sequence[int],
        spaces: Sequence[str],
    ) -> None:
        """The parcels leave from `slot`, and each reports to all the `sinks`. Ethernet joins only DRAM to DRAM."""
        world, regions, buffer = teams[0].world, [team.routes for team in teams], slot.buffer
        if world.network is None:
            for (_, arrive), sink in product(messages, sinks):
                arrive(sink, seconds)
            return
        machine, queue = regions[0].wires.machine, "send" if isinstance(name, Link) else "collective"

        def start(network: Network, regions: Sequence[Routes], by_ethernet: bool, ends: Sequence[Arrive]) -> None:
            for number, ((parcel, _), arrive) in enumerate(zip(messages, ends)):
                lanes = router(regions, parcel, by_ethernet)
                bursts = bursts_of(parcel, number, lanes, slot, buffer.dtype, network.packet, LEAST_BURSTS * len(lanes))
                network.send(seconds + teams[0].setup_seconds, bursts, queue, arrive, (0, number))

        def trial(by_ethernet: bool) -> float:
            network, wires, times = Network(machine.noc.packet), Wires(machine), [0.0]
            idle = [Routes(wires, routes.floorplan, routes.region) for routes in regions]
            start(network, idle, by_ethernet, [lambda _, seconds: times.append(seconds)] * len(messages))
            network.run()
            return max(times)

        key = (name, *teams)
        if key not in self._by_ethernet:
            self._by_ethernet[key] = bool(machine.ethernet) and "sram" not in spaces and trial(True) < trial(False)
        world.messages += len(messages)
        start(world.network, regions, self._by_ethernet[key], [arrive for _, arrive in messages])
