"""What a program stores of a user-defined operator: enough to split and time it, and to find its kernel by name."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Call:
    """Indices are single characters. Each is one of the op's factors, in the order of `indices`.

    So passes may change how the op's operands are read, but never its factors.
    """

    name: str
    version: int
    inputs: tuple[str, ...]
    result: str
    whole: str = ""  # The indices that the kernel needs all of. Others that the result lacks are summed.
    # Vector instructions per point of some indices ("bt"), or a number of matrix products ("ik,kj->ij")
    cost: tuple[tuple[str, float], ...] = ()
    attributes: str = "{}"  # JSON
    output: int = 0  # Which of the kernel's results
    gradient: str | None = None  # The input whose gradient kernel this is, in place of the operator's own

    @cached_property
    def indices(self) -> str:
        return "".join(dict.fromkeys("".join((self.result, *self.inputs, self.whole))))

    @property
    def label(self) -> str:
        return self.name if self.gradient is None else f"{self.name} (gradient of {self.gradient})"

    def factors(self, indices: str) -> tuple[int, ...]:
        return tuple(map(self.indices.index, indices))

    @cached_property
    def matmuls(self) -> tuple[tuple[frozenset[int], frozenset[int], frozenset[int]], ...]:
        """The factors of each matrix product's two operands and of its result."""
        found = []
        for term, count in self.cost:
            if "->" in term:
                left, right, made = (frozenset(self.factors(part)) for part in term.replace("->", ",").split(","))
                found += [(left, right, made)] * int(count)
        return tuple(found)
