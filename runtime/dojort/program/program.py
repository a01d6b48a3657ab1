"""A compiled program, as users hold it."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from dojort.dtypes import Array
from dojort.errors import ProgramError
from dojort.host_memory import keep_freed_memory, require_host_memory
from dojort.mesh.code import Code
from dojort.program.archive import StoredArrays, write_archive
from dojort.program.consistency import blaming_file
from dojort.program.feeds import checked_feeds, describing_indices
from dojort.rdu.code import RduCode


class Memories(Protocol):
    """The memories of the whole machine, between two steps."""

    def stepped(self, feeds: Mapping[str, Array]) -> Self: ...

    def output(self, name: str) -> Array: ...

    def state(self, name: str) -> Array | None: ...


C = TypeVar("C", bound=Code | RduCode)
M = TypeVar("M", bound=Memories)


class Program(ABC, Generic[C, M]):
    """Comes from `dojoc.compile` or `dojort.load`. Its interface is `run`, `summary`, `state_dict` and `save`."""

    def __init__(self, code: C, arrays: Mapping[str, Array] | None, solver_seconds: float | None = None) -> None:
        self.code = code
        self._arrays = arrays
        self._solver_seconds = solver_seconds
        self._path: str | Path | None = None  # The file that is to blame for what goes wrong within it
        self._system: M | None = None  # As the last step left it
        self._lock = threading.RLock()  # Threads take turns, or two steps would start from one state.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Runs one step, and gives the outputs in the model's order. A step that is refused changes no state."""
        with self._lock, self._blaming():
            return self._run(inputs)

    def summary(self) -> dict[str, Any]:
        """The modelled time and what it rests on, in SI units. docs/cli.md lists the keys."""
        with self._lock, self._blaming():
            return self._summary()

    def state_dict(self) -> dict[str, Array]:
        """The current weights and buffers of a program that changes some, under the model's own keys.

        Those stored as bfloat16, which NumPy lacks, come as float32.
        """
        with self._lock:
            arrays = {key: self._array(name) for key, name in self.code.state_dict.items()}
        return {key: np.array(a, np.float32 if a.dtype.name == "bfloat16" else None) for key, a in arrays.items()}

    def save(self, path: str | Path) -> None:
        """Writes the program with its current state, so that training resumes exactly."""
        with self._lock:
            arrays = None if self._arrays is None else self._weights()
            arrays = arrays if self._system is None else {name: self._array(name) for name in self.code.images}
            was_untrained = not isinstance(self._arrays, StoredArrays) or self._arrays.is_untrained
            write_archive(path, self.code, arrays, was_untrained and self._system is None)

    def _blaming(self) -> AbstractContextManager[None]:
        return nullcontext() if self._path is None else blaming_file(self._path)

    def _run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        code = self.code
        self._weights()
        if self._system is None:
            require_host_memory(self._host_bytes(), "computing values", "Run it without --inputs, to time it only.")
            keep_freed_memory()
        feeds = checked_feeds(code.inputs, inputs)
        with describing_indices(feeds):
            system = self._ready(feeds).stepped(feeds)
        with np.errstate(all="ignore"):
            outputs = {name: system.output(name).astype(port.dtype.numpy, "C") for name, port in code.outputs.items()}
        self._system = system
        return outputs

    @abstractmethod
    def _summary(self) -> dict[str, Any]: ...

    @abstractmethod
    def _host_bytes(self) -> float:
        """What computing values takes at the least."""

    @abstractmethod
    def _ready(self, feeds: Mapping[str, Array]) -> M:
        """The machine with its weights in place, some of which may be among the `feeds`."""

    def _weights(self) -> Mapping[str, Array]:
        if self._arrays is None:
            raise ProgramError("this program was compiled with --no-weights, so it can be timed but has no values")
        if isinstance(self._arrays, StoredArrays):
            self._arrays.require_unchanged()
        return self._arrays

    def _array(self, name: str) -> Array:
        weights = self._weights()
        current = self._system.state(name) if self._system else None
        return weights[name] if current is None else current
