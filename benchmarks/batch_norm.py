"""The modelled time in which batch norm's statistics cross a machine, for benchmarks/claims.py."""

from collections import OrderedDict
from itertools import product

import torch
from torch import nn

import dojoc
from benchmarks.steps import ONE_REGION
from dojort import Program
from dojort.mesh.instructions import Store, walk

_IMAGES_EACH, _CHANNELS, _SIDE = 340, 256, 7
_NETWORK = ("latency", "links", "network ports")


def exchange(target: str, devices: int) -> tuple[float, int]:
    """The seconds for which the norm waits on anything but arithmetic and DRAM, and the count of its sums."""
    program = _compiled(target, devices)
    dies = _dies_summed(program, _IMAGES_EACH * devices)
    assert set(dies) == {devices}, f"the plan's sums cover {dies} dies"
    (stage,) = program.code.stages
    spent = program.timing.spent.items()
    return sum(each for (op, limit), each in spent if "norm" in stage.layers[op] and limit in _NETWORK), len(dies)


def _compiled(target: str, devices: int) -> Program:
    """Alone, batch norm is fastest on a few dies. Between convolutions it stays where they put the batch."""
    with torch.device("meta"):
        before, after = (nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1, bias=False) for _ in range(2))
        layers = OrderedDict(before=before, norm=nn.BatchNorm2d(_CHANNELS), relu=nn.ReLU(), after=after)
        images = torch.empty(_IMAGES_EACH * devices, _CHANNELS, _SIDE, _SIDE)
    options = {"target": target, "devices": devices, "precision": "bf16", "strategy": "data", "weights": False}
    return dojoc.compile(nn.Sequential(layers), (images,), **options, **ONE_REGION)


def _dies_summed(program: Program, images: int) -> list[int]:
    """For each of batch norm's sums over the batch, how many dies hold a part of it."""
    (stage,) = program.code.stages
    (region,) = stage.regions
    counts = []
    for store in walk(stage.instructions):
        if isinstance(store, Store) and store.combine and "norm" in stage.layers[store.origin]:
            split, batch = store.split, store.split.sizes.index(images)
            rows = range(0, split.extent("y"), region.mesh.die_rows)
            columns = range(0, split.extent("x"), region.mesh.die_columns)
            starts = {split.origin(row, column)[batch] for row, column in product(rows, columns)}
            counts.append(sum(start < images for start in starts))
    return counts
