"""A checked run beside the executor's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dojoc.check.compare import compare
from dojoc.report.text import counted
from dojort.checked import Checked
from dojort.dtypes import Array
from dojort.machine.units import format_seconds


def checked_facts(checked: Checked, executor_seconds: float, executed: Mapping[str, Array]) -> dict[str, Any]:
    """docs/checked.md lists the keys."""
    seconds = checked.summary["step_seconds"]
    errors = [compare(name, executed[name], own, 0).error for step in checked.outputs for name, own in step.items()]
    return {
        **checked.summary,
        "executor_time_error": executor_seconds / seconds - 1 if seconds else 0.0,
        "executor_value_error": max(errors, default=None),
    }


def checked_lines(facts: Mapping[str, Any]) -> list[str]:
    lines = [
        f"Checked: {counted(facts['cores'], 'core')} and {counted(facts['messages'], 'message')}, with no race, "
        "no read of unwritten or in-flight memory, and no deadlock.",
        f"Core by core, a step takes {format_seconds(facts['step_seconds'])} (modelled); "
        f"the time above differs by {facts['executor_time_error']:+.1%}.",
    ]
    if (error := facts["executor_value_error"]) is not None:
        lines.append(f"These outputs are its own; the executor's differ by {error:.1e} of their largest magnitude.")
    return lines
