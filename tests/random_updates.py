"""Seeded graphs that change a few rows of a state or an input, in each way that models spell that."""

import numpy as np

from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.ir.ops import nn
from dojort.dtypes import DType

SPELLINGS = ("position", "each sample's position", "rows", "coordinates", "added rows", "slice", "concatenation")


def random_update(seed, spelling=None):
    """The graph and its feeds. A product reads the new rows together with the old ones."""
    rng, builder, feeds = np.random.default_rng(seed), Builder(), {}
    spelling = spelling or SPELLINGS[rng.integers(len(SPELLINGS))]
    batch, length, width, count = (int(rng.integers(*ends)) for ends in ((1, 4), (36, 60), (5, 12), (2, 7)))
    shape = (batch, length, width)

    def fed(name, array):
        array = np.asarray(array)
        feeds[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return builder.input(name, array.shape, DType.of(feeds[name].dtype))

    def rows(count):
        return ops.apply("tanh", fed("rows", rng.standard_normal((batch, count, width))))

    query, old = fed("query", rng.standard_normal((batch, 3, width))), rng.standard_normal(shape).astype(np.float32)
    is_state = spelling != "concatenation" and rng.random() < 0.7
    base = builder.state("cache", shape, DType.F32, lambda: old) if is_state else fed("past", old)
    repeating = rng.integers(0, length, count)[rng.integers(0, count, count)]
    if spelling == "position":
        new = ops.where(ops.apply("eq", nn.positions(base, 1), fed("at", rng.integers(0, length, ()))), rows(1), base)
    elif spelling == "each sample's position":  # Some lie outside, and write nothing.
        ages = fed("at", rng.integers(-3, length + 3, (batch, 1, 1))) - nn.positions(base, 1)
        new = ops.where(ops.apply("eq", ages, 0), rows(1) + base, base)
    elif spelling == "rows":
        new = nn.scatter_nd(base, [fed("at", repeating)], rows(count), axis=1)
    elif spelling == "coordinates":
        samples = ops.iota(builder, (batch, 1), 0)
        new = nn.scatter_nd(base, [samples, fed("at", rng.integers(0, length, (batch, count)))], rows(count))
    elif spelling == "added rows":
        new = base - ops.scatter(rows(count), nn.along(fed("at", repeating), 1, 3), 1, length, "add") * 0.3
    elif spelling == "slice":
        first, at = int(rng.integers(length - count)), nn.positions(base, 1)
        padded = ops.pad(rows(count), [(0, 0), (first, length - first - count), (0, 0)])
        new = ops.where((at >= first) & (at < first + count), padded, base)
    else:
        new = ops.concat([base, rows(count)], 1)
    scores = ops.matmul(query, ops.transpose(new, [0, 2, 1]))
    if is_state:
        builder.update(base, new)
    return builder.finish({"y": scores} | ({} if is_state else {"present": new})), feeds
