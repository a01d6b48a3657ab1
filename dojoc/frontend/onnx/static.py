"""Values that must be known when compiling, and the limits on what an import may unroll or evaluate."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Op, Value
from dojoc.ir.limits import check_table
from dojort.dtypes import Array
from dojort.errors import ModelError

MAX_STEPS = 20_000  # Of one loop, scan, recurrent layer or sequence

# Constants up to this size are worth reading only to choose a cheaper spelling.
_PEEK_ELEMENTS = 2**16

# Many parameters are an attribute in old operator sets and an input in new ones.
Static = Tensor | ArrayLike


class ValuesNeededError(ModelError):
    """A shape or a branch depends on the values of `inputs`, so they must be given as constants."""

    def __init__(self, message: str, inputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.inputs = tuple(inputs)


class LimitedBuilder(Builder):
    """Refuses to evaluate what is too large, or is not constant, before anything is allocated for it."""

    def __init__(self) -> None:
        super().__init__()
        self._largest: dict[Value, int] = {}  # Of a computed constant, the most elements of any step towards it

    def _add(self, op: Op) -> Tensor:
        result = super()._add(op)
        if self.is_constant(op.result):
            self._largest[op.result] = max([op.result.size, *(self._peak(operand.value) for operand in op.operands)])
        return result

    def _peak(self, value: Value) -> int:
        return self._largest.get(value, value.size)

    def evaluate(self, value: Value) -> Array:
        if not self.is_constant(value):
            graph = self.finish({})
            sources = graph.ancestors([value])
            names = [source.name for source in graph.inputs if source in sources]
            if not names:
                raise ModelError("a shape, axis or branch depends on random numbers, but must be known when compiling")
            raise ValuesNeededError(
                f"a shape, axis or branch depends on the values of the input {', '.join(map(repr, names))}, "
                "but must be known when compiling. Fix that input with --constant INPUT=VALUE",
                names,
            )
        check_table(self._peak(value))
        return super().evaluate(value)

    def is_small(self, value: Value) -> bool:
        return self._peak(value) <= _PEEK_ELEMENTS


def known(value: Static) -> Array:
    return value.numpy() if isinstance(value, Tensor) else np.asarray(value)


def ints(value: Static) -> list[int]:
    return [int(number) for number in known(value).ravel()]


def integer(value: Static) -> int:
    return int(known(value).item())


def peek(x: Tensor) -> Array | None:
    """The contents of a small constant, where they are at hand."""
    assert isinstance(x.builder, LimitedBuilder)
    if not (x.is_constant and x.builder.is_small(x.value)):
        return None
    try:
        return x.numpy()
    except ModelError:  # Absent external data is an error only if the weights are wanted.
        return None
