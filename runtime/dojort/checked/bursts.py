"""Cuts a parcel into the bursts that cross the links."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

import numpy as np

from dojort.checked.memory import Slot
from dojort.checked.network import Lane, Sizes
from dojort.checked.parcels import Parcel
from dojort.dtypes import DType

# The most packets that hold a link without a break
BURST_PACKETS = 64
# Where both ends have few messages, these are cut into about so many bursts in all, so that others can interleave.
LEAST_BURSTS = 8


def bursts_of(
    parcel: Parcel, lanes: Sequence[Lane], block: Slot, dtype: DType, packet: int, least: int, is_striped: bool
) -> list[tuple[Lane, Sizes]]:
    """`block` is where its owner has it, and `dtype` is the type in which it travels.

    At the edge, a tensor's packet-sized stripes take the lanes in turn. A parcel too small to fill every lane goes by
    the addresses of its elements; a larger one is taken to load them all evenly.
    """
    stored = block.buffer.dtype.bytes
    wire = max(parcel.elements * dtype.bytes, parcel.rows * packet)
    packets = wire // packet
    if packets >= len(lanes):
        rounds = min(ceil(max(least, packets / BURST_PACKETS) / len(lanes)), packets // len(lanes))
        first = parcel.workers[0] % len(lanes) if parcel.workers else 0  # So that messages begin on different lanes
        dealt = [(lane, lane.share / rounds) for lane in (*lanes[first:], *lanes[:first])] * rounds
    elif is_striped:
        counts = np.bincount((block.start + parcel.in_home().ravel() * stored) // packet % len(lanes))
        dealt = [(lane, count / parcel.elements) for lane, count in zip(lanes, counts.tolist()) if count]
    else:
        dealt = [(lanes[parcel.owner % len(lanes)], 1.0)]
    sums = parcel.elements * max(dtype.bytes / 4, 1)
    sizes = {s: Sizes(max(wire * s, packet), parcel.elements * stored * s, sums * s) for _, s in dealt}
    return [(lane, sizes[share]) for lane, share in dealt]
