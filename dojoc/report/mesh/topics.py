"""The summary of a mesh program."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from dojoc.report import sentences
from dojoc.report.mesh.words import slowest_layers
from dojoc.report.remedies import Remedy, more_sram, shorter_delays
from dojoc.report.sentences import Summary, Topics
from dojoc.report.text import counted, percent
from dojort.machine.mesh import Fabric
from dojort.machine.units import format_bytes, format_seconds
from dojort.mesh.code import Code
from dojort.mesh.instructions import Fetch, Instruction, Shards, Store, walk
from dojort.mesh.program import MeshProgram
from dojort.mesh.summary import tactics_of
from dojort.mesh.timing.doubling import retimed
from dojort.mesh.timing.step import Timing

_RESIDENT, _STREAMED = "stay in SRAM", "are read from DRAM during each step"
_LOOKED_UP = "are tables in DRAM, of which a step reads some rows"

_FAR_FROM_BOUND = 4
_REASONS = {
    "latency": "its ops are too short to hide the time that their data takes to arrive",
    "matrix unit": "its tiles fill the matrix units badly, or work is repeated",
    "vector unit": "its vector work is unevenly spread over the cores, or repeated",
    "SRAM ports": "its tiles do little work for each byte that they load",
    "DRAM": "it moves more through DRAM than the bound counts, or reaches only a part of the DRAM",
    "links": "its ops exchange more data than the links carry while they compute",
    "network ports": "each core takes in more data than its port carries while it computes",
    "pipeline bubble": "its stages idle while the pipeline fills and drains",
}


def mesh_topics(program: MeshProgram) -> tuple[Topics, list[Remedy]]:
    code, summary = program.code, program.summary()
    places, spilled = _places_of_weights(code), _spilled(code)
    in_dram = code.replicas * _bytes([*places[_STREAMED], *spilled])
    delays = shorter_delays(summary, code.machine, lambda machine: retimed(code, machine))
    remedies = [more_sram(summary, code, in_dram), *delays]
    solver = sentences.solver_outcome(summary, code.facts.strategy)
    topics = {
        "Target": sentences.target(code.machine),
        "Fit": [_sram(summary), _weights(code, places), _activations(spilled)],
        "Mapping": [_pipeline(code), _mesh(code, summary), sentences.recomputation(summary), solver],
        "Time": sentences.step_time(summary, str(code.facts.precision)),
        "Limits": [
            sentences.limits(summary),
            _why_far(summary),
            _slowest_stage(code, program.timing),
            sentences.traffic(summary),
        ],
        "What would help": [*sentences.what_would_help(summary), *(remedy.sentence for remedy in remedies)],
        "Energy": sentences.energy(summary),
        "Cost": sentences.cost(summary, code.facts.steps),
        "Feed": [sentences.feed(summary)],
        "Slowest": slowest_layers(code, program.timing),
        "Notes": [*summary["notes"], code.machine.caveat],
    }
    return sentences.without_blanks(topics), remedies


def _sram(summary: Summary) -> str:
    used, size = summary["sram_peak_bytes"], summary["sram_bytes"]
    return (
        f"It fits. The fullest core uses {format_bytes(used)} of {format_bytes(size)} of SRAM ({percent(used / size)})."
    )


def _places_of_weights(code: Code) -> dict[str, list[Shards]]:
    places: dict[str, list[Shards]] = {_RESIDENT: [], _STREAMED: [], _LOOKED_UP: []}
    for stage in code.stages:
        preloads = _fetches(stage.setup)
        # A step reads a replicated weight from the copies that the setup made in each core's own DRAM.
        originals = {fetch.buffer: fetch.source.buffer for fetch in preloads if fetch.buffer.space == "dram"}
        place = {fetch.source.buffer: _RESIDENT for fetch in preloads}
        for fetch in sorted(_fetches(stage.instructions), key=lambda fetch: not fetch.indices):
            place[originals.get(fetch.source.buffer, fetch.source.buffer)] = _LOOKED_UP if fetch.indices else _STREAMED
        for image in stage.images.values():
            if image.buffer in place:
                places[place[image.buffer]].append(image)
    return places


def _weights(code: Code, places: dict[str, list[Shards]]) -> str:
    sizes = "; ".join(f"{format_bytes(_bytes(images))} {words}" for words, images in places.items() if images)
    return f"Weights{' and state' * any(stage.state for stage in code.stages)}: {sizes or 'none'}."


def _spilled(code: Code) -> list[Shards]:
    spilled: list[Shards] = []
    for stage in code.stages:
        lasting = {home.buffer for home in (*stage.outputs.values(), *stage.state.values(), *stage.zeroed)}
        targets = {(each.origin, each.target) for each in walk(stage.instructions) if isinstance(each, Store)}
        spilled += [home for _, home in targets if home.buffer.space == "dram" and home.buffer not in lasting]
    return spilled


def _activations(spilled: list[Shards]) -> str:
    if not spilled:
        return "Activations: all stay in SRAM between the inputs and the outputs."
    size = format_bytes(_bytes(spilled))
    return f"Activations: {size} in {counted(len(spilled), 'tensor')} pass through DRAM; the rest stay in SRAM."


def _fetches(instructions: Iterable[Instruction]) -> list[Fetch]:
    return [fetch for fetch in walk(instructions) if isinstance(fetch, Fetch)]


def _bytes(homes: Iterable[Shards]) -> int:
    """The bytes of the whole tensors. A buffer is only one core's block, where cores have DRAM of their own."""
    return sum(prod(home.layout.sizes) * home.buffer.dtype.bytes for home in homes)


