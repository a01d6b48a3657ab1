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
from dojort.execute.footprint import host_bytes, require_host_memory
from dojort.execute.system import System, has_weight_inputs
from dojort.program.archive import read_archive, write_archive
from dojort.program.code import Code
from dojort.program.consistency import blaming_file
from dojort.program.feeds import checked_feeds, describing_indices
from dojort.program.summary import summarize
from dojort.timing.doubling import seconds_if_doubled
from dojort.timing.step import Timer, Timing


class Program:
    """Comes from `dojoc.compile` or `dojort.load`. Its interface is `run`, `summary`, `state_dict` and `save`."""

    def __init__(
        self,
        code: Code,
        arrays: Mapping[str, Array] | None,
        solver_seconds: float | None = None,
        timer: Timer | None = None,
    ) -> None:
        self.code = code
        self._arrays = arrays
        self._solver_seconds = solver_seconds
        self.timer = timer or Timer()
        self._system: System | None = None  # As the last step left it

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Runs one step, and gives the outputs in the model's order. A step that is refused changes no state."""
        code, system = self.code, self._system
        self._weights()
        if system is None:
            require_host_memory(host_bytes(code), "computing values", "Run it without --inputs, to time it only.")
        feeds = checked_feeds(code.inputs, inputs)
        if system is None or has_weight_inputs(code):
            system = System.loaded(code, self._array, feeds)
        with describing_indices(feeds):
            system = system.stepped(feeds)
        with np.errstate(all="ignore"):
            outputs = {name: system.output(name).astype(port.dtype.numpy, "C") for name, port in code.outputs.items()}
        self._system = system
        return outputs

    def summary(self) -> dict[str, Any]:
        """The modelled time and what it rests on, in SI units. docs/cli.md lists the keys."""
        return summarize(self.code, self.timing, self._doubled, self._solver_seconds)

    def state_dict(self) -> dict[str, Array]:
        """The current weights and buffers of a program that changes some, under the model's own keys."""
        return {key: np.array(self._array(name)) for key, name in self.code.state_dict.items()}

    def save(self, path: str | Path) -> None:
        """Writes the program with its current state, so that training resumes exactly."""
        arrays = None if self._arrays is None else {name: self._array(name) for name in self.code.images}
        write_archive(path, self.code, arrays)

    @cached_property
    def timing(self) -> Timing:
        return self.timer.step(self.code)

    @cached_property
    def _doubled(self) -> dict[str, float]:
        return seconds_if_doubled(self.code, self.timer)

    def _weights(self) -> Mapping[str, Array]:
        if self._arrays is None:
            raise ProgramError("this program was compiled with --no-weights, so it can be timed but has no values")
        return self._arrays

    def _array(self, name: str) -> Array:
        current = self._system.state(name) if self._system else None
        return self._weights()[name] if current is None else current


class _StoredProgram(Program):
    """What goes wrong within it is blamed on its file."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(*read_archive(path))
        self._path = path

    def run(self, *args: Any, **keywords: Any) -> dict[str, Array]:
        with blaming_file(self._path):
            return super().run(*args, **keywords)

    def summary(self) -> dict[str, Any]:
        with blaming_file(self._path):
            return super().summary()


def load(path: str | Path) -> Program:
    """Opens a `.dojo` file. No code in it is ever run by Python."""
    return _StoredProgram(path)
