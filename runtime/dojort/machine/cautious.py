"""The cautious ends of a target's assumed constants, and the machine on which all of them hold at once."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, Self

from pydantic import ValidationError, model_validator

from dojort.machine.fields import Section
from dojort.messages import field_faults, suggestion

# The fields that change a program's time but not whether it runs, by their name within any section
_LESS_IS_WORSE = """
    load_width store_width transpose_width tail_lanes overlap efficiency vector_efficiency multicast_efficiency
    reduce_efficiency program_efficiency random_share bandwidth port_bandwidth link_bandwidth edge_bandwidth
"""
_MORE_IS_WORSE = """
    issue_cycles launch_cycles kernel_cycles hop_cycles setup_cycles latency edge_latency relay_latency sum_cycles
    handshake chunk_latency reconfiguration launch_latency lookup_skew remote_share burst
"""
_WORSE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_LESS_IS_WORSE.split(), min),
    **dict.fromkeys(_MORE_IS_WORSE.split(), max),
}


class Uncertain(Section):
    """A machine of any kind."""

    cautious: tuple[tuple[str, str | int | float], ...] = ()  # Dotted fields, with their ends as the file writes them

    def at_cautious_ends(self) -> Self:
        """A field that is already worse than its end stays as it is."""
        sections: dict[str, Section] = {}
        for key, written in self.cautious:
            name, field = key.split(".")
            section = sections.get(name) or getattr(self, name)
            try:
                end = getattr(section.model_validate({**vars(section), field: written}), field)
            except ValidationError as error:
                raise ValueError(f"cautious.{name}.{field_faults(error)}") from None
            # A field that is left out is free, or follows another.
            worse = _WORSE[field](getattr(section, field), end, key=lambda value: inf if value is None else value)
            sections[name] = section.model_copy(update={field: worse})
        return self.model_copy(update={**sections, "cautious": ()})

    @model_validator(mode="after")
    def _check_cautious_ends(self) -> Self:
        sections = {name: vars(section) for name, section in self if isinstance(section, Section)}
        allowed = [f"{name}.{field}" for name, fields in sections.items() for field in fields if field in _WORSE]
        for key, _ in self.cautious:
            if key not in allowed:
                raise ValueError(
                    f"cautious.{key} is no rate, latency or efficiency of this machine{suggestion(key, allowed)}"
                )
        self.at_cautious_ends()
        return self
