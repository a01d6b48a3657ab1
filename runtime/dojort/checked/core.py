"""A core with its own clock, memories and place in its listing, and the region that it belongs to."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dojort.checked.memory import FaultError, Memory, Region, Use
from dojort.checked.network import Network
from dojort.checked.routes import Routes
from dojort.errors import DojocError, ProgramError
from dojort.mesh.instructions import Space


class Order:
    """An instruction at one trip of its loops, decoded once for all the cores."""

    context = ""  # Its layer and trip, for messages

    def run(self, core: Core) -> bool:
        """False if the core must wait. It then tries again when a message has arrived."""
        raise NotImplementedError

    def shown(self, core: Core) -> str:
        """The instruction as the core's listing begins it."""
        raise NotImplementedError

    def culprit(self, core: Core, fault: FaultError) -> Core:
        """The DRAM at the edge has no listing, so its faults are those of the core that it serves."""
        return core


@dataclass(eq=False)
class World:
    """What all the regions share."""

    has_values: bool
    network: Network | None = None  # Without one, messages arrive at once.
    teams: list[list[Team]] = field(default_factory=list)  # By stage and replica
    ready: deque[Core] = field(default_factory=deque)
    meetings: dict[Hashable, Any] = field(default_factory=dict)  # Transfers that some core has yet to reach
    messages: int = 0

    def run(self, listings: Iterable[tuple[Team, Sequence[Order]]]) -> float:
        """Runs every core from time zero to the end of its listing, and gives the time of the last."""
        cores = []
        for team, listing in listings:
            for core in team.members:
                core.listing, core.position, core.seconds = listing, 0, 0.0
                cores.append(core)
        self.ready.extend(cores)
        while self.ready or (self.network and self.network.run(self.ready)):
            self.ready.popleft().advance()
        self.meetings.clear()
        if stuck := [core for core in cores if core.position < len(core.listing)]:
            firsts = {core.team.stage: core for core in reversed(stuck)}
            waits = "; ".join(firsts[stage].doing() for stage in sorted(firsts))
            raise ProgramError(f"deadlock: no message is under way, and these wait for one: {waits}")
        return max(core.seconds for core in cores)


class Team:
    """The members of one region."""

    def __init__(self, world: World, routes: Routes, stage: int, replica: int, used: dict[Space, int]) -> None:
        self.world, self.routes, self.stage, self.replica = world, routes, stage, replica
        machine = routes.machine
        sizes: dict[Space, int] = {"sram": machine.core.sram, "dram": machine.dram_addresses}

        def memories(*spaces: Space) -> dict[Space, Memory]:
            return {space: Memory(sizes[space], used[space] * world.has_values) for space in spaces}

        is_local = machine.dram.is_local
        self.members = [
            Core(self, at, memories("sram", "dram") if is_local else memories("sram")) for at in range(routes.edge)
        ]
        self.members += [] if is_local else [Core(self, routes.edge, memories("dram"))]
        self.setup_seconds = machine.noc.setup_cycles / machine.core.clock


class Core:
    """The DRAM at a region's edge is one too: it owns what lies there, follows the stream, and computes nothing."""

    def __init__(self, team: Team, member: int, memories: dict[Space, Memory]) -> None:
        self.team, self.member, self.memories = team, member, memories
        self.listing: Sequence[Order] = ()
        self.position = 0
        self.seconds = 0.0
        self.running = ""  # The section run that it is in, for messages
        self.held: dict[Hashable, list[Region]] = {}
        self.exchanges: dict[tuple[Space, int], list[Hashable]] = {}  # The tags of those under way, by buffer
        self.signalled: dict[int, float] = {}  # By tag: when it said that it is ready for a transfer yet to start
        self._expected: dict[Hashable, int] = {}  # Per tag: its messages, either way, that are yet to arrive
        self._arrived: dict[Hashable, float] = {}

    @property
    def name(self) -> str:
        routes = self.team.routes
        return "the DRAM" if self.member == routes.edge else "core ({},{})".format(*routes.places[self.member])

    def advance(self) -> None:
        try:
            while self.position < len(self.listing) and self.listing[self.position].run(self):
                self.position += 1
        except FaultError as fault:
            blamed = self.listing[self.position].culprit(self, fault)
            raise ProgramError(f"{fault.kind}: {self.doing(blamed)}: {fault}") from None
        except DojocError as error:
            raise type(error)(f"{self.doing()}: {error}") from None

    def doing(self, blamed: Core | None = None) -> str:
        core, order = blamed or self, self.listing[self.position]
        context = ", ".join(filter(None, [order.context, self.running]))
        return f"{core.name} at `{order.shown(core)}`{f' ({context})' * bool(context)}"

    def hold(self, region: Region, use: Use) -> None:
        region.uses.append(use)
        self.held.setdefault(use.tag, []).append(region)

    def expect(self, tag: Hashable, messages: int = 1) -> None:
        self._expected[tag] = self._expected.get(tag, 0) + messages

    def is_expecting(self, tag: Hashable) -> bool:
        """Whether it has ever been."""
        return tag in self._expected

    def signal(self, tag: Hashable, seconds: float) -> None:
        """One of the expected messages arrives at that time."""
        self._arrived[tag] = max(self._arrived.get(tag, 0.0), seconds)
        self._expected[tag] -= 1
        if not self._expected[tag]:
            self.team.world.ready.append(self)

    def wait(self, tag: Hashable) -> bool:
        if self._expected.get(tag):
            return False
        self.seconds = max(self.seconds, self._arrived.pop(tag, 0.0))
        for region in self.held.pop(tag, ()):
            region.uses = [use for use in region.uses if use.tag != tag]
        return True
