"""Values that must be known when compiling, and the limits on what an import may unroll or evaluate."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Value
from dojoc.ir.limits import check_table
from dojort.dtypes import Array, DType
from dojort.errors import ModelError
from dojort.kernel.access import Access
from dojort.kernel.body import Step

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
        self._largest: dict[Value, int] = {}  # The most elements that any step towards a value runs over

    def _new_value(self, name: str, shape: Sequence[int], dtype: DType) -> Value:
        value = super()._new_value(name, shape, dtype)
        self._largest[value] = value.size
        return value

    def emit(
        self,
        shape: Sequence[int],
        dtype: DType,
        operands: Sequence[tuple[Tensor, Access]],
        body: Sequence[Step],
        reduced: Sequence[int] = (),
        useful: float = 1.0,
    ) -> Tensor:
        result = super().emit(shape, dtype, operands, body, reduced, useful)
        self._largest[result.value] = max([result.size, *(self._largest[x.value] for x, _ in operands)])
        return result

    def evaluate(self, value: Value) -> Array:
        if not self.is_constant(value):
            graph = self.finish({})
            sources = graph.ancestors([value])
            names = [source.name for source in graph.inputs if source in sources]
            if not names:
                raise ModelError("a shape, axis or branch depends on random numbers, but must be known when compiling")
            raise ValuesNeededError(
                f"a shape, axis or branch depends on the values of the input {', '.join(map(repr, names))}, "
                "but must be known when compiling; export the model with those values as constants",
                names,
            )
        check_table(self._largest[value])
        return super().evaluate(value)

    def is_small(self, value: Value) -> bool:
        return self._largest[value] <= _PEEK_ELEMENTS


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
