"""Whether the host can hold a program's values, decided before anything is allocated."""

from __future__ import annotations

from math import prod

import numpy as np

from dojort.mesh.code import Code
from dojort.mesh.instructions import Compute, Store, buffers, walk


def host_bytes(code: Code) -> float:
    """What computing values holds at the least: each address's largest tensor, with multicast copies counted once."""
    total = 0.0
    for stage in code.stages:
        instructions = list(walk((*stage.setup, *stage.instructions)))
        spans = {"sram": [(0, 0, 0.0)], "dram": [(0, 0, 0.0)]}
        homes = (
            *stage.images.values(),
            *stage.inputs.values(),
            *(i.target for i in instructions if isinstance(i, Store)),
        )
        owners = {home.buffer: prod(axis.count for axis in home.layout.axes) for home in homes}
        unchanged = {home.buffer for name, home in stage.images.items() if name not in stage.state}  # Never widened
        for instruction in instructions:
            cores = (
                prod(axis.count for axis in instruction.split.axes) if isinstance(instruction, Compute | Store) else 1
            )
            written = [instruction.result.buffer] if isinstance(instruction, Compute) else buffers(instruction)
            for buffer in written:
                holders = cores if buffer.space == "sram" else owners.get(buffer, 1)
                widening = holders * (1 if buffer in unchanged else buffer.dtype.carrier.itemsize / buffer.dtype.bytes)
                spans[buffer.space].append((buffer.address, buffer.address + buffer.bytes, widening))
        total += code.replicas * sum(map(_weighted_cover, spans.values()))
    return total


def _weighted_cover(spans: list[tuple[int, int, float]]) -> float:
    """The addresses that `spans` cover, each at the weight of the first span to reach it."""
    starts, ends, weights = np.array(sorted(spans), float).T
    reached = np.append(0, np.maximum.accumulate(ends)[:-1])
    return float(np.maximum(ends - np.maximum(starts, reached), 0) @ weights)
