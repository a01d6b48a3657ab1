"""Runs whole steps of a program for PCUs and PMUs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from dojort.checked.memory import FaultError
from dojort.checked.rdu.boxes import lengths, within
from dojort.checked.rdu.events import Events, Process
from dojort.checked.rdu.fabric import Fabric
from dojort.checked.rdu.kernels import Computing
from dojort.checked.rdu.memory import Memories
from dojort.checked.rdu.nodes import Loading, Prefetching, Running, Storing
from dojort.checked.rdu.rules import require_configurable, require_room
from dojort.checked.rdu.section import Launch, World
from dojort.checked.rdu.streams import Streams
from dojort.dtypes import Array, as_stored
from dojort.errors import ProgramError
from dojort.rdu.code import Home, Kernel, Load, RduCode


class Rdus:
    """All ranks. Each goes through the sections at its own pace, and only their messages order them."""

    def __init__(self, code: RduCode, array: Callable[[str], Array] | None) -> None:
        self._code, fabric, homes = code, Fabric(code), code.homes()
        require_room(code, fabric.sites.stage_sites)
        memories = [Memories(homes, rank, code.ranks, array is not None) for rank in range(code.ranks)]
        self._world = World(code, fabric, memories, array is not None)
        self._streams = cache(lambda number: Streams(code.configurations[number], code.ranks))
        self._launches: dict[int, tuple[Launch, list[list[Running]]]] = {}  # Those that some rank has yet to end
        self._ends: list[float] = []
        for name, home in code.images.items():
            self._put(home, array(name) if array else None)

    def step(self, feeds: Mapping[str, Array] | None) -> tuple[dict[str, Any], dict[str, Array]]:
        """Its summary and, with values, its outputs."""
        code, world = self._code, self._world
        for name, home in code.input_homes.items():
            self._put(home, None if feeds is None else feeds[name])
        world.events, world.messages, self._ends = Events(), 0, []
        for rank in range(code.ranks):
            world.events.start(self._rank(rank))
        world.events.run()
        if len(self._ends) < code.ranks:
            raise self._launches[min(self._launches)][0].deadlock()
        outputs = {name: self._get(name, code.output_homes[name]) for name in code.outputs}
        kernels = [kernel for each in code.configurations for kernel in each.kernels.values()]
        cores = code.ranks * len({site for kernel in kernels for site in kernel.computing_sites})
        summary = {"step_seconds": max(self._ends), "cores": cores, "messages": world.messages, "link_crossings": None}
        return summary, {name: array.astype(code.outputs[name].dtype.numpy) for name, array in outputs.items()}

    def state(self) -> dict[str, Array]:
        homes = {name: self._code.images[name] for name in self._code.state}
        return {name: self._get(name, home).astype(home.tensor.dtype.numpy) for name, home in homes.items()}

    def _rank(self, rank: int) -> Process:
        code, events = self._code, self._world.events
        for number in range(len(code.sections)):
            yield float(code.machine.socket.start_seconds(len(code.sections)))
            if number not in self._launches:
                self._launches[number] = self._launched(number)
            launch, nodes = self._launches[number]
            for rings in launch.rings.values():
                rings[rank].is_open = True
                events.wake(rings[rank].signal)
            for node in nodes:
                events.start(node[rank].run())
            for node_number in range(len(nodes)):
                while (node_number, rank) not in launch.ended:
                    yield launch.progress
            if len(launch.ended) == len(nodes) * code.ranks:
                self._launches.pop(number, None)
        self._ends.append(events.now)

    def _launched(self, number: int) -> tuple[Launch, list[list[Running]]]:
        launch = Launch(self._world, number, self._streams(self._code.sections[number].configuration))
        require_configurable(launch)
        ranks, nodes = range(self._code.ranks), list[list[Running]]()
        for at, node in enumerate(launch.configuration.nodes):
            if isinstance(node, Kernel):
                twins: list[Computing] = []
                twins += [Computing(launch, at, rank, twins) for rank in ranks]
                nodes.append([*twins])
            else:
                kind = (Prefetching if node.prefetch else Loading) if isinstance(node, Load) else Storing
                nodes.append([kind(launch, at, rank) for rank in ranks])
        return launch, nodes

    def _put(self, home: Home, whole: Array | None) -> None:
        everything = tuple(map(range, home.tensor.shape))
        if whole is not None and whole.shape != home.tensor.shape:  # The rest is room for an update.
            whole, front = np.ones(home.tensor.shape, whole.dtype), whole
            whole[tuple(map(slice, front.shape))] = front
        for memories in self._world.memories:
            if all(box := memories.own(home)):
                data = None if whole is None else as_stored(whole[within(box, everything)], home.tensor.dtype)
                memories.write(home, box, data)

    def _get(self, name: str, home: Home) -> Array:
        """The host reads every rank, and takes what they all hold from the first."""
        everything = tuple(map(range, home.tensor.shape))
        whole = np.zeros(lengths(everything) if self._world.has_values else 0, home.tensor.dtype.carrier)
        for memories in reversed(self._world.memories):
            try:
                if all(box := memories.own(home)) and (data := memories.read(home, box)) is not None:
                    whole[within(box, everything)] = data
            except FaultError as fault:
                raise ProgramError(f"{fault.kind} after the step, as the host reads {name!r}: {fault}") from None
        return whole
