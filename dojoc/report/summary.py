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
        "Mapping": [_pipeline(code), _mesh(code, summary), _recomputation(summary), _solver(code, summary)],
        "Time": _time(code, summary),
        "Limits": [_limits(summary), _traffic(summary)],
        "Feed": [_feed(summary)],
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
    streamed: list[Buffer] = []
    resident: list[Buffer] = []
    for stage in code.stages:
        weights, fetched = {image.buffer for image in stage.images.values()}, _fetched(stage.instructions)
        streamed += weights & fetched
        resident += (weights & _fetched(stage.setup)) - fetched
    places = [f"{_size(resident)} stay in SRAM"] if resident else []
    places += [f"{_size(streamed)} are read from DRAM during each step"] if streamed else []
    return f"Weights{' and state' * any(stage.state for stage in code.stages)}: {'; '.join(places) or 'none'}."


def _activations(code: Code) -> str:
    spilled: list[Buffer] = []
    for stage in code.stages:
        lasting = {home.buffer for home in (*stage.outputs.values(), *stage.state.values(), *stage.zeroed)}
        targets = {(each.origin, each.target.buffer) for each in walk(stage.instructions) if isinstance(each, Store)}
        spilled += [buffer for _, buffer in targets if buffer.space == "dram" and buffer not in lasting]
    if not spilled:
        return "Activations: all stay in SRAM between the inputs and the outputs."
    size = _size(spilled)
    return f"Activations: {size} in {counted(len(spilled), 'tensor')} pass through DRAM; the rest stay in SRAM."


def _fetched(instructions: Iterable[Instruction]) -> set[Buffer]:
    return {fetch.source.buffer for fetch in walk(instructions) if isinstance(fetch, Fetch)}


def _size(buffers: Iterable[Buffer]) -> str:
    return format_bytes(sum(prod(buffer.shape) * buffer.dtype.bytes for buffer in buffers))


def _pipeline(code: Code) -> str:
    if code.replicas == len(code.stages) == code.microbatches == 1:
        return ""
    batches = f"{code.microbatches:,} micro-batch{'es' * (code.microbatches > 1)}"
    return (
        f"{counted(code.replicas, 'replica')} of {counted(len(code.stages), 'pipeline stage')}, with {batches} a step. "
        f"Each runs on a band of {counted(code.stages[0].bands[0].rows, 'row')} of cores."
    )


def _recomputation(summary: Summary) -> str:
    redone = summary["plan"]["recomputed_flops"]
    return f"It recomputes {format_si(redone, 'FLOP')} to save memory." if redone else ""


def _mesh(code: Code, summary: Summary) -> str:
    band = code.stages[0].bands[0]
    fabric = Fabric(code.machine_of(band), band.mesh)
    meshes = "a mesh" if code.replicas == len(code.stages) == 1 else "meshes"
    ops, dies = sum(len(stage.layers) for stage in code.stages), fabric.x.size // len(band.mesh.table)
    used = f"{summary['cores_used']:,} of {counted(summary['cores'], 'core')}"
    return (
        f"{counted(ops, 'op')} on {meshes} of {counted(fabric.rows, 'row')} by {counted(fabric.columns, 'column')}"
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


def _feed(summary: Summary) -> str:
    if "feed" not in summary:
        return ""
    size, hosts = summary["feed"]["bytes"], summary["feed"]["hosts"]
    rate = f"A step takes {format_bytes(size)} of input, or {format_si(size / summary['step_seconds'], 'B/s')}."
    if hosts is None:
        return f"{rate} No number of hosts can keep it fed: that is more than its interface processors take in."
    return f"{rate} {counted(hosts, 'host')} can keep it fed, with one 100 Gb/s card to a host."
