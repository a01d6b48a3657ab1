"""A program for a mesh or a torus of cores."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from dojort.dtypes import Array
from dojort.mesh.code import Code
from dojort.mesh.execute.footprint import host_bytes
from dojort.mesh.execute.rehearsal import rehearse
from dojort.mesh.execute.system import System, has_weight_inputs
from dojort.mesh.summary import summarize
from dojort.mesh.timing.doubling import seconds_if_doubled
from dojort.mesh.timing.step import Timer, Timing
from dojort.program.program import Program


class MeshProgram(Program[Code, System]):
    def __init__(
        self,
        code: Code,
        arrays: Mapping[str, Array] | None,
        solver_seconds: float | None = None,
        timer: Timer | None = None,
    ) -> None:
        super().__init__(code, arrays, solver_seconds)
        self.timer = timer or Timer()

    @cached_property
    def timing(self) -> Timing:
        rehearse(self.code)
        return self.timer.step(self.code)

    def _summary(self) -> dict[str, Any]:
        return summarize(self.code, self.timing, self._doubled, self._solver_seconds)

    @cached_property
    def _doubled(self) -> dict[str, float]:
        return seconds_if_doubled(self.code, self.timer)

    def _host_bytes(self) -> float:
        return host_bytes(self.code)

    def _ready(self, feeds: Mapping[str, Array]) -> System:
        if self._system is None or has_weight_inputs(self.code):
            return System.loaded(self.code, self._array, feeds)
        return self._system
