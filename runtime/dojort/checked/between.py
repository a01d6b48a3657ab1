"""What whole regions do together: sends between stages, and collectives between replicas.

Each begins once every member of the regions concerned has reached it. The members go on meanwhile.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod

from dojort.checked.core import Core, Order, Team
from dojort.checked.memory import FaultError, Region, Slot, Use, slot_of
from dojort.checked.network import Lane
from dojort.checked.notation import exchange_text
from dojort.checked.parcels import Home, Parcel, block_parcels, dealt_parcels, groups, window_parcels
from dojort.checked.routes import Routes
from dojort.checked.spine import ARRIVED, LEFT, End, collective_lanes, link_lanes
from dojort.checked.transfers import combined
from dojort.checked.ways import Ways
from dojort.dtypes import Array, convert
from dojort.kernel.access import Access
from dojort.machine.region import chained
from dojort.mesh.code import Link
from dojort.mesh.instructions import Exchange, Shards

Launch = Callable[[float], None]


class _ExchangeOrder(Order):
    def __init__(self, exchange: Exchange, microbatch: int) -> None:
        self._exchange, self._microbatch = exchange, microbatch

    def shown(self, core: Core) -> str:
        return exchange_text(self._exchange)

    def culprit(self, core: Core, fault: FaultError) -> Core:
        return core.team.members[0] if core.member == core.team.routes.edge else core

    def _slot(self, home: Shards) -> Slot:
        return slot_of(home.buffer, self._microbatch)

    def _hold(self, core: Core, home: Shards, tag: Hashable, is_write: bool, is_new: bool = False) -> None:
        """The member's block, if it has one, is the exchange's until it waits for `tag`."""
        owners, site = Home.of(home, core.team.routes), partial(exchange_text, self._exchange)
        if core.member in (owners.owners if is_new else block_parcels(owners)):
            memory = core.memories[home.buffer.space]
            region = memory.write(self._slot(home), site) if is_new else memory.read(self._slot(home))
            if is_write and region.uses:
                raise FaultError("race", f"it writes {region.slot} while `{region.uses[0].site()}` may still use it")
            core.hold(region, Use(tag, is_write, None, site))
            core.team.world.meetings[core, tag, is_new] = region

    def _start(self, core: Core, tag: Hashable) -> None:
        core.expect(tag)
        for home in (self._exchange.home, self._exchange.target):
            core.exchanges.setdefault((home.buffer.space, home.buffer.address), []).append(tag)

    def _gathered(self, core: Core, teams: Sequence[Team]) -> float | None:
        """For the last member to come: the time at which all are there."""
        times = core.team.world.meetings.setdefault((teams[0], core.position), [])
        times.append(core.seconds)
        return max(times) if len(times) == sum(len(team.members) for team in teams) else None


class Await(_ExchangeOrder):
    def run(self, core: Core) -> bool:
        buffer = self._exchange.home.buffer
        if not all(map(core.wait, tags := core.exchanges.get((buffer.space, buffer.address), []))):
            return False
        tags.clear()
        return True


class Finish(Order):
    """A step ends when all of its exchanges have."""

    def run(self, core: Core) -> bool:
        if not all(core.wait(tag) for tags in core.exchanges.values() for tag in tags):
            return False
        core.exchanges.clear()
        return True

    def shown(self, core: Core) -> str:
        return "the end of the step"


class Offer(_ExchangeOrder):
    """Gives a link the slot for that micro-batch: at the start of a step, or by a `release` of the one before it."""

    def __init__(self, exchange: Exchange, microbatch: int, link: Link) -> None:
        super().__init__(exchange, microbatch)
        self._link = link

    def run(self, core: Core) -> bool:
        team, tag = core.team, (self._link, self._microbatch)
        self._hold(core, self._exchange.home, tag, is_write=True, is_new=True)
        core.expect(tag)
        if (seconds := self._gathered(core, [team])) is not None:
            source = team.world.teams[self._link.source][team.replica]
            if self._exchange.action == "release":
                way = team.routes.wires.between(team.routes.region.middle, source.routes.region.middle)
                seconds += sum(each.latency for each in way)
            team.world.meetings[source, tag] = seconds
            _launch_sends(source)
        return True


class Receive(_ExchangeOrder):
    def __init__(self, exchange: Exchange, microbatch: int, link: Link) -> None:
        super().__init__(exchange, microbatch)
        self._link = link

    def run(self, core: Core) -> bool:
        tag = (self._link, self._microbatch)
        return core.is_expecting(tag) and core.wait(tag)


class Send(_ExchangeOrder):
    def __init__(self, exchange: Exchange, microbatch: int, link: Link, target: Shards, ways: Ways) -> None:
        super().__init__(exchange, microbatch)
        self._link, self._target, self._ways = link, target, ways

    def run(self, core: Core) -> bool:
        team = core.team
        self._hold(core, self._exchange.home, self, is_write=False)
        self._start(core, self)
        if (seconds := self._gathered(core, [team])) is not None:
            queue = team.world.meetings.setdefault(team, deque())
            queue.append(((self._link, self._microbatch), seconds, partial(self._send, team)))
            _launch_sends(team)
        return True

    def _send(self, team: Team, seconds: float) -> None:
        world, tag, source = team.world, (self._link, self._microbatch), self._exchange.home
        target = world.teams[self._link.target][team.replica]
        home = Home.of(self._target, target.routes)
        layout, dims = home.layout, range(len(home.layout.sizes))
        readers = groups(layout, home.columns, frozenset(dims))
        readers = readers if home.edge is None else [(origin, (home.edge,)) for origin, _ in readers]
        parcels = window_parcels(Home.of(source, team.routes), layout, Access.plain(dims), (0,) * len(dims), readers)
        landed = _countdown(len(parcels), seconds, target.members, tag)
        left = _countdown(len(parcels), seconds, team.members, self)
        spaces = source.buffer.space, self._target.buffer.space

        def arrive(parcel: Parcel, payload: Array | None, sink: int, seconds: float) -> None:
            if sink == ARRIVED and payload is not None:
                landing = world.meetings[target.members[parcel.workers[0]], tag, True]
                landing.elements[parcel.in_tile()] = convert(payload, self._target.buffer.dtype)
            (landed if sink == ARRIVED else left)(seconds)

        def lanes(regions: Sequence[Routes], parcel: Parcel, by_ethernet: bool) -> list[Lane]:
            ends = End(parcel.owner, spaces[0]), End(parcel.workers[0], spaces[1])
            return link_lanes(regions[0], ends[0], regions[1], ends[1], by_ethernet)

        messages = []
        for parcel in parcels:
            held = world.meetings[team.members[parcel.owner], self, False].elements
            messages.append((parcel, partial(arrive, parcel, held[parcel.in_home()] if world.has_values else None)))
        seconds += _software_seconds(source, team)
        self._ways.send(
            self._link, [team, target], seconds, messages, lanes, self._slot(source), (LEFT, ARRIVED), spaces
        )


def _software_seconds(home: Shards, team: Team) -> float:
    return team.routes.machine.software_seconds(float(prod(home.buffer.shape) * home.buffer.dtype.bytes))


def _launch_sends(team: Team) -> None:
    """In the order of its queue, each once its target has offered a slot."""
    meetings = team.world.meetings
    queue: deque[tuple[Hashable, float, Launch]] = meetings.setdefault(team, deque())
    while queue and (team, queue[0][0]) in meetings:
        tag, seconds, launch = queue.popleft()
        meetings[team, "launched"] = max(seconds, meetings[team, tag], meetings.get((team, "launched"), 0.0))
        launch(meetings[team, "launched"])


class Collective(_ExchangeOrder):
    """Each part of the tensor has a root: the replica that holds its shard, or the last in an all-reduce's chain."""

    def __init__(self, exchange: Exchange, microbatch: int, ways: Ways) -> None:
        super().__init__(exchange, microbatch)
        self._ways = ways

    def run(self, core: Core) -> bool:
        exchange, replicas = self._exchange, core.team.world.teams[core.team.stage]
        self._hold(core, exchange.home, self, is_write=exchange.result is None)
        if exchange.result:
            self._hold(core, exchange.result, self, is_write=True, is_new=True)
        self._start(core, self)
        if (seconds := self._gathered(core, replicas)) is not None:
            self._send([replicas[at] for at in chained([team.routes.region for team in replicas])], seconds)
        return True

    def _send(self, teams: Sequence[Team], seconds: float) -> None:
        exchange, world, routes = self._exchange, teams[0].world, teams[0].routes
        action, (whole, shard) = exchange.action, exchange.whole_and_shard
        homes, spaces = (Home.of(whole, routes), Home.of(shard, routes)), (whole.buffer.space, shard.buffer.space)
        if action == "allreduce":
            roots = dict.fromkeys(block_parcels(homes[0]).values(), len(teams) - 1)
        else:
            dealt = (dealt_parcels(*homes, exchange.dim, team.replica, len(teams)) for team in teams)
            roots = {parcel: root for root, parcels in enumerate(dealt) for parcel in parcels}
        sinks = range(1 if action == "reducescatter" else len(teams))
        done = _countdown(len(roots) * len(sinks), seconds, [core for team in teams for core in team.members], self)

        def held(team: Team, member: int, is_result: bool) -> Array:
            region: Region = world.meetings[team.members[member], self, is_result]
            return region.elements

        def payload_of(parcel: Parcel) -> Array:
            if action == "allgather":
                return held(teams[roots[parcel]], parcel.workers[0], False)[parcel.in_tile()]
            parts = [held(team, parcel.owner, False)[parcel.in_home()] for team in teams]
            return combined(exchange.combine, parts, whole.buffer.dtype)

        def arrive(parcel: Parcel, payload: Array | None, sink: int, seconds: float) -> None:
            if payload is not None and action == "reducescatter":
                held(teams[roots[parcel]], parcel.workers[0], True)[parcel.in_tile()] = payload
            elif payload is not None:
                held(teams[sink], parcel.owner, action == "allgather")[parcel.in_home()] = payload
            done(seconds)

        def lanes(regions: Sequence[Routes], parcel: Parcel, by_ethernet: bool) -> list[Lane]:
            ends = End(parcel.owner, spaces[0]), End((parcel.workers or [parcel.owner])[0], spaces[1])
            return collective_lanes(action, regions, *ends, roots[parcel], by_ethernet)

        for team in teams if action == "reducescatter" else ():
            for member in homes[1].owners:
                held(team, member, True)[...] = 0  # A shard that is short is filled up.
        messages = [(each, partial(arrive, each, payload_of(each) if world.has_values else None)) for each in roots]
        seconds += _software_seconds(whole, teams[0]) * (2 if action == "allreduce" else 1)
        self._ways.send(exchange, teams, seconds, messages, lanes, self._slot(whole), sinks, spaces)


def _countdown(count: int, seconds: float, members: Sequence[Core], tag: Hashable) -> Callable[[float], None]:
    """What to call as each of `count` messages arrives. The last signals all the `members`."""
    times: list[float] = []

    def arrive(seconds: float) -> None:
        times.append(seconds)
        for member in members if len(times) > count else ():
            member.signal(tag, max(times))

    arrive(seconds)
    return arrive
