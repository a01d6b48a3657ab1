"""Runs a whole step: an executor per region, with the host's transfers, and the exchanges between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np

from dojort.collecting import rare_collections
from dojort.dtypes import Array, as_stored
from dojort.kernel.evaluate import UFUNCS
from dojort.mesh.code import Code
from dojort.mesh.execute.executor import Executor
from dojort.mesh.execute.tape import Playing
from dojort.mesh.instructions import Exchange, Fetch
from dojort.mesh.order import Wiring, run_order
from dojort.mesh.sharded import Cut
from dojort.program.facts import Port

# Elements. Where an argument is broadcast, NumPy copies rows that are shorter, which takes longer than the sums.
_BUFFER = 2**10


class System:
    """The memories of the whole machine."""

    def __init__(self, code: Code, executors: list[list[Executor]]) -> None:
        self._code, self._executors = code, executors  # By stage and replica

    @staticmethod
    @rare_collections()
    @np.errstate(all="ignore")
    def loaded(code: Code, array: Callable[[str], Array], feeds: Mapping[str, Array]) -> System:
        """A system with its weights in place. Some of them may be among the `feeds`."""
        executors = [
            [Executor(code.machine_of(region), stage.layers, replica) for replica, region in enumerate(stage.regions)]
            for stage in code.stages
        ]
        system = System(code, executors)
        system._feed(feeds)
        for stage, replicas in zip(code.stages, executors):
            images = [(home, array(name), code.sharded.get(name)) for name, home in stage.images.items()]
            images += [(home, np.broadcast_to(np.float32(0), home.layout.sizes), None) for home in stage.zeroed]
            for replica, executor in enumerate(replicas):
                for home, image, cut in images:
                    executor.put(home, cut.shard(image, replica, code.replicas) if cut else image)
                executor.run(stage.setup)
        return system

    @rare_collections()
    def stepped(self, feeds: Mapping[str, Array]) -> System:
        """The system after one more step. This one stays as it is, so a step that fails loses nothing."""
        code = self._code
        system = System(code, [[executor.copy() for executor in replicas] for replicas in self._executors])
        system._feed(feeds)
        wiring = Wiring(code)
        for run in run_order(code):
            system._run(wiring, *run)
        return system

    @np.errstate(all="ignore")
    def _run(self, wiring: Wiring, number: int, section: int, microbatch: int) -> None:
        """The replicas go from one exchange to the next together."""
        code, stage = self._code, self._code.stages[number]
        np.setbufsize(_BUFFER)  # Until errstate is left
        plays = [
            each.running(stage.unrolled[section], microbatch, stage.runs[section]) for each in self._executors[number]
        ]
        pauses = [next(play, None) for play in plays]
        while pauses[0]:
            exchange, arrays = pauses[0][0], [pause[1] for pause in pauses if pause]
            for link in (code.links[at] for at in wiring.links(number, exchange)):
                for receiver, array in zip(self._executors[link.target], arrays):
                    receiver.put(code.ends_of(link)[1], array, microbatch)
            pauses = list(map(_resumed, plays, _collected(exchange, arrays) if exchange.is_collective else arrays))

    def output(self, name: str) -> Array:
        port = self._code.outputs[name]
        stage, replicas = next(each for each in zip(self._code.stages, self._executors) if name in each[0].outputs)
        if port.batch_dim is None:
            return replicas[0].get(stage.outputs[name])
        microbatches = range(self._code.microbatches)
        return port.joined([e.get(stage.outputs[name], m) for e in replicas for m in microbatches])

    def state(self, name: str) -> Array | None:
        """None for an array that no step changes."""
        for stage, replicas in zip(self._code.stages, self._executors):
            if name in stage.state:
                home, cut = stage.state[name], self._code.sharded.get(name)
                array = cut.whole([executor.get(home) for executor in replicas]) if cut else replicas[0].get(home)
                return array.astype(home.buffer.dtype.numpy, copy=False)
        return None

    def _feed(self, feeds: Mapping[str, Array]) -> None:
        for name, array in feeds.items():
            # A new object, since the caller may have changed the array, and what was made from the old one is kept.
            parts = self._parts(self._code.inputs[name], array.view())
            for stage, replicas in zip(self._code.stages, self._executors):
                for executor, microbatches in zip(replicas, parts) if name in stage.inputs else ():
                    for microbatch, part in enumerate(microbatches):
                        executor.put(stage.inputs[name], part, microbatch)

    def _parts(self, port: Port, array: Array) -> list[list[Array]]:
        if port.batch_dim is None:
            return [[array]] * self._code.replicas
        parts = port.cut(array, self._code.replicas * (count := self._code.microbatches))
        return [parts[at : at + count] for at in range(0, len(parts), count)]


def _resumed(play: Playing, array: Array) -> tuple[Exchange, Array] | None:
    try:
        return play.send(array)
    except StopIteration:
        return None


def _collected(exchange: Exchange, arrays: Sequence[Array]) -> list[Array]:
    """What each replica gets of a collective."""
    whole, count = exchange.whole_and_shard[0], len(arrays)
    dtype, cut = whole.buffer.dtype, exchange.result and Cut(exchange.dim, whole.layout.sizes[exchange.dim])
    parts = [np.asarray(array, dtype.carrier) for array in arrays]
    if cut and exchange.action == "allgather":
        return [cut.whole(parts)] * count
    total = as_stored(np.asarray(reduce(UFUNCS[exchange.combine or ""], parts)), dtype)
    return [cut.shard(total, replica, count) if cut else total for replica in range(count)]


def has_weight_inputs(code: Code) -> bool:
    """Whether the setup loads some of what the host feeds, and so has to run again for every step."""
    return any(
        isinstance(load, Fetch) and load.source in stage.inputs.values()
        for stage in code.stages
        for load in stage.setup
    )
