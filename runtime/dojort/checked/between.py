"""What whole regions do together: links between stages, and the replicas' all-reduces.

Each begins once every member of the regions that send has reached it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from dojort.checked.core import Core, Order, Team
from dojort.checked.memory import FaultError, Region, Use, slot_of
from dojort.checked.network import Lane
from dojort.checked.notation import await_text, link_text, total_text
from dojort.checked.parcels import Home, Parcel, block_parcels, groups, window_parcels
from dojort.checked.routes import Routes
from dojort.checked.spine import ARRIVED, LEFT, all_reduce_lanes, link_lanes
from dojort.checked.transfers import combined
from dojort.checked.ways import Ways
from dojort.dtypes import Array, convert
from dojort.kernel.access import Access
from dojort.machine.region import chained
from dojort.mesh.code import Code, Link, Total

_BETWEEN = "between regions"  # The tag that a region holds and waits by


class Finish(Order):
    """Waits for what the orders before it began."""

    def __init__(self, last: Order) -> None:
        self._last = last

    def run(self, core: Core) -> bool:
        return core.wait(_BETWEEN)

    def shown(self, core: Core) -> str:
        return self._last.shown(core)


class Await(Order):
    """Waits for the sends of a link up to the one numbered `last`."""

    def __init__(self, link: Link, last: int) -> None:
        self._link, self._last = link, last

    def run(self, core: Core) -> bool:
        team = core.team
        sends = team.world.meetings.get((team, self._link), ())
        if len(sends) <= self._last or not all(core.wait((self._link, at)) for at in range(self._last + 1)):
            return False
        team.ended = list(map(max, team.ended, sends[self._last]))
        return True

    def shown(self, core: Core) -> str:
        return await_text(self._link)


class _Collective(Order):
    def __init__(self, microbatch: int) -> None:
        self._microbatch = microbatch

    def culprit(self, core: Core, fault: FaultError) -> Core:
        return core.team.members[0] if core.member == core.team.routes.edge else core

    def _gathered(self, core: Core, teams: Sequence[Team]) -> float | None:
        """For the last member to come: the time at which all are there."""
        world = core.team.world
        core.expect(_BETWEEN)
        times = world.meetings.setdefault((teams[0], core.position), [])
        times.append(core.seconds)
        return max(times) if len(times) == sum(len(team.members) for team in teams) else None

    def _release(self, teams: Sequence[Team], messages: int, seconds: float) -> Callable[[float], None]:
        """What to call for each of so many `messages`. After the last, the teams' members go on."""
        members = [member for team in teams for member in team.members]
        return _countdown(messages, seconds, members, _BETWEEN)


