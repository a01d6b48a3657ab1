"""An op under construction, into which the bodies of other ops are copied."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from dojoc.ir.graph import Op, Operand, Value
from dojoc.passes.accesses import Places, at_factor, normalize, substitute
from dojort.dtypes import DType, Scalar, convert
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step
from dojort.kernel.scalar import FUNCTIONS

_NEUTRAL_ON_THE_RIGHT = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "or": 0, "xor": 0}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


def step_key(step: Step) -> Hashable:
    """A key for steps that compute the same: unlike `==`, it tells 0.0 from -0.0 and matches NaN with itself."""
    return step.fn, step.dtype, step.args, repr(step.value) if step.fn == "const" else step.value, step.factors


class Draft:
    """Equal steps and operands are shared, and identities are applied, as they are added. Steps go by number."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        self.steps: list[Step] = []
        self._step_numbers: dict[Hashable, int] = {}
        self._operand_numbers: dict[Operand, int] = {}

    def new_factor(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def add(self, step: Step) -> int:
        if step.args and (simpler := self._simpler(step)) is not None:
            return simpler
        number = self._step_numbers.setdefault(step_key(step), len(self.steps))
        if number == len(self.steps):
            self.steps.append(step)
        return number

    def apply(self, fn: str, dtype: DType, *args: int) -> int:
        return self.add(Step(fn, dtype, args))

    def const(self, value: Scalar, dtype: DType) -> int:
        return self.add(Step("const", dtype, value=convert(value, dtype.wide).item()))

    def load(self, operand: Operand) -> int:
        return self.add(Step("load", operand.value.dtype, value=self._operand_number(operand)))

    def position(self, index: Index) -> int:
        total = self.const(0, DType.I64)
        for factor, coefficient in index.terms:
            if self.sizes[factor] > 1:
                along = self.add(Step("index", DType.I64, factors=(factor,)))
                scaled = self.apply("mul", DType.I64, along, self.const(coefficient, DType.I64))
                total = self.apply("add", DType.I64, total, scaled)
        return self.apply("add", DType.I64, total, self.const(index.offset, DType.I64))

    def copy(self, op: Op, places: Places | None = None, load: Callable[[Operand], int] | None = None) -> int:
        """Adds the body of `op` with its factors at `places` (by default their own), and `load` for its loads."""
        operands: list[Operand] = []
        for operand in op.operands:
            if places is not None:
                indexes = tuple(substitute(index, places, self.sizes) for index in operand.access.indexes)
                operand = normalize(Operand(operand.value, Access(indexes, operand.access.fill)), self.sizes)
            if operand.access.lookups:
                operand = _renumbered(operand, lambda source: self._operand_number(operands[source]))
            operands.append(operand)
        numbers: list[int] = []
        for step in op.body:
            if step.fn == "load":
                numbers.append((load or self.load)(operands[step.number]))
            elif step.fn == "index":
                place = at_factor(step.factors[0]) if places is None else places[step.factors[0]]
                numbers.append(self.apply("cast", step.dtype, self.position(place)))
            else:
                value, factors = step.value, step.factors
                if places is not None:
                    factors = tuple(new for old in factors for new, _ in places[old].terms)
                    value = places[step.number].terms[0][0] if step.fn.startswith("scatter") else value
                numbers.append(
                    self.add(Step(step.fn, step.dtype, tuple(numbers[a] for a in step.args), value, factors))
                )
        return numbers[-1]

    def finish(self, last: int, result: Value, layers: tuple[str, ...], useful: float) -> Op:
        """The op that gives step `last`. Its steps and operands are in depth-first order, however they were added."""
        drafted = list(self._operand_numbers)
        step_order: dict[int, int] = {}
        operand_order: dict[int, int] = {}

        def visit(number: int) -> None:
            step = self.steps[number]
            for arg in step.args:
                if arg not in step_order:
                    visit(arg)
            if step.fn == "load":
                for operand in (*drafted[step.number].access.lookups, step.number):
                    operand_order.setdefault(operand, len(operand_order))
            step_order[number] = len(step_order)

        visit(last)
        steps = [self.steps[number] for number in step_order]
        reduced = sorted({factor for step in steps if step.combine for factor in step.factors})
        kept = [*range(len(result.shape)), *reduced]
        body = tuple(
            Step(
                step.fn,
                step.dtype,
                tuple(step_order[arg] for arg in step.args),
                operand_order[step.number] if step.fn == "load" else step.value,
                tuple(map(kept.index, step.factors)),
            )
            for step in steps
        )
        sizes = tuple(self.sizes[factor] for factor in kept)
        operands = [_renumbered(drafted[number], operand_order.__getitem__) for number in operand_order]
        if reduced and reduced[-1] >= len(kept):
            places = {old: at_factor(new) for new, old in enumerate(kept)}
            for at, operand in enumerate(operands):
                indexes = tuple(substitute(index, places, sizes) for index in operand.access.indexes)
                operands[at] = Operand(operand.value, Access(indexes, operand.access.fill))
        return Op(result, sizes, tuple(operands), body, layers, useful)

    def _operand_number(self, operand: Operand) -> int:
        return self._operand_numbers.setdefault(operand, len(self._operand_numbers))

    def _simpler(self, step: Step) -> int | None:
        """A cheaper step with the same value, but for the sign of a zero and the last bit of a power."""
        fn, dtype = step.fn, step.dtype
        if fn not in FUNCTIONS:
            trivial = fn.startswith("reduce") and all(self.sizes[factor] == 1 for factor in step.factors)
            return step.args[0] if trivial else None
        args = [self.steps[arg] for arg in step.args]
        if all(arg.fn == "const" for arg in args):
            with np.errstate(all="ignore"):
                value = FUNCTIONS[fn].apply(*(np.full(1, arg.value, arg.dtype.carrier) for arg in args))
            return self.const(convert(value, dtype if fn == "cast" else dtype.wide).item(), dtype)
        if fn == "cast":
            # Arithmetic on narrow floats is not rounded, so casting it to its own type is no identity.
            rounded = dtype.wide == dtype or args[0].fn in ("load", "cast")
            return step.args[0] if args[0].dtype == dtype and rounded else None
        if fn == "where":
            if args[0].fn == "const":
                return step.args[1 if args[0].value else 2]
            return step.args[1] if step.args[1] == step.args[2] else None
        if fn in ("neg", "not") and args[0].fn == fn:
            return args[0].args[0]
        if len(args) == 2 and args[1].fn == "const":
            return self._simpler_with_const(fn, dtype, step.args[0], args[1].scalar)
        if fn in _COMMUTATIVE and args[0].fn == "const":
            return self.apply(fn, dtype, step.args[1], step.args[0])
        return None

    def _simpler_with_const(self, fn: str, dtype: DType, x: int, value: Scalar) -> int | None:
        if _NEUTRAL_ON_THE_RIGHT.get(fn) == value:
            return x
        if dtype is DType.BOOL and fn in ("and", "or"):
            return x if value == (fn == "and") else self.const(value, dtype)
        if fn == "pow" and value in (2, 3):
            square = self.apply("mul", dtype, x, x)
            return square if value == 2 else self.apply("mul", dtype, square, x)
        if fn == "pow" and value == 0.5:
            return self.apply("sqrt", dtype, x)
        # Any other reciprocal is inexact, and a later floor or comparison would show it: 49 * (1 / 49) < 1.
        if fn == "div" and dtype.is_float and 2**-100 < abs(value) < 2**100 and abs(np.frexp(value)[0]) == 0.5:
            return self.apply("mul", dtype, x, self.const(1 / value, dtype))
        return None


def _renumbered(operand: Operand, number: Callable[[int], int]) -> Operand:
    """`operand` with new numbers for the operands that its lookups name."""
    access = operand.access
    if not access.lookups:
        return operand
    indexes = tuple(i if i.lookup is None else replace(i, lookup=number(i.lookup)) for i in access.indexes)
    return Operand(operand.value, Access(indexes, access.fill))
