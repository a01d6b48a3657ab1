"""NumPy calls that are written down first, and can then be made any number of times."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field

from dojort.dtypes import Array
from dojort.errors import DojocError
from dojort.mesh.instructions import Exchange

Playing = Generator[tuple[Exchange, Array], Array, None]


@dataclass(eq=False, slots=True)
class Value:
    """Stands for an array."""


@dataclass(slots=True)
class _Call:
    function: Callable[..., Array] | Exchange
    args: tuple[Value, ...]
    result: Value
    layer: str | None
    spent: list[Value] = field(default_factory=list)  # Needed by no later call


class Tape:
    def __init__(self) -> None:
        self.layer: str | None = None  # The one to name if the next calls fail
        self._calls: list[_Call] = []
        self._needed: set[Value] = set()

    def add(self, function: Callable[..., Array] | Exchange, *args: Value) -> Value:
        """`function` will be given the arrays of `args`. It must depend on nothing else that can change.

        At an exchange the tape pauses: it hands out its one argument, and takes the result.
        """
        self._calls.append(_Call(function, args, result := Value(), self.layer))
        return result

    def close(self, kept: Iterable[Value]) -> None:
        """Any other array is let go as soon as it can be."""
        self._needed = set(kept)
        for call in reversed(self._calls):
            call.spent = list({call.result, *call.args} - self._needed)
            self._needed.update(call.args)

    def play(self, arrays: dict[Value, Array]) -> None:
        """Turns the arrays that it starts from into those that are kept. It must have no exchange."""
        for _ in self.playing(arrays):
            raise AssertionError

    def playing(self, arrays: dict[Value, Array]) -> Playing:
        for value in arrays.keys() - self._needed:
            del arrays[value]
        for call in self._calls:
            try:
                if isinstance(call.function, Exchange):
                    arrays[call.result] = yield call.function, arrays[call.args[0]]
                else:
                    arrays[call.result] = call.function(*[arrays[value] for value in call.args])
            except DojocError as error:
                raise in_layer(error, call.layer) from None
            for value in call.spent:
                del arrays[value]


def in_layer(error: DojocError, layer: str | None) -> DojocError:
    return error if layer is None else type(error)(f"in layer {layer!r}: {error}")
