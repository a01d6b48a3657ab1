"""Arrays that the replicas divide among them.

Of R replicas, number r holds the positions r, r + R, r + 2R... along one dimension, padded to one length. So every
block of the whole tensor gives each shard an equal part.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dojort.dtypes import Array


@dataclass(frozen=True)
class Cut:
    dim: int
    length: int  # Of the whole, along it

    def whole_shape(self, shard: Sequence[int]) -> tuple[int, ...]:
        return (*shard[: self.dim], self.length, *shard[self.dim + 1 :])

    def shard(self, whole: Array, replica: int, replicas: int) -> Array:
        own = whole[(slice(None),) * self.dim + (slice(replica, None, replicas),)]
        lacking = -(-self.length // replicas) - own.shape[self.dim]
        return np.pad(own, [(0, lacking * (dim == self.dim)) for dim in range(own.ndim)]) if lacking else own

    def whole(self, shards: Sequence[Array]) -> Array:
        shape = shards[0].shape
        padded = np.stack(shards, self.dim + 1).reshape(*shape[: self.dim], -1, *shape[self.dim + 1 :])
        return padded[(slice(None),) * self.dim + (slice(self.length),)]
