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
    parcel: Parcel, number: int, lanes: Sequence[Lane], block: Slot, dtype: DType, packet: int, least: int
) -> list[tuple[Lane, Sizes]]:
    """For the parcel with that `number` in its transfer. Its owner has it in `block`, and it travels as `dtype`.

    At the edge, a tensor's packet-sized stripes take the devices in turn, and a device's packets take its lanes in
    turn. A parcel too small to fill every lane goes by its elements' addresses; a larger one loads all lanes evenly.
    """
    stored = block.buffer.dtype.bytes
    wire = max(parcel.elements * dtype.bytes, parcel.rows * packet)
    packets = wire // packet
    if packets >= len(lanes):
        rounds = min(ceil(max(least, packets / BURST_PACKETS) / len(lanes)), packets // len(lanes))
        first = number % len(lanes)
        dealt = [(lane, lane.share / rounds) for lane in (*lanes[first:], *lanes[:first])] * rounds
    else:
        dealt, devices = [], list(dict.fromkeys(lane.device for lane in lanes))
        stripes = (block.start + parcel.in_home().ravel() * stored) // packet
        for device, elements in zip(devices, np.bincount(stripes % len(devices)).tolist()):
            own, share = [lane for lane in lanes if lane.device == device], elements / parcel.elements
            count = max(int(wire * share // packet), 1) if elements else 0
            dealt += [(own[(number * count + at) % len(own)], share / count) for at in range(count)]
    sums = parcel.elements * max(dtype.bytes / 4, 1)
    sizes = {s: Sizes(max(wire * s, packet), parcel.elements * stored * s, sums * s) for _, s in dealt}
    return [(lane, sizes[share]) for lane, share in dealt]
