"""A compiled program, as users hold it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dojort.dtypes import Array
from dojort.errors import ProgramError
from dojort.execute.executor import Executor
from dojort.program.archive import read_archive, write_archive
from dojort.program.code import Code
from dojort.program.feeds import checked_feeds
from dojort.program.summary import summarize
from dojort.timing.clock import Timing, time_step


class Program:
    """Comes from `dojoc.compile` or `dojort.load`. Its interface is `run`, `summary`, `state_dict` and `save`."""

    def __init__(self, code: Code, arrays: Mapping[str, Array] | None, solver_seconds: float | None = None) -> None:
        self.code = code
        self._arrays = arrays
        self._solver_seconds = solver_seconds
        self._machine: Executor | None = None  # As the last step left it

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Runs one step, and gives the outputs in the model's order. A step that is refused changes no state."""
        code = self.code
        self._weights()
        feeds = checked_feeds(code.inputs, inputs)
        # Weights that arrive as inputs have to be loaded again.
        input_homes = {port.home for port in code.inputs.values()}
        is_loaded = self._machine and not any(getattr(load, "source", None) in input_homes for load in code.setup)
        machine = self._machine.copy() if self._machine and is_loaded else Executor(code)
        for name, array in feeds.items():
            machine.put(code.inputs[name].home, array)
        if not is_loaded:
            for name, home in code.images.items():
                machine.put(home, self._array(name))
            machine.run(code.setup)
        machine.run(code.step)
        with np.errstate(all="ignore"):
            outputs = {
                name: machine.get(port.home).astype(port.dtype.numpy, "C") for name, port in code.outputs.items()
            }
        self._machine = machine
        return outputs

    def summary(self) -> dict[str, Any]:
        """The modelled time and what it rests on, in SI units. docs/cli.md lists the keys."""
        return summarize(self.code, self.timing, self._solver_seconds)

    def state_dict(self) -> dict[str, Array]:
        """The current weights and buffers of a program that changes some, under the model's own keys."""
        return {key: np.array(self._array(name)) for key, name in self.code.state_dict.items()}

    def save(self, path: str | Path) -> None:
        """Writes the program with its current state, so that training resumes exactly."""
        arrays = None if self._arrays is None else {name: self._array(name) for name in self.code.images}
        write_archive(path, self.code, arrays)

    @cached_property
    def timing(self) -> Timing:
        return time_step(self.code)

    def _weights(self) -> Mapping[str, Array]:
        if self._arrays is None:
            raise ProgramError("this program was compiled with --no-weights, so it can be timed but has no values")
        return self._arrays

    def _array(self, name: str) -> Array:
        if self._machine and name in self.code.state:
            home = self.code.state[name]
            return self._machine.get(home).astype(home.buffer.dtype.numpy, copy=False)
        return self._weights()[name]


def load(path: str | Path) -> Program:
    """Opens a `.dojo` file. No code in it is ever run by Python."""
    return Program(*read_archive(path))
