"""The regions that stages run on, for decisions that come before any sharding."""

from __future__ import annotations

import numpy as np

from dojoc.mesh.pipeline.placement import Size, packed, room_for
from dojoc.search import tuning
from dojort.dtypes import Array
from dojort.errors import OptionError
from dojort.machine.model import Machine
from dojort.machine.region import floorplan_of


def region_sizes(machine: Machine) -> dict[Size, int]:
    """The sizes of region that are worth trying, each with how many the machine holds."""
    die, tile = machine.die, machine.tile
    dead_x, dead_y = zip(*machine.dead_dies) if machine.dead_dies else ((), ())
    across = _lengths(machine.die_columns, die.columns, tile.columns, dead_x)
    down = _lengths(machine.die_rows, die.rows, tile.rows, dead_y)
    per_tile = machine.die_columns // machine.system.columns
    if machine.is_network:
        across = _lengths(machine.die_columns, 1, per_tile, ())
    cores = {(w, h): w * h * die.live / die.columns / die.rows for w in across for h in down}
    if machine.is_network:  # The links between tiles are the slowest, so only whole tiles are joined.
        cores = {(w, h): count for (w, h), count in cores.items() if w <= per_tile or h == machine.height}
    rooms = {size: room_for(machine, size) for size in cores if cores[size] <= max(tuning.LARGEST_REGION, die.live)}
    return {size: room for size, room in rooms.items() if room}


def _lengths(dies: int, side: int, per_tile: int, dead: tuple[int, ...]) -> list[int]:
    """Sides to try, in cores: equal parts of the machine or a die, powers of two, tiles, what dead dies leave."""
    whole = {dies // parts for parts in range(1, dies + 1)} | {2**power for power in range(dies.bit_length())}
    whole |= {per_tile, 2 * per_tile, *dead, *(dies - 1 - at for at in dead)}
    return sorted({count * side for count in whole if 0 < count <= dies} | {side // k for k in range(1, side + 1)})


def largest_size(machine: Machine, count: int) -> Size:
    """The largest size of region of which the machine holds `count`."""
    sizes = region_sizes(machine)
    if count > max(sizes.values(), default=0):
        raise too_many(machine, count)
    return max((size for size, room in sizes.items() if room >= count), key=lambda size: (size[0] * size[1], size[0]))


def too_many(machine: Machine, count: int) -> OptionError:
    return OptionError(
        f"each replica of each stage needs a region of its own: that is {count:,}, and {machine.name} has no room for "
        "so many. Use fewer stages or replicas, or a larger slice or target"
    )


def weakest_region(machine: Machine, count: int) -> Machine:
    """The weakest of `count` equal regions that are as large as they can be."""
    if (areas := packed(machine, [largest_size(machine, count)] * count)) is None:
        raise too_many(machine, count)
    return floorplan_of(machine, frozenset(areas)).weakest(areas)


def gathering_rate(machine: Machine, count: Array, columns: Array, rows: Array) -> Array:
    """Of an all-gather among regions of a network. It uses all the axes that a region leaves open.

    The link between tiles comes first, and so carries only one region's part of what the tile gets.
    """
    (down,), (tiles, deep, across) = machine.setting.axes or ((), ())
    dies, per_tile, within = columns * rows, down.count * deep.count * across.count, np.zeros(len(count))
    for axis, length in ((down, rows), (across, columns), (deep, -(-columns // across.count))):
        sharing = 1 if axis.kind == "switch" else length  # A device's like is so many hops away.
        within += (length < axis.count) * (1 + (axis.kind == "ring")) * machine.link_of(axis)[0] * dies / sharing
    between = np.where(count * dies > per_tile, np.maximum(dies, per_tile) * machine.link_of(tiles)[0], np.inf)
    return np.asarray(np.minimum(np.where(within > 0, within, machine.link_of(down)[0] * dies), between))
