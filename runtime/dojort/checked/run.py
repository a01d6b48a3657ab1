"""Runs whole steps of a program core by core."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dojort.checked import host
from dojort.checked.core import Team, World
from dojort.checked.decode import Decoder
from dojort.checked.limits import require_small, used_bytes
from dojort.checked.network import Network
from dojort.checked.rdu.rules import require_small_rdus
from dojort.checked.rdu.run import Rdus
from dojort.checked.routes import Routes
from dojort.checked.wires import Wires
from dojort.collecting import rare_collections
from dojort.dtypes import Array
from dojort.mesh.code import Code
from dojort.mesh.instructions import Fetch, Shards
from dojort.program.feeds import checked_feeds
from dojort.rdu.code import RduCode


@dataclass(frozen=True)
class Checked:
    """What a run that broke no rule gives."""

    outputs: list[dict[str, Array]]  # Per step; none in a run without values
    state: dict[str, Array]  # The arrays that the steps changed, after the last
    summary: dict[str, Any]  # Of the first step. docs/checked.md lists the keys.


def run_checked(
    code: Code | RduCode, array: Callable[[str], Array] | None = None, steps: Sequence[Mapping[str, ArrayLike]] = ()
) -> Checked:
    """Runs a step on each of the feeds in `steps`, starting from the arrays that `array` gives by name.

    With no steps it checks and times without values. A broken rule is a `ProgramError`.
    """
    if isinstance(code, RduCode):
        return _run_rdus(code, array, steps)
    require_small(code, bool(steps))
    feeds = [checked_feeds(code.inputs, each) for each in steps]
    with rare_collections(), np.errstate(all="ignore"):  # Padding holds anything.
        machine = _Machine(code, array if steps else None)
        network = Network(code.machine.noc.packet)
        seconds, first = machine.step(feeds[0] if feeds else None, network)
        outputs = [first, *(machine.step(each, None)[1] for each in feeds[1:])] if feeds else []
        state = machine.state()
    summary = {
        "step_seconds": code.machine.launch_seconds + seconds,
        "cores": sum(team.routes.edge for teams in machine.world.teams for team in teams),
        "messages": machine.world.messages,
        "link_crossings": network.crossings,
    }
    return Checked(outputs, state if feeds else {}, summary)


def _run_rdus(code: RduCode, array: Callable[[str], Array] | None, steps: Sequence[Mapping[str, ArrayLike]]) -> Checked:
    require_small_rdus(code, bool(steps))
    feeds = [checked_feeds(code.inputs, each) for each in steps]
    with rare_collections(), np.errstate(all="ignore"):
        rdus = Rdus(code, array if steps else None)
        summaries, outputs = zip(*(map(rdus.step, feeds) if feeds else [rdus.step(None)]))
        return Checked(list(outputs), rdus.state(), summaries[0]) if feeds else Checked([], {}, summaries[0])


class _Machine:
    def __init__(self, code: Code, array: Callable[[str], Array] | None) -> None:
        self._code, self._array = code, array
        self.world = world = World(has_values=array is not None)
        wires = Wires(code.machine)
        for number, stage in enumerate(code.stages):
            used = used_bytes(stage)
            world.teams.append(
                [
                    Team(world, Routes(wires, code.floorplan, region), number, at, used)
                    for at, region in enumerate(stage.regions)
                ]
            )
        decoders = [Decoder(code, number, teams[0].routes) for number, teams in enumerate(world.teams)]
        self._setups, self._steps = [each.setup() for each in decoders], [each.step() for each in decoders]
        self._is_loaded = False
        # A setup that loads some of what the host feeds must run again for every step.
        self._reloads = any(
            isinstance(each, Fetch) and each.source in stage.inputs.values()
            for stage in code.stages
            for each in stage.setup
        )

    def step(self, feeds: Mapping[str, Array] | None, network: Network | None) -> tuple[float, dict[str, Array]]:
        """Its time, if it has a `network`, and its outputs. No core begins before all have ended the step before."""
        code, world = self._code, self.world
        state = self.state() if self._is_loaded and self._reloads else {}
        self._feed(feeds)
        if self._reloads or not self._is_loaded:
            self._load(state)
        world.network = network
        seconds = world.run((team, orders) for teams, orders in zip(world.teams, self._steps) for team in teams)
        world.network = None
        return seconds, {name: self._output(name) for name in code.outputs}

    def state(self) -> dict[str, Array]:
        stages = zip(self._code.stages, self.world.teams)
        return {name: self._whole(teams, name, home) for stage, teams in stages for name, home in stage.state.items()}

    def _whole(self, teams: Sequence[Team], name: str, home: Shards) -> Array:
        if not (cut := self._code.sharded.get(name)) or not self.world.has_values:
            return host.get(teams[0], name, home)
        shards = [host.get(team, name, home) for team in teams]
        rows = [shards[at % len(teams)].take(at // len(teams), cut.dim) for at in range(cut.length)]
        return np.stack(rows, cut.dim)

    def _own(self, team: Team, name: str, array: Array | None) -> Array | None:
        """What that replica holds of it. A short shard is filled up with rows that no result may depend on."""
        if array is None or not (cut := self._code.sharded.get(name)):
            return array
        count = self._code.replicas
        return array.take(range(team.replica, team.replica + cut.length, count), cut.dim, mode="wrap")

    def _load(self, state: Mapping[str, Array]) -> None:
        for stage, teams in zip(self._code.stages, self.world.teams):
            for team in teams:
                for name, home in stage.images.items():
                    array = state[name] if name in state else self._array and self._array(name)
                    host.put(team, name, home, self._own(team, name, array))
                for home in stage.zeroed:
                    host.put(
                        team, "zeros", home, self._array and np.zeros(home.layout.sizes, home.buffer.dtype.carrier)
                    )
        self.world.run((team, orders) for teams, orders in zip(self.world.teams, self._setups) for team in teams)
        self._is_loaded = True

    def _feed(self, feeds: Mapping[str, Array] | None) -> None:
        code = self._code
        for name, port in code.inputs.items():
            microbatches = 1 if port.batch_dim is None else code.microbatches
            parts: Sequence[Array | None] = [feeds[name] if feeds else None] * (code.replicas * microbatches)
            if feeds and port.batch_dim is not None:
                parts = port.cut(feeds[name], len(parts))
            for stage, teams in zip(code.stages, self.world.teams):
                for team in teams if name in stage.inputs else ():
                    for at in range(microbatches):
                        host.put(team, name, stage.inputs[name], parts[team.replica * microbatches + at], at)

    def _output(self, name: str) -> Array:
        code, port = self._code, self._code.outputs[name]
        stage, teams = next(each for each in zip(code.stages, self.world.teams) if name in each[0].outputs)
        if port.batch_dim is None:
            tensor = host.get(teams[0], name, stage.outputs[name])
        else:
            parts = [host.get(team, name, stage.outputs[name], at) for team in teams for at in range(code.microbatches)]
            tensor = port.joined(parts) if self.world.has_values else np.concatenate(parts)
        return tensor.astype(stage.outputs[name].buffer.dtype.carrier).astype(port.dtype.numpy)
