"""The table of operators, and what a converter is told about its node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter, Signature, signature
from typing import Any, Protocol, TypeVar

from dojoc.ir.builder import Builder, Tensor
from dojort.errors import ModelError

# A list is an ONNX sequence, and None an omitted input or an empty optional.
Item = Tensor | list[Tensor] | None
Converter = TypeVar("Converter", bound=Callable[..., Any])
Choice = TypeVar("Choice")


class Context(Protocol):
    """What lasts for a whole import."""

    @property
    def builder(self) -> Builder: ...

    @property
    def training(self) -> bool: ...

    def random_key(self, seed: float | None) -> Tensor:
        """A key that differs for each call of this and each run of the program."""

    def persist(self, name: str, initial: Tensor) -> Tensor:
        """State that starts as a constant and that users read back as `name`."""


@dataclass(frozen=True)
class Node:
    context: Context
    opset: int
    inputs: Sequence[str]
    outputs: Sequence[str]

    @property
    def builder(self) -> Builder:
        return self.context.builder

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, closed over the values around it.

    `run` takes its inputs and the number of steps that it will be run for, so that too many are refused at the first.
    """

    run: Callable[[Sequence[Item], int], list[Any]]
    outputs: int
    keeps_condition: bool  # As a loop's body, it only passes its condition on


@dataclass(frozen=True)
class Operator:
    """`convert` takes the `Node` if its first parameter is `node`, then inputs by position and attributes by name.

    So an attribute that later became an input needs one parameter, and one that is unknown is never ignored.
    Several outputs are returned as a tuple.
    """

    convert: Callable[..., Any]
    family: str
    note: str
    fixed: tuple[int, ...]  # The inputs that are never trained
    only: Mapping[str, Sequence[Any]]  # Attributes that `convert` does not see, with the values that change nothing

    @cached_property
    def signature(self) -> Signature:
        return signature(self.convert)

    def takes_attribute(self, name: str) -> bool:
        parameters = self.signature.parameters.values()
        return name in self.only or any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)

    def takes_input(self, position: int) -> bool:
        kinds = [each.kind for name, each in self.signature.parameters.items() if name != "node"]
        return Parameter.VAR_POSITIONAL in kinds or position < kinds.count(Parameter.POSITIONAL_OR_KEYWORD)

    def __call__(self, node: Node, inputs: Sequence[Item], attributes: Mapping[str, Any]) -> tuple[Item, ...]:
        for name, values in self.only.items():
            one_of(name, attributes.get(name, values[0]), *values)
        args = [node, *inputs] if "node" in self.signature.parameters else inputs
        result = self.convert(*args, **{name: value for name, value in attributes.items() if name not in self.only})
        return result if isinstance(result, tuple) else (result,)


# Names outside the standard domain are written "domain.Name".
OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, note: str = "", fixed: tuple[int, ...] = (), only: Mapping[str, Sequence[Any]] | None = None
) -> Callable[[Converter], Converter]:
    """`note` tells users of any restriction, in docs/operators.md."""

    def register(convert: Converter) -> Converter:
        for name in names:
            assert name not in OPERATORS
            OPERATORS[name] = Operator(convert, convert.__module__.rpartition(".")[2], note, fixed, only or {})
        return convert

    return register


def qualified(domain: str, name: str) -> str:
    return name if domain in ("", "ai.onnx") else f"{domain}.{name}"


def choose(attribute: str, value: Any, choices: Mapping[Any, Choice]) -> Choice:
    one_of(attribute, value, *choices)
    return choices[value]


def one_of(attribute: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ModelError(f"{attribute}={value!r} is not supported; it may be {', '.join(map(repr, choices))}")
