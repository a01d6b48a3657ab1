"""Does a rewrite once for all ops of one form. Even one layer has several, and those beside a loop match its block."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, wraps
from typing import Concatenate, ParamSpec

from dojoc.ir.graph import REMEMBERED_FORMS, Op, Value

_Settings = ParamSpec("_Settings")
_Rewrite = Callable[Concatenate[Sequence[Op], _Settings], Op]


@dataclass
class _Recipe:
    op: Op | None = None  # None until it is known
    sources: tuple[int, ...] = ()  # Of each operand, its number among the values of the given ops
    parts: tuple[int, ...] = ()  # The given ops whose layers it takes, in order
    changes_nothing: bool = False


def by_form(rewrite: _Rewrite[_Settings]) -> _Rewrite[_Settings]:
    """Memoises a function that rewrites the first of `ops`, with the same result and no new values.

    It may depend on the ops' forms, on which of their values are the same, and on its other, positional arguments.
    """

    @lru_cache(REMEMBERED_FORMS)
    def recipe_for(_: Hashable) -> _Recipe:
        return _Recipe()

    @wraps(rewrite)
    def remembered(ops: Sequence[Op], /, *args: _Settings.args, **kwargs: _Settings.kwargs) -> Op:
        values: list[Value] = []
        for op in ops:
            values.append(op.result)
            values += [operand.value for operand in op.operands]
        names = [value.name for value in values]
        numbers = dict(zip(names, range(len(names))))
        recipe = recipe_for((*[op.form for op in ops], *[numbers[name] for name in names], args))
        if (made := recipe.op) is None:
            made = rewrite([replace(op, layers=(str(at),)) for at, op in enumerate(ops)], *args, **kwargs)
            recipe.sources = tuple(numbers[operand.value.name] for operand in made.operands)
            recipe.parts = tuple(map(int, made.layers))
            recipe.changes_nothing = (made.form, made.operands, recipe.parts) == (ops[0].form, ops[0].operands, (0,))
            recipe.op = made
        if recipe.changes_nothing:
            return ops[0]
        layers = tuple(dict.fromkeys([layer for part in recipe.parts for layer in ops[part].layers]))
        return made.alike(ops[0].result, [values[source] for source in recipe.sources], layers)

    return remembered


def with_producers(op: Op, producers: Mapping[Value, Op]) -> list[Op]:
    """`op`, and those of `producers` that it reaches through others of them."""
    found, seen = [op], set()
    for reader in found:
        for operand in reader.operands:
            if operand.value in producers and operand.value not in seen:
                seen.add(operand.value)
                found.append(producers[operand.value])
    return found