def _pipeline(code: Code) -> str:
    sizes = " or ".join(dict.fromkeys(f"{s.regions[0].columns} x {s.regions[0].rows}" for s in code.stages))
    if code.replicas == len(code.stages) == code.microbatches == 1:
        is_whole = sizes == f"{code.machine.width} x {code.machine.height}"
        return "" if is_whole else f"It runs on a region of {sizes} cores."
    batches = f"{code.microbatches:,} micro-batch{'es' * (code.microbatches > 1)}"
    return (
        f"{counted(code.replicas, 'replica')} of {counted(len(code.stages), 'pipeline stage')}, with {batches} a step. "
        f"Each runs on a region of {sizes} cores.{_tactics(code)}"
    )


def _tactics(code: Code) -> str:
    tactics, words = tactics_of(code), ""
    if len(code.stages) > 1 and code.microbatches > 1:
        chunks = f", with {tactics['interleave']} chunks of layers on each stage" * (tactics["interleave"] != 1)
        words += f" The schedule is {tactics['schedule']}{chunks}."
    if code.sharded:
        what = "the optimizer's state" if tactics["shard_state"] == "optimizer" else "the weights and all their state"
        words += f" The replicas divide {what} among them."
    return words


def _why_far(summary: Summary) -> str:
    """From its bound, which takes every core to be at its peak."""
    if not summary["bound_seconds"] or summary["step_seconds"] < _FAR_FROM_BOUND * summary["bound_seconds"]:
        return ""
    spent, used, cores = summary["seconds_by_limit"], summary["cores_used"], summary["cores"]
    reasons = [f"it computes on only {used:,} of the {cores:,} cores"] * (2 * used <= cores)
    main = [limit for limit in spent if spent[limit] >= summary["step_seconds"] / 4] or list(spent)[:1]
    reasons += [_REASONS.get(limit, f"it waits on {limit}") for limit in main]
    return f"It is far above its bound because {'; and '.join(reasons)}."


def _slowest_stage(code: Code, timing: Timing) -> str:
    if len(code.stages) == 1:
        return ""
    bubble = max(timing.between.get("pipeline bubble", 0.0), 0.0)
    times = f"busy for {format_seconds(timing.seconds - bubble)}, with a bubble of {format_seconds(bubble)}"
    return f"That is in stage {timing.stage}, the slowest: {times}."


def _mesh(code: Code, summary: Summary) -> str:
    region = code.stages[0].regions[0]
    fabric = Fabric(code.machine_of(region), region.mesh)
    meshes = "a mesh" if code.replicas == len(code.stages) == 1 else "meshes"
    ops, dies = sum(len(stage.layers) for stage in code.stages), fabric.x.size // len(region.mesh.table)
    used = f"{summary['cores_used']:,} of {counted(summary['cores'], 'core')}"
    return (
        f"{counted(ops, 'op')} on {meshes} of {counted(fabric.rows, 'row')} by {counted(fabric.columns, 'column')}"
        f"{f' over {dies:,} dies' * (dies > 1)}; {used} compute."
    )
