"""Runs a whole step: an executor per region, with the host's transfers, the links and the all-reduces between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from dojort.collecting import rare_collections
from dojort.dtypes import Array
from dojort.kernel.evaluate import UFUNCS
from dojort.mesh.code import Code
from dojort.mesh.execute.executor import Executor
from dojort.mesh.instructions import Fetch
from dojort.mesh.order import run_order
from dojort.program.facts import Port


class System:
    """The memories of the whole machine."""

    def __init__(self, code: Code, executors: list[list[Executor]]) -> None:
        self._code, self._executors = code, executors  # By stage and replica

    @staticmethod
    @rare_collections()
    def loaded(code: Code, array: Callable[[str], Array], feeds: Mapping[str, Array]) -> System:
        """With its weights in place. Some of them may be among the `feeds`."""
        executors = [
            [Executor(code.machine_of(region), stage.layers, replica) for replica, region in enumerate(stage.regions)]
            for stage in code.stages
        ]
        system = System(code, executors)
        system._feed(feeds)
        for stage, replicas in zip(code.stages, executors):
            images = [(home, array(name)) for name, home in stage.images.items()]
            images += [(home, np.broadcast_to(np.float32(0), home.layout.sizes)) for home in stage.zeroed]
            for executor in replicas:
                for home, image in images:
                    executor.put(home, image)
                executor.run(stage.setup)
        return system

    @rare_collections()
    def stepped(self, feeds: Mapping[str, Array]) -> System:
        """The system after one more step. This one stays as it is, so a step that fails loses nothing."""
        code = self._code
        system = System(code, [[executor.copy() for executor in replicas] for replicas in self._executors])
        system._feed(feeds)
        for run in run_order(code):
            stage, replicas = code.stages[run.stage], system._executors[run.stage]
            for executor in replicas:
                executor.run(stage.unrolled[run.section], run.microbatch)
            for total in run.totals:
                merged = reduce(UFUNCS[total.combine], (executor.get(total.home) for executor in replicas))
                for executor in replicas:
                    executor.put(total.home, np.asarray(merged))
            for link in run.sends:
                source, target = stage.outputs[link.name], code.stages[link.target].inputs[link.name]
                for sender, receiver in zip(replicas, system._executors[link.target]):
                    receiver.put(target, sender.get(source, run.microbatch), run.microbatch)
        return system

    def output(self, name: str) -> Array:
        port = self._code.outputs[name]
        stage, replicas = next(each for each in zip(self._code.stages, self._executors) if name in each[0].outputs)
        if port.batch_dim is None:
            return replicas[0].get(stage.outputs[name])
        microbatches = range(self._code.microbatches)
        return np.concatenate([e.get(stage.outputs[name], m) for e in replicas for m in microbatches], port.batch_dim)

    def state(self, name: str) -> Array | None:
        """None for an array that no step changes."""
        for stage, replicas in zip(self._code.stages, self._executors):
            if name in stage.state:
                return replicas[0].get(stage.state[name]).astype(stage.state[name].buffer.dtype.numpy, copy=False)
        return None

    def _feed(self, feeds: Mapping[str, Array]) -> None:
        for name, array in feeds.items():
            parts = self._parts(self._code.inputs[name], array)
            for stage, replicas in zip(self._code.stages, self._executors):
                for executor, microbatches in zip(replicas, parts) if name in stage.inputs else ():
                    for microbatch, part in enumerate(microbatches):
                        executor.put(stage.inputs[name], part, microbatch)

    def _parts(self, port: Port, array: Array) -> list[list[Array]]:
        if port.batch_dim is None:
            return [[array]] * self._code.replicas
        shares = np.split(array, self._code.replicas, port.batch_dim)
        return [np.split(share, self._code.microbatches, port.batch_dim) for share in shares]


def has_weight_inputs(code: Code) -> bool:
    """Whether the setup loads some of what the host feeds, and so has to run again for every step."""
    return any(
        isinstance(load, Fetch) and load.source in stage.inputs.values()
        for stage in code.stages
        for load in stage.setup
    )
