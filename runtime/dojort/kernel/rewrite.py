"""Rewrites of a body that keep its values, and spare NumPy passes over memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from dojort.dtypes import DType
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Body, Step, prune, step_factors

# From a step's old position, the step, and the new steps that its `args` count in, to which the rule may add:
# what replaces it, or the position of one of those
Rule = Callable[[int, Step, list[Step]], Step | int]
Affine = Counter[int | None]  # The coefficient of each factor's position, and under None the constant


def with_fewer_passes(body: Body, sizes: Sequence[int]) -> Body:
    """Two constant bounds become a `clip`. A product of bytes takes floats, and its largest term as its `value`."""

    def is_bound(step: Step, fn: str, steps: list[Step]) -> bool:
        return step.fn == fn and step.dtype.is_float and steps[step.args[1]].fn == "const"

    def multiplied(dot: Step, at: int, steps: list[Step]) -> int:
        """A matrix of plain bytes is left to the product, which widens it a part at a time."""
        is_plain = steps[at].fn == "cast" and steps[steps[at].args[0]].dtype != DType.I32
        return steps[at].args[0] if is_plain and len(dot.factors) == 1 else _as_float(steps, at)

    def rule(_: int, step: Step, steps: list[Step]) -> Step:
        if step.fn == "dot" and step.dtype == DType.I32 and not step.value:
            left, right = (_byte_range(steps, arg) for arg in step.args)
            if left and right and (largest := max(map(abs, left)) * max(map(abs, right))) <= 2**16:
                return replace(step, args=tuple(multiplied(step, arg, steps) for arg in step.args), value=largest)
        if step.fn == "cast" and step.dtype == DType.F32 and (sums := steps[step.args[0]]).fn == "dot" and sums.value:
            is_exact = sums.number * prod(sizes[factor] for factor in sums.factors) <= 2**24
            return replace(sums, dtype=DType.F32) if is_exact else step
        if is_bound(step, "min", steps) and is_bound(lower := steps[step.args[0]], "max", steps):
            return Step("clip", step.dtype, (*lower.args, step.args[1]))
        return step

    return _rewritten(body, rule) if any(step.fn in ("dot", "min") for step in body) else body


def _byte_range(steps: Sequence[Step], at: int) -> tuple[int, int] | None:
    """The least and the greatest value of a byte, less any zero point."""
    step = steps[at]
    if step.dtype in (DType.I8, DType.U8):
        return int(step.dtype.lowest), int(step.dtype.highest)
    if step.dtype != DType.I32 or step.fn not in ("const", "cast", "sub", "where"):
        return None
    if step.fn == "const":
        return (step.number, step.number) if abs(step.number) < 256 else None
    if step.fn == "cast":
        return _byte_range(steps, step.args[0])
    one, other = (_byte_range(steps, arg) for arg in step.args[-2:])
    if not (one and other):
        return None
    return (one[0] - other[1], one[1] - other[0]) if step.fn == "sub" else (min(one + other), max(one + other))


def _as_float(steps: list[Step], at: int) -> int:
    step = steps[at]
    if step.dtype == DType.BOOL:  # A condition
        return at
    if step.dtype != DType.I32:
        steps.append(Step("cast", DType.F32, (at,)))
    elif step.fn == "cast":
        return _as_float(steps, step.args[0])
    else:
        steps.append(replace(step, dtype=DType.F32, args=tuple(_as_float(steps, arg) for arg in step.args)))
    return len(steps) - 1


class Seam(NamedTuple):
    """Where a `where` turns to its other branch, as in a concatenation."""

    factor: int
    position: int
    holds_before: bool


def seams(body: Body, sizes: Sequence[int]) -> dict[int, Seam]:
    """By the position of the `where`."""
    conditions = {at: body[step.args[0]] for at, step in enumerate(body) if step.fn == "where"}
    forms, found = _affine_forms(body) if conditions else {}, {}
    for at, condition in conditions.items():
        if condition.fn not in ("lt", "le") or not all(arg in forms for arg in condition.args):
            continue
        form = _combined((1, forms[condition.args[0]]), (-1, forms[condition.args[1]]))
        offset = form[None] - (condition.fn == "le")  # The condition is now that the form is negative.
        terms = {factor: by for factor, by in form.items() if factor is not None and by and sizes[factor] > 1}
        if not terms:
            continue
        step = terms.pop(factor := max(terms, key=lambda each: abs(terms[each])))
        bounds = Index((), tuple(terms.items()), offset).bounds(sizes)
        first, last = (-(bound // step) if step > 0 else bound // -step + 1 for bound in bounds)
        if first == last:  # Wherever the other factors stand
            found[at] = Seam(factor, first, step > 0)
    return found


def between_seams(body: Body, found: Mapping[int, Seam], corner: Sequence[int]) -> Body:
    """With only the branches that it takes from these positions up to the next seams."""

    def rule(at: int, step: Step, _: list[Step]) -> Step | int:
        if seam := found.get(at):
            return step.args[1 if (corner[seam.factor] < seam.position) == seam.holds_before else 2]
        return step

    return _rewritten(body, rule) if found else body


class Prologue(NamedTuple):
    """What a body does to each element of overlapping windows, as an op that does it once to each of their image's."""

    body: Body
    sizes: tuple[int, ...]
    dtype: DType
    rest: Body  # It loads that op's result as one more operand,
    access: Access  # through this.


