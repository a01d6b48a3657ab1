"""The modelled time of batch norm's statistics over the 25 dies of `dojo-tile`, for benchmarks/accuracy.py."""

from collections import OrderedDict
from itertools import product

import torch
from torch import nn

import dojoc
from benchmarks.comparison import markdown
from dojort import Program
from dojort.mesh.instructions import Compute, Store, walk

BATCH, DIES = 8500, 25
CHANNELS_AND_SIDES = ((64, 14), (256, 7))


def compiled(channels: int, side: int) -> Program:
    """Alone, batch norm is fastest on a few dies. Between convolutions it stays where they put the batch."""
    with torch.device("meta"):
        before, after = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        layers = OrderedDict(before=before, norm=nn.BatchNorm2d(channels), relu=nn.ReLU(), after=after)
        images = torch.empty(BATCH, channels, side, side)
    options = {"target": "dojo-tile", "precision": "bf16", "strategy": "data", "weights": False}
    return dojoc.compile(nn.Sequential(layers), (images,), **options)


def dies_summed(program: Program) -> list[int]:
    """For each of batch norm's sums over the batch, how many dies hold a part of it."""
    (stage,) = program.code.stages
    (region,) = stage.regions
    counts = []
    for store in walk(stage.instructions):
        if isinstance(store, Store) and store.combine and "norm" in stage.layers[store.origin]:
            split, batch = store.split, store.split.sizes.index(BATCH)
            rows = range(0, split.extent("y"), region.mesh.die_rows)
            columns = range(0, split.extent("x"), region.mesh.die_columns)
            starts = {split.origin(row, column)[batch] for row, column in product(rows, columns)}
            counts.append(sum(start < BATCH for start in starts))
    return counts


def statistics_seconds(program: Program, channels: int) -> tuple[float, float]:
    """Batch norm's time on the network and in arithmetic, less the arithmetic that normalises the activations."""
    (stage,) = program.code.stages
    computes = (each for each in walk(stage.instructions) if isinstance(each, Compute))
    normalising = {each.origin for each in computes if each.split.sizes[:2] == (BATCH, channels)}
    exchange = arithmetic = 0.0
    for (origin, limit), seconds in program.timing.spent.items():
        if "norm" in stage.layers[origin]:
            if limit != "vector unit":
                exchange += seconds
            elif origin not in normalising:
                arithmetic += seconds
    return exchange, arithmetic


def statistics() -> str:
    rows = []
    for channels, side in CHANNELS_AND_SIDES:
        program = compiled(channels, side)
        dies = dies_summed(program)
        assert set(dies) == {DIES}, f"the plan's sums cover {dies} dies"
        exchange, arithmetic = statistics_seconds(program, channels)
        times = (f"{seconds * 1e6:.1f} us" for seconds in (exchange, arithmetic, exchange + arithmetic))
        rows.append([f"{BATCH:,} x {channels} x {side} x {side}", str(len(dies)), *times])
    return markdown(["Activations", "Sums over all dies", "Exchange", "Arithmetic", "Total"], rows)
