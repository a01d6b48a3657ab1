"""Rewrites a body into one with the same values, which NumPy evaluates in fewer passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from dojort.dtypes import DType
from dojort.kernel.body import Body, Step, prune

# From a step, and the new steps that its `args` count in, to which it may add: what replaces it, or one of those
Rule = Callable[[Step, list[Step]], Step | int]


def with_fewer_passes(body: Body) -> Body:
    """Two constant bounds become a `clip`. A product of bytes takes floats, and its largest term as its `value`."""

    def is_bound(step: Step, fn: str, steps: list[Step]) -> bool:
        return step.fn == fn and step.dtype.is_float and steps[step.args[1]].fn == "const"

    def rule(step: Step, steps: list[Step]) -> Step:
        if step.fn == "dot" and step.dtype == DType.I32:
            left, right = (_byte_range(steps, arg) for arg in step.args)
            if left and right and (largest := max(map(abs, left)) * max(map(abs, right))) <= 2**16:
                return replace(step, args=tuple(_as_float(steps, arg) for arg in step.args), value=largest)
        if is_bound(step, "min", steps) and is_bound(lower := steps[step.args[0]], "max", steps):
            return Step("clip", step.dtype, (*lower.args, step.args[1]))
        return step

    return _rewritten(body, rule) if any(step.fn in ("dot", "min") for step in body) else body


def _byte_range(steps: Sequence[Step], at: int) -> tuple[int, int] | None:
    """The least and the greatest value of a byte, less any zero point."""
    step = steps[at]
    if step.dtype in (DType.I8, DType.U8):
        return int(step.dtype.lowest), int(step.dtype.highest)
    if step.dtype != DType.I32 or step.fn not in ("const", "cast", "sub"):
        return None
    if step.fn == "const":
        return (step.number, step.number) if abs(step.number) < 256 else None
    first, last = _byte_range(steps, step.args[0]), _byte_range(steps, step.args[-1])
    return first if step.fn == "cast" else first and last and (first[0] - last[1], first[1] - last[0])


def _as_float(steps: list[Step], at: int) -> int:
    step = steps[at]
    if step.dtype != DType.I32:
        steps.append(Step("cast", DType.F32, (at,)))
    elif step.fn == "cast":
        return _as_float(steps, step.args[0])
    else:
        steps.append(replace(step, dtype=DType.F32, args=tuple(_as_float(steps, arg) for arg in step.args)))
    return len(steps) - 1


def seams(body: Body) -> set[tuple[int, int]]:
    """Each factor and position at which the body turns to another branch, as a concatenation does."""
    found = (_seam(body, step.args[0]) for step in body if step.fn == "where")
    return {seam[:2] for seam in found if seam}


def between_seams(body: Body, corner: Sequence[int]) -> Body:
    """With only the branches that it takes from these positions up to the next seams."""

    def rule(step: Step, steps: list[Step]) -> Step | int:
        if step.fn == "where" and (seam := _seam(steps, step.args[0])):
            factor, position, holds_before = seam
            return step.args[1 if (corner[factor] < position) == holds_before else 2]
        return step

    return _rewritten(body, rule)


def _seam(steps: Sequence[Step], condition: int) -> tuple[int, int, bool] | None:
    step = steps[condition]
    match [step.fn, *(steps[arg] for arg in step.args)]:
        case ["lt" | "le", Step("index", factors=(factor,)), Step("const", value=int(bound))]:
            return factor, bound + (step.fn == "le"), True
        case ["lt" | "le", Step("const", value=int(bound)), Step("index", factors=(factor,))]:
            return factor, bound + (step.fn == "lt"), False
    return None


def _rewritten(body: Body, rule: Rule) -> Body:
    steps: list[Step] = []
    moved: list[int] = []
    for step in body:
        args = tuple(moved[arg] for arg in step.args)
        new = rule(step if args == step.args else replace(step, args=args), steps)
        moved.append(len(steps) if isinstance(new, Step) else new)
        if isinstance(new, Step):
            steps.append(new)
    return body if tuple(steps) == body else prune(steps, moved[-1])
