"""What a program says of itself, on every kind of machine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dojort.dtypes import Array, DType, Scalar

PHASES = ("forward", "backward", "update")


@dataclass(frozen=True)
class Port:
    """A tensor that the host gives or gets, as the user sees it. The host converts it to and from the stored type.

    Along `batch_dim` it is cut among the replicas, and each replica's part among the micro-batches. If they do
    not divide it, copies of its first samples follow the last.
    """

    shape: tuple[int, ...]
    dtype: DType
    default: Scalar | None = None
    batch_dim: int | None = None

    def cut(self, array: Array, parts: int) -> list[Array]:
        assert self.batch_dim is not None
        if padding := -(length := self.shape[self.batch_dim]) % parts:
            array = array.take(np.arange(length + padding), self.batch_dim, mode="wrap")
        return np.split(array, parts, self.batch_dim)

    def joined(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts, self.batch_dim)[tuple(map(slice, self.shape))]


@dataclass(frozen=True)
class Facts:
    """What only the compiler knows. Reports quote these; neither values nor times depend on them."""

    flops: int
    precision: DType  # The operand type whose peak applies
    bound_seconds: float
    is_training: bool
    strategy: str
    recomputed_flops: int = 0
    solver_status: str = ""
    solver_gap: float | None = None  # None, as is the prediction, for a pinned plan
    solver_options: str = ""  # Those among which the status and the gap hold, in words
    predicted_seconds: float | None = None
    notes: tuple[str, ...] = ()  # Fallbacks taken
    steps: int | None = None  # The length of a whole run, if the user gave one
    layer_kinds: dict[str, tuple[str, ...]] = field(default_factory=dict)  # Such as attention, by the layer's name
    phases: tuple[tuple[str, ...], ...] = ()  # Of a training step's ops, by stage or section and then in order

    def phase_of(self, part: int, op: int) -> str:
        """Empty for a training step of format 1, which does not say."""
        return self.phases[part][op] if self.phases else "" if self.is_training else "forward"
