"""Runs instructions on the memories of all the cores of one region."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np

from dojort.dtypes import Array, as_stored
from dojort.machine.model import Machine
from dojort.mesh.execute import blocks
from dojort.mesh.execute.memory import Memories, Memory, Windows, copied, outline, values_in
from dojort.mesh.execute.recorder import Recorder
from dojort.mesh.execute.tape import Playing, Tape, Value
from dojort.mesh.instructions import Exchange, Instruction, Shards


@dataclass(frozen=True)
class _Recording:
    """What some instructions do to any memories with this outline. No address, check or call depends on the data."""

    instructions: Sequence[Instruction]
    outline: list[object]
    inputs: list[Value]
    tape: Tape
    after: Memories


class Executor:
    def __init__(self, machine: Machine, layers: Sequence[Sequence[str]], replica: int = 0) -> None:
        self._layers, self._replica = layers, replica
        self._memories = {"sram": Memory("SRAM", machine.core.sram), "dram": Memory("DRAM", machine.dram_addresses)}
        self._arrays: dict[Value, Array] = {}
        self._recordings: dict[tuple[int, int], _Recording] = {}  # By the identity of a section, and the micro-batch

    def copy(self) -> Executor:
        """Cheap, since data is shared."""
        twin = copy(self)
        twin._memories, twin._arrays = copied(self._memories), dict(self._arrays)
        return twin

    def put(self, home: Shards, array: Array, microbatch: int = 0) -> None:
        """Writes a tensor from outside the region."""
        self._begin(microbatch)
        if array.size:
            layout, dtype, tensor = blocks.shared(home.layout), home.buffer.dtype, Value()
            self._arrays[tensor] = array if array.dtype == dtype.numpy else as_stored(array, dtype)
            held = Windows(tensor, array.shape, dtype, layout, blocks.plain_access(array.ndim))
            self._memories[home.buffer.space].write(home.buffer, 0, layout.grid, held)

    def get(self, home: Shards, microbatch: int = 0) -> Array:
        self._begin(microbatch)
        if 0 in home.layout.sizes:
            return np.zeros(home.layout.sizes, home.buffer.dtype.carrier)
        recorder = Recorder(self._memories, self._layers, self._replica)
        extent = recorder.read(home.buffer, 0, home.layout.grid)
        tensor, arrays = recorder.tensor(extent, home), {extent.value: self._arrays[extent.value]}
        recorder.tape.close([tensor])
        recorder.tape.play(arrays)
        return np.asarray(arrays[tensor], home.buffer.dtype.carrier)

    def run(self, instructions: Sequence[Instruction]) -> None:
        """Those of a setup."""
        for _ in self.running(instructions, 0, 1):
            raise AssertionError

    def running(self, instructions: Sequence[Instruction], microbatch: int, runs: int) -> Playing:
        """One of a section's `runs`. It pauses at each send and collective."""
        self._begin(microbatch)
        key, before, inputs = (id(instructions), microbatch), outline(self._memories), values_in(self._memories)
        recording = self._recordings.get(key)
        if recording is None or recording.outline != before:
            for memory in self._memories.values():
                memory.unshare()
            recorder = Recorder(self._memories, self._layers, self._replica)
            ends = microbatch == 0, microbatch == runs - 1
            recorder.run([each for each in instructions if not isinstance(each, Exchange) or each.acts(*ends)])
            recorder.tape.close(values_in(self._memories))
            recording = self._recordings[key] = _Recording(instructions, before, inputs, recorder.tape, self._memories)
        self._arrays = {recorded: self._arrays[value] for recorded, value in zip(recording.inputs, inputs)}
        self._memories = copied(recording.after)
        return recording.tape.playing(self._arrays)

    def _begin(self, microbatch: int) -> None:
        for memory in self._memories.values():
            memory.microbatch = microbatch
