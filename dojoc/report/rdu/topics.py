"""The summary of a program for PCUs and PMUs."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from math import prod

from dojoc.report import sentences
from dojoc.report.rdu.words import SPACES, layout, seconds_by_kernel
from dojoc.report.remedies import Remedy, more_sram, shorter_delays
from dojoc.report.sentences import Summary, Topics
from dojoc.report.text import counted, op_label, percent, table
from dojort.machine.units import format_bytes, format_seconds
from dojort.rdu.clock import time_step
from dojort.rdu.code import Home, Load, RduCode, Store
from dojort.rdu.program import RduProgram

_SHOWN = 5


def rdu_topics(program: RduProgram) -> tuple[Topics, list[Remedy]]:
    code, summary = program.code, program.summary()
    delays = shorter_delays(summary, code.machine, lambda machine: time_step(replace(code, machine=machine)).seconds)
    ports = {*code.input_homes.values(), *code.output_homes.values()}
    in_dram = code.ranks * sum(h.tensor.bytes(code.ranks) for h in code.homes() - ports if h.tensor.space != "pmu")
    remedies = [more_sram(summary, code, min(in_dram, summary["dram_bytes"])), *delays]
    topics = {
        "Target": sentences.target(code.machine),
        "Fit": [_memory(code, summary), _weights(code), _between_sections(code)],
        "Mapping": [
            _sections(code, summary),
            _stages(program),
            _ranks(program),
            sentences.recomputation(summary),
            sentences.solver_outcome(summary, code.facts.strategy),
        ],
        "Time": sentences.step_time(summary, str(code.facts.precision)),
        "Limits": [sentences.limits(summary), _stalls(summary), sentences.traffic(summary)],
        "What would help": [*sentences.what_would_help(summary), *(remedy.sentence for remedy in remedies)],
        "Energy": sentences.energy(summary),
        "Cost": sentences.cost(summary, code.facts.steps),
        "Slowest": _slowest(program),
        "Notes": [*summary["notes"], code.machine.caveat],
    }
    return sentences.without_blanks(topics), remedies


def _memory(code: RduCode, summary: Summary) -> str:
    used, size = summary["sram_peak_bytes"], summary["sram_bytes"]
    return (
        f"It fits. The fullest PMU uses {format_bytes(used)} of {format_bytes(size)} ({percent(used / size)}), and "
        f"DRAM {format_bytes(summary['dram_peak_bytes'])} of {format_bytes(code.machine.dram_bytes)}."
    )


def _size(home: Home) -> int:
    return prod(home.tensor.shape) * home.tensor.dtype.bytes


def _weights(code: RduCode) -> str:
    kept = {
        Home(configuration.tensors[node.tensor], section.addresses[node.tensor])
        for section in code.sections[:1]
        for configuration in [code.configurations[section.configuration]]
        for node in configuration.nodes
        if isinstance(node, Load) and node.once
    }
    sizes = Counter[str]()
    for home in code.images.values():
        sizes["their kernels' PMUs" if home in kept else SPACES[home.tensor.space]] += _size(home)
    places = "; ".join(f"{format_bytes(size)} in {place}" for place, size in sizes.most_common())
    return f"Weights{' and state' * bool(code.state)}: {places or 'none'}."


def _between_sections(code: RduCode) -> str:
    lasting, sizes = {*code.images.values(), *code.output_homes.values()}, Counter[str]()
    for section in code.sections:
        configuration = code.configurations[section.configuration]
        for node in configuration.nodes:
            if isinstance(node, Store):
                home = Home(configuration.tensors[node.tensor], section.addresses[node.tensor])
                sizes[SPACES[home.tensor.space]] += _size(home) * (home not in lasting)
    if not +sizes:
        return "Activations: all stream from PMU to PMU between the inputs and the outputs."
    places = "; ".join(f"{format_bytes(size)} in {place}" for place, size in (+sizes).most_common())
    return f"Activations that wait between sections: {places}."


def _sections(code: RduCode, summary: Summary) -> str:
    counts = [len(section.layers) for section in code.sections]
    words = f"{counted(sum(counts), 'kernel')} in {counted(len(counts), 'section')}"
    words += f" of up to {max(counts)}" if 1 < len(counts) < sum(counts) else ""
    return f"{words}; {summary['cores_used']:,} of {counted(summary['cores'], 'PCU')} compute."


def _stages(program: RduProgram) -> str:
    if program.code.stages == 1:
        return ""
    passed = format_bytes(sum(time.stage_bytes for time in program.timing.times))
    return f"Each section is a pipeline over {program.code.stages} sockets, between which {passed} pass."


def _ranks(program: RduProgram) -> str:
    code = program.code
    if code.ranks == 1:
        return ""
    ranks = counted(code.sockets, "socket") + f" with {code.copies} groups of tiles in each" * (code.copies > 1)
    ranks = ranks if code.stages == 1 else f"{code.ranks} such pipelines"
    exchanged = sum(time.peer_bytes for time in program.timing.times)
    traffic = f"each receives {format_bytes(exchanged)} from the others" if exchanged else "they exchange nothing"
    return f"{ranks[0].upper()}{ranks[1:]} mostly {_sharing(code)}; {traffic}."


def _sharing(code: RduCode) -> str:
    """Every rank runs the whole of a kernel that has no shard."""
    if code.replicas > 1:
        return "divide the batch"
    nests = [
        kernel.nest
        for section in code.sections
        for kernel in code.configurations[section.configuration].kernels.values()
    ]
    repeated = sum(prod(nest.sizes) for nest in nests if nest.shard is None)
    if repeated > sum(prod(nest.sizes) for nest in nests) / 2:
        return "repeat the same work"
    return "divide the weights or the work within a sample"


def _stalls(summary: Summary) -> str:
    stalled = summary["stall_seconds"]
    return f"Full buffers add {format_seconds(stalled)}." if stalled > 0.005 * summary["step_seconds"] else ""


def _slowest(program: RduProgram) -> list[str]:
    """By their time on the critical path."""
    code, timing = program.code, program.timing
    found, by_configuration = [], {}
    for number, (section, time) in enumerate(zip(code.sections, timing.times)):
        configuration = code.configurations[section.configuration]
        if section.configuration not in by_configuration:
            by_configuration[section.configuration] = seconds_by_kernel(configuration, time)
        places = {node: at for at, node in enumerate(configuration.kernels)}
        for node, spent in by_configuration[section.configuration].items():
            found.append((sum(spent.values()), number, node, places[node], max(spent, key=spent.__getitem__)))
    rows = []
    for seconds, number, node, at, limit in sorted(found, key=lambda each: -each[0])[:_SHOWN]:
        section = code.sections[number]
        kernel = code.configurations[section.configuration].kernels[node]
        phase = code.facts.phase_of(number, at) * code.facts.is_training
        name = f"{op_label(section.layers[at])} ({', '.join(filter(None, [phase, limit]))})"
        rows.append((format_seconds(seconds), percent(seconds / timing.seconds), name))
        rows.append(("", "", f"  section {number}: {layout(kernel, prod(kernel.nest.trips(code.ranks)), code.ranks)}"))
    return table(rows)
