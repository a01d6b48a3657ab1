"""The ops of a mesh program that take the most time, and their splits, in words."""

from __future__ import annotations

from collections import defaultdict
from math import prod

from dojoc.report.text import counted, dimensions, op_label, percent, table
from dojort.machine.units import format_seconds
from dojort.mesh.code import Code
from dojort.mesh.instructions import Compute, walk
from dojort.mesh.summary import working_cores
from dojort.mesh.timing.step import Timing

_SHOWN = 5


def slowest_layers(code: Code, timing: Timing) -> list[str]:
    """A table of the busiest stage's slowest layers."""
    stage = code.stages[timing.stage]
    limits: dict[int, dict[str, float]] = defaultdict(dict)
    for (origin, limit), seconds in timing.spent.items():
        if seconds:
            limits[origin][limit] = seconds
    totals = {origin: sum(spent.values()) for origin, spent in limits.items()}
    computes = {compute.origin: compute for compute in walk(stage.instructions) if isinstance(compute, Compute)}
    rows = []
    for origin in sorted(totals, key=lambda origin: -totals[origin])[:_SHOWN]:
        name, limit = op_label(stage.layers[origin]), max(limits[origin], key=limits[origin].__getitem__)
        phase = code.facts.phase_of(timing.stage, origin) * code.facts.is_training
        name += f" ({', '.join(filter(None, [phase, limit]))})"
        rows.append((format_seconds(totals[origin]), percent(totals[origin] / timing.seconds), name))
        if origin in computes:
            rows.append(("", "", f"  {split_in_words(computes[origin], code.replicas)}"))
    return table(rows)


def split_in_words(compute: Compute, replicas: int) -> str:
    split, rank = compute.split, len(compute.result.buffer.shape)
    cuts = []
    for factor, size in enumerate(split.sizes):
        if (parts := prod(axis.count for axis in split.axes_of(factor))) > 1:
            cuts.append(f"dim {factor} in {parts}" if factor < rank else f"a reduction over {size} in {parts}")
    words = f"{dimensions(split.sizes[:rank])} result on {counted(int(working_cores(split).sum()), 'core')}"
    words += f" in each of {replicas:,} replicas" * (replicas > 1)
    words += f", cutting {', '.join(cuts)}" if cuts else ""
    return words + (f"; {split.iterations():,} tiles in turn on each" if split.iterations() > 1 else "")
