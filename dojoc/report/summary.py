"""The summary in plain words: does it fit, how is it mapped, how long does it take, and what limits it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import isfinite, prod
from typing import Any

from dojoc.report.layers import slowest_layers
from dojoc.report.text import counted, percent, table
from dojort.machine.mesh import Fabric
from dojort.machine.units import format_bytes, format_seconds, format_si
from dojort.program.code import Code
from dojort.program.instructions import Buffer, Fetch, Instruction, Store, walk
from dojort.program.program import Program

Summary = Mapping[str, Any]


def summary_lines(program: Program) -> list[str]:
    code, summary = program.code, program.summary()
    sections = {
        "Target": [": ".join(filter(None, [code.machine.name, code.machine.description]))],
        "Fit": [_sram(summary), _weights(code), _activations(code)],
        "Mapping": [_mesh(code, summary), _solver(code, summary)],
        "Time": _time(code, summary),
        "Limits": [_limits(summary), _traffic(summary)],
        "Slowest": slowest_layers(code, program.timing),
        "Notes": [*summary["notes"], code.machine.caveat],
    }
    filled = {title: list(filter(None, lines)) for title, lines in sections.items()}
    return table([(title * (at == 0), line) for title, lines in filled.items() for at, line in enumerate(lines)])


def _sram(summary: Summary) -> str:
    used, size = summary["sram_peak_bytes"], summary["sram_bytes"]
    return (
        f"It fits. The fullest core uses {format_bytes(used)} of {format_bytes(size)} of SRAM ({percent(used / size)})."
    )


def _weights(code: Code) -> str:
    weights = {image.buffer for image in code.images.values()}
    streamed = weights & _fetched(code.step)
    resident = (weights & _fetched(code.setup)) - streamed
    places = [f"{_size(resident)} stay in SRAM"] if resident else []
    places += [f"{_size(streamed)} are read from DRAM during each step"] if streamed else []
    return f"Weights{' and state' * bool(code.state)}: {'; '.join(places) or 'none'}."


def _activations(code: Code) -> str:
    lasting = {port.home.buffer for port in code.outputs.values()} | {home.buffer for home in code.state.values()}
    spilled = {
        (store.origin, store.target.buffer)
        for store in walk(code.step)
        if isinstance(store, Store) and store.target.buffer.space == "dram" and store.target.buffer not in lasting
    }
    if not spilled:
        return "Activations: all stay in SRAM between the inputs and the outputs."
    size = _size(buffer for _, buffer in spilled)
    return f"Activations: {size} in {counted(len(spilled), 'tensor')} pass through DRAM; the rest stay in SRAM."


def _fetched(instructions: Iterable[Instruction]) -> set[Buffer]:
    return {fetch.source.buffer for fetch in walk(instructions) if isinstance(fetch, Fetch)}


def _size(buffers: Iterable[Buffer]) -> str:
    return format_bytes(sum(prod(buffer.shape) * buffer.dtype.bytes for buffer in buffers))


def _mesh(code: Code, summary: Summary) -> str:
    fabric = Fabric(code.machine, code.mesh)
    rows, columns, dies = fabric.rows, fabric.columns, fabric.x.size // len(code.mesh.table)
    used = f"{summary['cores_used']:,} of {counted(summary['cores'], 'core')}"
    return (
        f"{counted(len(code.layers), 'op')} on a mesh of {counted(rows, 'row')} by {counted(columns, 'column')}"
        f"{f' over {dies:,} dies' * (dies > 1)}; {used} compute."
    )


def _solver(code: Code, summary: Summary) -> str:
    solver = summary["solver"]
    parts = [f"Strategy {code.facts.strategy}; solver status: {solver['status']}"]
    if solver["gap"] is not None and isfinite(solver["gap"]):
        parts.append(f"gap {solver['gap']:.2%}")
    if solver["seconds"] is not None:
        parts.append(f"planned in {solver['seconds']:.1f} s")
    return f"{', '.join(parts)}."


def _time(code: Code, summary: Summary) -> list[str]:
    seconds, bound = summary["step_seconds"], summary["bound_seconds"]
    step = f"{format_seconds(seconds)} a step (modelled)"
    if bound:
        step += f", {seconds / bound:,.2f} times the bound of {format_seconds(bound)} that no plan can beat"
    if not summary["flops"]:
        return [f"{step}."]
    return [
        f"{step}.",
        f"{format_si(summary['flops'], 'FLOP')} at {percent(summary['utilization'])} of the "
        f"{code.facts.precision} peak of {format_si(summary['peak_flops'], 'FLOP/s')}.",
    ]


def _limits(summary: Summary) -> str:
    spent = summary["seconds_by_limit"]
    shares = [f"{limit} {percent(seconds / summary['step_seconds'])}" for limit, seconds in spent.items()]
    return f"The step waits on: {', '.join(shares) or 'nothing'}."


def _traffic(summary: Summary) -> str:
    return (
        f"It moves {format_bytes(summary['dram_bytes'])} to or from DRAM and {format_bytes(summary['noc_bytes'])} "
        f"over the network, and takes {format_si(summary['energy_joules'], 'J')} (modelled)."
    )