class LinkOrder(_Collective):
    def __init__(self, code: Code, link: Link, microbatch: int, run: int, ways: Ways) -> None:
        super().__init__(microbatch)
        self._link, self._run, self._ways = link, run, ways
        self._source, self._target = (
            code.stages[link.source].outputs[link.name],
            code.stages[link.target].inputs[link.name],
        )

    def shown(self, core: Core) -> str:
        return link_text(self._link)

    def run(self, core: Core) -> bool:
        team = core.team
        if core.member in block_parcels(Home.of(self._source, team.routes)):
            core.memories["dram"].read(slot_of(self._source.buffer, self._microbatch))
        if (seconds := self._gathered(core, [team])) is not None:
            self._send(team, team.world.teams[self._link.target][team.replica], seconds)
        return True

    def _send(self, team: Team, target: Team, seconds: float) -> None:
        world, home = team.world, Home.of(self._target, target.routes)
        team.ended[team.stage] = self._run + 1
        sends = world.meetings.setdefault((target, self._link), [])
        tag = (self._link, len(sends))
        sends.append(list(team.ended))
        landings = {member: self._reserve(team, target.members[member], tag) for member in home.owners}
        layout, dims = home.layout, range(len(home.layout.sizes))
        readers = groups(layout, home.columns, frozenset(dims))
        readers = readers if home.edge is None else [(origin, (home.edge,)) for origin, _ in readers]
        source = Home.of(self._source, team.routes)
        parcels = window_parcels(source, layout, Access.plain(dims), (0,) * len(dims), readers)
        for member in target.members:
            member.expect(tag)
        landed = _countdown(len(parcels), seconds, target.members, tag)
        left = self._release([team], len(parcels), seconds)
        slot, dtype = slot_of(self._source.buffer, self._microbatch), self._target.buffer.dtype

        def arrive(parcel: Parcel, payload: Array | None, sink: int, seconds: float) -> None:
            if sink == ARRIVED and payload is not None:
                landings[parcel.workers[0]].elements[parcel.in_tile()] = convert(payload, dtype)
            (landed if sink == ARRIVED else left)(seconds)

        def lanes(regions: Sequence[Routes], parcel: Parcel, by_ethernet: bool) -> list[Lane]:
            return link_lanes(regions[0], parcel.owner, regions[1], parcel.workers[0], by_ethernet)

        messages = []
        for parcel in parcels:
            held = team.members[parcel.owner].memories["dram"].read(slot).elements
            messages.append((parcel, partial(arrive, parcel, held[parcel.in_home()] if world.has_values else None)))
        self._ways.send(self._link, [team, target], seconds, messages, lanes, slot, (LEFT, ARRIVED))

    def _reserve(self, source: Team, receiver: Core, tag: Hashable) -> Region:
        """Nothing tells a link that its target is ready, so the links before it must prove that."""
        slot, memory = slot_of(self._target.buffer, self._microbatch), receiver.memories["dram"]
        for region in memory.overlapping(slot):
            if region.last_run >= source.ended[receiver.team.stage]:
                raise FaultError("race", f"it writes {slot} of stage {receiver.team.stage}, which may still use it")
            if region.slot == slot:  # One link's sends arrive in order.
                region.uses = [
                    use for use in region.uses if not (isinstance(use.tag, tuple) and use.tag[0] == self._link)
                ]
        site = partial(link_text, self._link)
        region = memory.write(slot, site)
        region.last_run = -1
        receiver.hold(region, Use(tag, True, None, site))
        return region


class TotalOrder(_Collective):
    def __init__(self, total: Total, ways: Ways) -> None:
        super().__init__(0)
        self._total, self._ways, self._slot = total, ways, slot_of(total.home.buffer, 0)

    def shown(self, core: Core) -> str:
        return total_text(self._total)

    def run(self, core: Core) -> bool:
        replicas = core.team.world.teams[core.team.stage]
        teams = [replicas[at] for at in chained([team.routes.region for team in replicas])]
        parcels = block_parcels(Home.of(self._total.home, core.team.routes))
        if core.member in parcels:
            region = core.memories[self._slot.buffer.space].read(self._slot)
            core.hold(region, Use(_BETWEEN, True, None, partial(total_text, self._total)))
            core.team.world.meetings[core, self._total] = region
        if (seconds := self._gathered(core, teams)) is not None:
            self._send(teams, list(parcels.values()), seconds)
        return True

    def _send(self, teams: Sequence[Team], parcels: Sequence[Parcel], seconds: float) -> None:
        world, buffer = teams[0].world, self._slot.buffer
        releases = [self._release([team], len(parcels), seconds) for team in teams]

        def arrive(regions: Sequence[Region], payload: Array | None, sink: int, seconds: float) -> None:
            if payload is not None:
                regions[sink].elements[...] = payload
            releases[sink](seconds)

        def lanes(regions: Sequence[Routes], parcel: Parcel, by_ethernet: bool) -> list[Lane]:
            return all_reduce_lanes(regions, parcel.owner, buffer.space, by_ethernet)

        messages = []
        for parcel in parcels:
            regions = [world.meetings[team.members[parcel.owner], self._total] for team in teams]
            parts = [region.elements for region in regions]
            payload = combined(self._total.combine, parts, buffer.dtype) if world.has_values else None
            messages.append((parcel, partial(arrive, regions, payload)))
        self._ways.send(self._total, teams, seconds, messages, lanes, self._slot, range(len(teams)))


def _countdown(count: int, seconds: float, members: Sequence[Core], tag: Hashable) -> Callable[[float], None]:
    """What to call as each of `count` messages arrives. The last signals all the `members`."""
    times: list[float] = []

    def arrive(seconds: float) -> None:
        times.append(seconds)
        for member in members if len(times) > count else ():
            member.signal(tag, max(times))

    arrive(seconds)
    return arrive
