"""The table of rules, each of which spells one ATen operator in the IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from dojoc.frontend.torch.tensors import ir_dtype
from dojoc.ir import ops
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Shape, Value
from dojort.dtypes import DType, Scalar

Operand = Tensor | Scalar
# An operator's several results. A function stands for one that is built only if the graph uses it.
Results = Sequence[Tensor | Callable[[], Tensor] | None]
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}

# Keywords that change no value, or (dtype) whose effect the traced result already shows.
_IGNORED_KEYWORDS = frozenset(
    ["device", "dtype", "generator", "implicit", "layout", "memory_format", "non_blocking", "pin_memory", "stable"]
)
_DRAWS_PER_SEED = 1 << 24


@dataclass
class Context:
    """What the rules of one graph share."""

    builder: Builder
    new_seed: Callable[[], Tensor]  # An int64 scalar that differs from run to run, asked for at most once
    for_training: bool = False  # Whether the IR's autodiff will see the ops
    seed: Tensor | None = None
    draws: int = 0
    literals: set[Value] = field(default_factory=set)  # What depends on neither inputs nor weights

    def random_key(self) -> Tensor:
        self.seed = self.seed or self.new_seed()
        self.draws += 1
        return self.seed * _DRAWS_PER_SEED + self.draws


@dataclass(frozen=True)
class Call:
    """One use of an operator. `shape` and `dtype` are those that PyTorch gives its first result."""

    context: Context
    traced: Any  # The fake tensor, or tensors, that tracing gave

    @property
    def builder(self) -> Builder:
        return self.context.builder

    @property
    def shape(self) -> Shape:
        return tuple(self._first.shape)

    @property
    def dtype(self) -> DType:
        return ir_dtype(self._first.dtype)

    @property
    def _first(self) -> torch.Tensor:
        return self.traced[0] if isinstance(self.traced, Sequence) else self.traced

    def tensor(self, x: Operand, dtype: DType | None = None) -> Tensor:
        """`x` in `dtype`, by default the result's."""
        dtype = dtype or self.dtype
        return ops.cast(x, dtype) if isinstance(x, Tensor) else ops.full(self.builder, (), x, dtype)

    def wide(self, x: Operand) -> Tensor:
        """`x` in the type in which PyTorch computes the result before it rounds once."""
        return self.tensor(x, self.dtype.wide)

    def full(self, value: Scalar) -> Tensor:
        return ops.full(self.builder, self.shape, value, self.dtype)


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers `function(call, *arguments, **keywords)`, which gets the schema's arguments with defaults filled in.

    A name is `add.Tensor`, `relu` for the default overload, `add.*` for every overload, `prims.iota`, or
    `complex:abs` for calls that involve complex tensors. The result is cast to the traced type. A rule returns
    `NotImplemented` to leave a case to PyTorch's decomposition.
    """

    def register(function: Rule) -> Rule:
        assert not RULES.keys() & names, f"{RULES.keys() & names} already have rules"
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def find_rule(op: torch._ops.OpOverload, family: str = "") -> Callable[..., Any] | None:
    packet, _, overload = (family + str(op).removeprefix("aten.")).rpartition(".")
    return RULES.get(packet if overload == "default" else f"{packet}.{overload}") or RULES.get(f"{packet}.*")


def find_op(name: str) -> torch._ops.OpOverload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def named_arguments(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of the schema, in its order."""
    return {
        formal.name: args[at] if at < len(args) else kwargs.get(formal.name, formal.default_value)
        for at, formal in enumerate(op._schema.arguments)
    }


def apply_rule(op: torch._ops.OpOverload, call: Call, arguments: Mapping[str, Any], family: str = "") -> Any:
    if (function := find_rule(op, family)) is None:
        return NotImplemented
    formals = op._schema.arguments
    keywords = {f.name: arguments[f.name] for f in formals if f.kwarg_only and f.name not in _IGNORED_KEYWORDS}
    return function(call, *(arguments[f.name] for f in formals if not f.kwarg_only), **keywords)
