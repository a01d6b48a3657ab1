"""Partial evaluation: what a body comes to where some of its steps are known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dojort.dtypes import Scalar
from dojort.kernel.body import Body, Step, identity
from dojort.kernel.scalar import FUNCTIONS


class Same(NamedTuple):
    """An unknown value, which is that of this step."""

    step: int


Settled = Scalar | Same


def settle(body: Body, known: Mapping[int, Scalar]) -> list[Settled]:
    """Each step's value. Unknown values are taken to be finite, so that zero times one of them is zero."""
    found: list[Settled] = []
    for at, step in enumerate(body):
        value = known[at] if at in known else _settled(step, [found[arg] for arg in step.args], body)
        found.append(Same(at) if value is None else value)
    return found


def _settled(step: Step, args: list[Settled], body: Body) -> Settled | None:
    fn, numbers = step.fn, [arg for arg in args if not isinstance(arg, Same)]
    if fn == "const":
        return step.scalar
    if fn not in FUNCTIONS:
        return None
    if len(numbers) == len(args):
        arrays = (np.full(1, number, body[arg].dtype.carrier) for number, arg in zip(numbers, step.args))
        with np.errstate(all="ignore"):
            result: Scalar = np.asarray(FUNCTIONS[fn].apply(*arrays), step.dtype.carrier).item()
        return result
    if fn == "where":
        return (args[1] if args[1] == args[2] else None) if isinstance(args[0], Same) else args[1 if args[0] else 2]
    if fn == "cast":
        return args[0] if step.dtype in (body[step.args[0]].dtype, body[step.args[0]].dtype.wide) else None
    if len(args) != 2 or not numbers:
        return None
    number, other, is_left = numbers[0], next(a for a in args if isinstance(a, Same)), isinstance(args[1], Same)
    if (fn in ("mul", "and") or (fn == "div" and is_left)) and number == 0:
        return number
    if (fn == "add" or (fn == "sub" and is_left)) and abs(number) == np.inf:
        return number
    if fn in ("and", "or") and isinstance(number, bool):
        return number if number == (fn == "or") else other
    is_neutral = number == identity(fn, step.dtype) if fn in ("add", "mul", "max", "min") else False
    return other if is_neutral or (fn == "sub" and not is_left and number == 0) else None
