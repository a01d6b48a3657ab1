"""A program for a mesh or a torus of cores."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from dojort.dtypes import Array, DType
from dojort.machine.units import format_seconds
from dojort.mesh.code import Code
from dojort.mesh.execute.footprint import host_bytes
from dojort.mesh.execute.rehearsal import rehearse
from dojort.mesh.execute.system import System, has_weight_inputs
from dojort.mesh.summary import summarize
from dojort.mesh.timing.doubling import retimed, seconds_as_bf16, seconds_if_doubled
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
        summary = summarize(self.code, self.timing, self._cautious, self._doubled, self._solver_seconds)
        return summary | {"notes": [*self._precision_notes, *summary["notes"]]}

    @cached_property
    def _cautious(self) -> float:
        if not (machine := self.code.machine).cautious:
            return self.timing.seconds
        return retimed(self.code, machine.at_cautious_ends())

    @cached_property
    def _precision_notes(self) -> list[str]:
        facts, formats = self.code.facts, self.code.machine.matrix.formats
        if facts.flops and facts.precision == DType.F16 and DType.F16 not in formats and DType.BF16 in formats:
            return ["The matrix units do not take fp16 and are idle. They would take --precision bf16."]
        if not facts.flops or facts.precision != DType.F32 or DType.F32 in formats or DType.BF16 not in formats:
            return []
        seconds = seconds_as_bf16(self.code)
        gain = f"{format_seconds(seconds)}, or {self.timing.seconds / seconds:.1f} times as fast"
        return [
            "The matrix units do not take fp32 and are idle, so the share of peak is of the vector units alone. "
            f"With --precision bf16 the step is estimated at {gain}, and may be faster."
        ]

    @cached_property
    def _doubled(self) -> dict[str, float]:
        return seconds_if_doubled(self.code)

    def _host_bytes(self) -> float:
        return host_bytes(self.code)

    @cached_property
    def _has_weight_inputs(self) -> bool:
        return has_weight_inputs(self.code)

    def _ready(self, feeds: Mapping[str, Array]) -> System:
        if self._system is None or self._has_weight_inputs:
            return System.loaded(self.code, self._array, feeds)
        return self._system
