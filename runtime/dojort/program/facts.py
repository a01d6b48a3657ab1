"""What a program says of itself, on every kind of machine."""

from __future__ import annotations

from dataclasses import dataclass

from dojort.dtypes import DType, Scalar


@dataclass(frozen=True)
class Port:
    """A tensor that the host gives or gets, as the user sees it. The host converts it to and from the stored type.

    Along `batch_dim` it is cut among the replicas, and each replica's part among the micro-batches.
    """

    shape: tuple[int, ...]
    dtype: DType
    default: Scalar | None = None
    batch_dim: int | None = None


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
    predicted_seconds: float | None = None
    notes: tuple[str, ...] = ()  # Fallbacks taken
