"""A program for PCUs and PMUs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from dojort.dtypes import Array
from dojort.program.program import Program
from dojort.rdu.clock import RduTiming, time_step
from dojort.rdu.code import RduCode
from dojort.rdu.execute import RduSystem, host_bytes
from dojort.rdu.rehearsal import rehearse
from dojort.rdu.summary import seconds_if_doubled, summarize


class RduProgram(Program[RduCode, RduSystem]):
    @cached_property
    def timing(self) -> RduTiming:
        timing = time_step(self.code)
        rehearse(self.code)
        return timing

    def _summary(self) -> dict[str, Any]:
        return summarize(self.code, self.timing, self._cautious, self._doubled, self._solver_seconds)

    @cached_property
    def _cautious(self) -> float:
        if not (machine := self.code.machine).cautious:
            return self.timing.seconds
        return time_step(replace(self.code, machine=machine.at_cautious_ends())).seconds

    @cached_property
    def _doubled(self) -> dict[str, float]:
        return seconds_if_doubled(self.code)

    def _host_bytes(self) -> float:
        return host_bytes(self.code)

    def _ready(self, feeds: Mapping[str, Array]) -> RduSystem:
        return self._system or RduSystem.loaded(self.code, self.timing, self._array)
