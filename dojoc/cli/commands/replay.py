"""`dojoc replay`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from dojoc.cli import flags
from dojoc.cli.streams import print_json, print_lines
from dojoc.report.text import counted, table
from dojort.errors import TargetError
from dojort.machine.units import format_bytes, format_seconds

_LONGEST_GAP = 10**9


def _cycles(text: str) -> float:
    if not 0 <= (cycles := float(text)) <= _LONGEST_GAP:
        raise ValueError(f"{text!r} is not a number of cycles from 0 to {_LONGEST_GAP:,}")
    return cycles


@click.command("replay")
@click.argument("path", metavar="TRACE.json", type=flags.PATH)
@click.option("-t", "--target", default="wormhole", show_default=True, metavar="NAME_OR_FILE", help="The machine.")
@flags.overrides
@click.option(
    "--issue-gap",
    type=_cycles,
    metavar="CYCLES",
    help="Between one engine's events. The target's default suits profiled kernels; others take about 19.",
)
@flags.as_json
def command(path: Path, target: str, overrides: dict[str, Any], issue_gap: float | None, as_json: bool) -> None:
    """Time a Tenstorrent network trace, packet by packet."""
    from dojort.machine.load import load_machine
    from dojort.machine.model import Machine
    from dojort.replay.engines import replay_seconds
    from dojort.replay.trace import Message, read_trace

    machine, trace = load_machine(target, overrides), read_trace(path)
    if not isinstance(machine, Machine):
        raise TargetError(f"a trace names routers of a mesh of cores, and {machine.name} is a PCU/PMU machine")
    seconds = replay_seconds(trace, machine, issue_gap)
    cycles = round(seconds * machine.core.clock)
    sizes = [event.bytes for events in trace.engines.values() for event in events if isinstance(event, Message)]
    if as_json:
        figures = {
            "cycles": cycles,
            "seconds": cycles / machine.core.clock,
            "messages": len(sizes),
            "bytes": sum(sizes),
        }
        print_json({"target": machine.name, **figures, "notes": list(trace.notes)})
    else:
        rows = [
            ("Target", machine.name),
            ("Trace", f"{format_bytes(sum(sizes))} in {counted(len(sizes), 'message')}"),
            ("Modelled time", f"{counted(cycles, 'cycle')}, or {format_seconds(seconds)}"),
            *(("Note", note) for note in (*trace.notes, machine.caveat) if note),
        ]
        print_lines(table(rows))
