"""A body: the straight-line expression that an op evaluates at every point of its factors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dojort.dtypes import DType, Scalar
from dojort.kernel.call import Call
from dojort.kernel.scalar import FUNCTIONS

COMBINES = ("add", "mul", "max", "min")

# Of each step but a call
ARITIES = {
    **{fn: function.arity for fn, function in FUNCTIONS.items()},
    **{f"reduce_{combine}": 1 for combine in COMBINES},
    **{f"scatter_{combine}": 2 for combine in COMBINES},
    **{"load": 0, "const": 0, "index": 0, "dot": 2, "cumsum": 1, "argsort": 1, "microbatch": 0, "replica": 0},
}

# As the `value` of a reduce_max or reduce_min: the first of tied elements gets the whole gradient, as in pooling.
FIRST_WINS = 1


@dataclass(frozen=True)
class Step:
    """One operation on earlier steps (`args`). The last step is the body's result.

    | fn                | meaning                                                                               |
    |-------------------|---------------------------------------------------------------------------------------|
    | load              | operand number `value`                                                                |
    | const             | the number `value`                                                                    |
    | index             | the position along `factors[0]`                                                       |
    | microbatch        | the number of the running microbatch                                                  |
    | replica           | the number of the replica that runs it                                                |
    | a scalar function | see scalar.py                                                                         |
    | reduce_COMBINE    | args[0] combined over `factors`                                                       |
    | dot               | the sum of args[0] * args[1] over `factors`: the matrix unit's work                   |
    | scatter_COMBINE   | args[1] combined over `factors`, where args[0] is the position along factor `value`   |
    | cumsum, argsort   | the running sum, or the stable ascending order, along `factors[0]`                    |
    | call              | the user-defined operator `value`, which reduces `factors`; only loads precede it     |

    A reduced result is constant along the reduced factors, so later steps may use it beside values that still vary
    along them. That is how one body holds a softmax.
    """

    fn: str
    dtype: DType
    args: tuple[int, ...] = ()
    value: Scalar | Call | None = None
    factors: tuple[int, ...] = ()

    @property
    def combine(self) -> str | None:
        """How partial results of this step merge; None unless it reduces."""
        kind, _, combine = self.fn.partition("_")
        is_sum = kind == "dot" or (kind == "call" and self.factors)
        return "add" if is_sum else combine if kind in ("reduce", "scatter") else None

    @property
    def call(self) -> Call | None:
        return self.value if isinstance(self.value, Call) else None

    @property
    def label(self) -> str:
        return self.call.label if self.call else self.fn

    @property
    def scalar(self) -> Scalar:
        """`value`, for a const."""
        assert isinstance(self.value, bool | int | float)
        return self.value

    @property
    def number(self) -> int:
        """`value`, for the steps where it numbers an operand or a factor."""
        assert isinstance(self.value, int)
        return self.value


Body = tuple[Step, ...]


def identity(combine: str, dtype: DType) -> Scalar:
    return {"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[combine]


def step_factors(body: Body, operands: Sequence[frozenset[int]]) -> list[frozenset[int]]:
    """The factors that each step varies with, given those of each operand."""
    found: list[frozenset[int]] = []
    for step in body:
        factors = operands[step.number] if step.fn == "load" else frozenset().union(*(found[a] for a in step.args))
        factors = factors.difference(step.factors) if step.combine else factors.union(step.factors)
        if call := step.call:
            factors = frozenset(range(len(call.result)))
        found.append(factors | {step.number} if step.fn.startswith("scatter") else factors)
    return found


def last_sum(body: Body, rank: int) -> int:
    """The step whose partial results may be merged: the last, or a reduction that only an epilogue follows.

    An epilogue works on each element of the result alone. The first `rank` factors are the result's.
    """
    for position, step in reversed(list(enumerate(body))):
        if step.factors and step.fn != "index":
            is_sum = step.combine and not step.call and min(step.factors) >= rank
            return position if is_sum else len(body) - 1
    return len(body) - 1


def split_epilogue(body: Body, rank: int, operands: int) -> tuple[Body, Body]:
    """The body as far as its `last_sum`, and the rest, if any, which loads that sum as one more operand."""
    if (at := last_sum(body, rank)) == len(body) - 1:
        return body, ()
    rest = (*body[:at], Step("load", body[at].dtype, value=operands), *body[at + 1 :])
    return prune(body, at), prune(rest, len(body) - 1)


def needed_whole(body: Body, rank: int, factors: int) -> set[int]:
    """The factors that the body cannot be evaluated on a part of."""
    last = body[at := last_sum(body, rank)]
    inner = [step for step in body[:at] if step.combine] + [step for step in body if step.fn in ("cumsum", "argsort")]
    whole = {factor for step in inner for factor in step.factors}
    whole.update(last.call.factors(last.call.whole) if last.call else ())
    return whole.union(f for f in range(rank, factors) if not last.combine or f not in last.factors)


def prune(body: Sequence[Step], result: int) -> Body:
    """Only the steps that step `result` needs, which thereby comes last."""
    needed = {result}
    for position in range(result, -1, -1):
        if position in needed:
            needed.update(body[position].args)
    moved = {old: new for new, old in enumerate(sorted(needed))}
    return tuple(replace(body[old], args=tuple(moved[a] for a in body[old].args)) for old in moved)