def prologue(body: Body, accesses: Sequence[Access], sizes: Sequence[int]) -> Prologue | None:
    """Of a convolution or a pool. Of each place and its tap, one stays at 0 while the other runs over the image."""
    for reader, at in [(step, arg) for step in body if step.combine and not step.call for arg in step.args]:
        if body[at].fn == "load" or sum(at in step.args for step in body) > 1:
            continue
        steps = prune(body, at)
        read = [index for step in steps if step.fn == "load" for index in accesses[step.number].indexes]
        windows = {index.terms for index in read if _overlaps(index, sizes)}
        if not windows or any(step.call or (step.factors and step.fn != "index") for step in steps):
            continue
        forms = _affine_forms(steps)
        results = [len(steps) - 1, *(arg for n, step in enumerate(steps) if n not in forms for arg in step.args)]
        used = [forms[each] for each in results if each in forms] + [Counter(dict(index.terms)) for index in read]
        varies = step_factors(steps, [access.factors for access in accesses])[-1]
        is_of_image = all(form[f] * other == form[g] * one for form in used for (f, one), (g, other) in windows)
        is_apart = len({factor for terms in windows for factor, _ in terms}) == 2 * len(windows)
        if not (is_of_image and is_apart and any(varies == access.factors for access in accesses)):
            continue
        lengths = [size if factor in varies else 1 for factor, size in enumerate(sizes)]
        indexes = list(Access.plain([factor if factor in varies else None for factor in range(len(sizes))]).indexes)
        for terms in windows:
            (still, _), (running, _) = sorted(terms, key=lambda term: (term[1] == 1, term[0]))
            lengths[still], lengths[running] = 1, Index((), terms).bounds(sizes)[1] + 1
            indexes[still], indexes[running] = Index((still,)), Index((running,), terms)
        dtype = body[at].dtype if reader.fn == "dot" else body[at].dtype.wide  # A product rounds its operands.
        rest = prune([*body[:at], Step("load", dtype, value=len(accesses)), *body[at + 1 :]], len(body) - 1)
        return Prologue(steps, tuple(lengths), dtype, rest, Access(tuple(indexes)))
    return None


def _overlaps(index: Index, sizes: Sequence[int]) -> bool:
    if len(index.terms) != 2 or min(by for _, by in index.terms) != 1:
        return False
    first, last = index.bounds(sizes)
    return last - first + 1 < sizes[index.terms[0][0]] * sizes[index.terms[1][0]]


def _affine_forms(body: Body) -> dict[int, Affine]:
    """Of the steps that are such functions of the positions."""
    forms: dict[int, Affine] = {}
    for at, step in enumerate(body):
        if step.dtype != DType.I64 or not all(arg in forms for arg in step.args):
            continue
        match step.fn, [forms[arg] for arg in step.args]:
            case "index", _:
                forms[at] = Counter({step.factors[0]: 1})
            case "const", _:
                forms[at] = Counter({None: int(step.scalar)})
            case "add" | "sub", [one, other]:
                forms[at] = _combined((1, one), (1 if step.fn == "add" else -1, other))
            case "mul", [one, other] if {None} in (set(one), set(other)):
                forms[at] = _combined((one[None], other) if set(one) == {None} else (other[None], one))
    return forms


def _combined(*parts: tuple[int, Affine]) -> Affine:
    total: Affine = Counter()
    for times, form in parts:
        total.update({key: times * coefficient for key, coefficient in form.items()})
    return total


def _rewritten(body: Body, rule: Rule) -> Body:
    steps: list[Step] = []
    moved: list[int] = []
    for at, step in enumerate(body):
        args = tuple(moved[arg] for arg in step.args)
        new = rule(at, step if args == step.args else replace(step, args=args), steps)
        moved.append(len(steps) if isinstance(new, Step) else new)
        if isinstance(new, Step):
            steps.append(new)
    return body if tuple(steps) == body else prune(steps, moved[-1])
