"""Does the search use a machine well? Seeded cases compare `auto` with slices, with pins and with one more sample.

It rewrites results/more_hardware.md, and lists each miss.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import pages
from dojoc.api import import_graph, open_source
from dojoc.compiler import compile_graph
from dojoc.ir.graph import Graph
from dojoc.options import Options
from dojort.errors import DoesNotFitError, OptionError
from dojort.machine.model import Machine
from dojort.mesh.program import MeshProgram

_GOALS = {"A slice of the machine": 1.03, "A pinned shape": 1.05, "One sample fewer, of 1,024 or more": 1.15}
_SLICE, _PIN, _SAMPLE = _GOALS
_MACHINES: list[dict[str, Any]] = [
    {"target": "dojo-tile"},
    {"target": "dojo-tray"},
    {"target": "dojo-tile", "overrides": {"system.dead": [[2, 1]]}},
    {"target": "tpu-v3", "devices": 16},
    {"target": "tpu-v3", "devices": 256},
]
# Each with its arguments, whether it is trained, and its batches
_MODELS: list[tuple[str, dict[str, Any], bool, tuple[int, ...]]] = [
    ("mlp", {"size": "small"}, False, (8, 256, 4096, 65536)),
    ("mlp", {"size": "small", "loss": True}, True, (64, 1024, 16384)),
    ("mlp", {"size": "large", "layers": 4}, False, (1, 64, 8192)),
    ("bert", {"layers": 2}, False, (1, 8, 1024)),
    ("gpt", {"layers": 2, "sequence": 256}, False, (1, 6, 64)),
]


def _graph(model: str, args: dict[str, Any], options: Options) -> Graph:
    return import_graph(open_source(f"models/{model}.py:{model}", options, args=args), options)


def _seconds(graph: Graph, options: Options, **changes: Any) -> float:
    program = compile_graph(graph, options.model_copy(update=changes))
    assert isinstance(program, MeshProgram)
    return program.timing.seconds


def comparisons(seed: int) -> Iterator[tuple[str, str, float]]:
    """Each with its kind, its title, and the step under `auto` over the other."""
    rng = np.random.default_rng(seed)
    model, args, is_trained, batches = _MODELS[seed % len(_MODELS)]
    batch, keywords = int(rng.choice(batches)), _MACHINES[rng.integers(len(_MACHINES))]
    options = Options(**keywords, train="sgd" if is_trained else None, precision="bf16", weights=False)
    graph, machine = _graph(model, args | {"batch": batch}, options), options.machine()
    assert isinstance(machine, Machine)
    title, auto = f"seed {seed}: {model} {args} at batch {batch} on {keywords}", _seconds(graph, options)
    rivals: list[tuple[str, dict[str, Any]]] = []
    for _ in range(2):
        sides = (int((side + 1) ** rng.random()) for side in (machine.die_columns, machine.die_rows))
        rivals.append((_SLICE, {"slice": tuple(sides), "devices": None}))
    rivals.append((_PIN, {"replicas": int(min(batch, 64) ** rng.random())}))
    rivals.append((_PIN, {"microbatches": min(batch, int(rng.choice([1, 2, 4]))), "stages": int(rng.integers(1, 3))}))
    for kind, changes in rivals:
        try:
            yield kind, f"{title}, against {changes}", auto / _seconds(graph, options, **changes)
        except (OptionError, DoesNotFitError) as refusal:
            print(f"{title}, against {changes}: refused: {refusal}")
    if batch >= 1024:
        yield _SAMPLE, title, _seconds(_graph(model, args | {"batch": batch + 1}, options), options) / auto


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5, help="How many seeds, from 0")
    ratios = defaultdict(list)
    for kind, title, ratio in (each for seed in range(parser.parse_args().cases) for each in comparisons(seed)):
        ratios[kind].append(ratio)
        if ratio > _GOALS[kind]:
            print(f"{title}: {ratio:.3f}", flush=True)
    rows = [
        [
            kind,
            f"{goal:.2f}",
            f"{sum(r <= goal for r in ratios[kind])} of {len(ratios[kind])}",
            f"{max(ratios[kind]):.2f}",
        ]
        for kind, goal in _GOALS.items()
        if ratios[kind]
    ]
    print(table := pages.table(("`auto` against", "Goal for the ratio of steps", "Met in", "Worst"), rows))
    pages.write_results("more_hardware", table)


if __name__ == "__main__":
    main()
