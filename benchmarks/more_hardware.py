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
from dojort.mesh.program import MeshProgram

_GOALS = {"A slice of the machine": 1.03, "A pinned shape": 1.05, "One sample fewer, of 1,024 or more": 1.15}
_SLICE, _PIN, _SAMPLE = _GOALS
# Each with what leaves a slice of it
_MACHINES: list[tuple[dict[str, Any], list[dict[str, Any]]]] = [
    ({"target": "dojo-tile"}, [{"slice": (x, y)} for x in range(1, 6) for y in range(1, 6) if x * y < 25]),
    ({"target": "dojo-tray"}, [{"slice": (x, y)} for x in (1, 2, 5, 10, 14) for y in (1, 4, 5, 10)]),
    (
        {"target": "dojo-tile", "overrides": {"system.dead": [[2, 1]]}},
        [{"slice": (x, y)} for x in range(1, 5) for y in range(1, 6)],
    ),
    ({"target": "tpu-v3", "devices": 16}, [{"devices": count} for count in (1, 2, 4, 8, 12)]),
    ({"target": "tpu-v3", "devices": 256}, [{"devices": count} for count in (4, 16, 64, 128)]),
    ({"target": "tpu-v4", "devices": 128}, [{"devices": count} for count in (1, 8, 32, 64)]),
    ({"target": "dgx-a100"}, [{"devices": count} for count in (1, 2, 4, 6)]),
    ({"target": "dgx-h100", "devices": 32}, [{"devices": count} for count in (1, 4, 8, 16)]),
]
# Each with its arguments and its batches. Those with a loss are trained.
_MODELS: list[tuple[str, dict[str, Any], tuple[int, ...]]] = [
    ("mlp.py:mlp", {"size": "small"}, (8, 256, 4096, 65536)),
    ("mlp.py:mlp", {"size": "small", "loss": True}, (64, 1024, 16384)),
    ("mlp.py:mlp", {"size": "large", "layers": 4}, (1, 64, 8192)),
    ("bert.py:bert", {"layers": 2}, (1, 8, 1024)),
    ("gpt.py:gpt", {"layers": 2, "sequence": 256}, (1, 6, 64)),
    ("llama.py:decode", {"layers": 2, "sequence": 1024}, (1, 16)),
    ("resnet.py:resnet", {"size": "18"}, (1, 32, 1024)),
    ("mlp.py:mlp", {"size": "large", "layers": 4, "loss": True}, (256, 4096, 65536)),
    ("gpt.py:gpt", {"layers": 2, "sequence": 256, "loss": True}, (8, 96, 1024)),
]


def _graph(model: str, args: dict[str, Any], options: Options) -> Graph:
    return import_graph(open_source(f"models/{model}", options, args=args), options)


def _seconds(graph: Graph, options: Options, **changes: Any) -> float:
    program = compile_graph(graph, options.model_copy(update=changes))
    assert isinstance(program, MeshProgram)
    return program.timing.seconds


def comparisons(seed: int) -> Iterator[tuple[str, str, float]]:
    """Each with its kind, its title, and the step under `auto` over the other."""
    rng = np.random.default_rng(seed)
    model, args, batches = _MODELS[seed % len(_MODELS)]
    batch, (keywords, slices) = int(rng.choice(batches)), _MACHINES[rng.integers(len(_MACHINES))]
    options = Options(**keywords, train="sgd" if "loss" in args else None, precision="bf16", weights=False)
    graph = _graph(model, args | {"batch": batch}, options)
    title, auto = f"seed {seed}: {model} {args} at batch {batch} on {keywords}", _seconds(graph, options)
    rivals = [(_SLICE, slices[at]) for at in rng.choice(len(slices), 2, replace=False)]
    rivals.append((_PIN, {"replicas": int(min(batch + 1, 64) ** rng.random())}))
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
