"""The host's part: putting tensors into a region's memories, and reading them out."""

from __future__ import annotations

import numpy as np

from dojort.checked.core import Core, Team
from dojort.checked.memory import FaultError, slot_of
from dojort.checked.parcels import Home, block_parcels
from dojort.dtypes import Array, as_stored
from dojort.errors import ProgramError
from dojort.mesh.instructions import Shards


def put(team: Team, name: str, shards: Shards, array: Array | None, microbatch: int = 0) -> None:
    """`array` is None in a run without values."""
    if 0 in shards.layout.sizes:
        return
    home, buffer = Home.of(shards, team.routes), shards.buffer
    flat = None if array is None else as_stored(array, buffer.dtype).ravel()
    for member in home.owners:
        memory = team.members[member].memories[buffer.space]
        try:
            region = memory.write(slot_of(buffer, microbatch), lambda: f"the host's write of {name}")
        except FaultError as fault:
            raise _blamed(fault, name, team.members[member]) from None
        if flat is not None and (parcel := block_parcels(home).get(member)):
            region.elements[parcel.in_home()] = flat[parcel.in_tile()]


def get(team: Team, name: str, shards: Shards, microbatch: int = 0) -> Array:
    """In a run without values it checks that the tensor is there, and gives an empty array."""
    buffer, sizes, has_values = shards.buffer, shards.layout.sizes, team.world.has_values
    tensor = np.zeros(sizes if has_values else 0, buffer.dtype.numpy)
    for member, parcel in block_parcels(Home.of(shards, team.routes)).items() if all(sizes) else ():
        try:
            region = team.members[member].memories[buffer.space].read(slot_of(buffer, microbatch))
        except FaultError as fault:
            raise _blamed(fault, name, team.members[member]) from None
        if has_values:
            tensor.reshape(-1)[parcel.in_tile()] = region.elements[parcel.in_home()]
    return tensor


def _blamed(fault: FaultError, name: str, core: Core) -> ProgramError:
    return ProgramError(f"{fault.kind}: the host at {name!r} of {core.name}: {fault}")
