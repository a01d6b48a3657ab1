"""The backward walk over one op's steps.

Values and gradients of steps are tensors that broadcast against the op's factors.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from dojoc.ir.autodiff.adjoint import adjoint
from dojoc.ir.autodiff.derivatives import DERIVATIVES, NOT_DIFFERENTIABLE, Call
from dojoc.ir.autodiff.summand import Read, Summand, extent, lay_out, substitute
from dojoc.ir.builder import Builder, Tensor, broadcast_access
from dojoc.ir.graph import Op, Value
from dojoc.ir.ops import apply, broadcast_to, cast, cumsum, flip, full, iota, where
from dojoc.ir.ops.custom import call_gradient
from dojort.dtypes import DType
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index
from dojort.kernel.body import FIRST_WINS, Step
from dojort.kernel.evaluate import Frame, evaluate


def active_steps(op: Op, active: Collection[Value]) -> list[bool]:
    """Which steps pass a gradient on to a value in `active`."""
    found: list[bool] = []
    for step in op.body:
        if step.fn == "load":
            found.append(op.operands[step.number].value in active)
        else:
            found.append(step.dtype.is_float and step.fn not in NOT_DIFFERENTIABLE and any(found[a] for a in step.args))
    return found


def operand_gradients(op: Op, active: Sequence[bool], cotangent: Tensor) -> Iterator[tuple[Value, Tensor]]:
    """A gradient for each use of an active operand."""
    walk = _Walk(op, cotangent.builder)
    last = len(op.body) - 1
    whole = Summand(
        extent(frozenset(range(op.rank)), op.sizes),
        ((cast(cotangent, op.body[last].dtype), broadcast_access(cotangent.shape, op.rank)),),
    )
    loads = [(last, whole)] if op.body[last].fn == "load" else []
    if _is_concatenation(op):
        loads = [(at, whole) for at, step in enumerate(op.body) if step.fn == "load" and active[at]]
    gradients: dict[int, Tensor] = {}
    for position in () if loads else range(last, -1, -1):
        if position != last and position not in gradients:
            continue
        incoming = whole if position == last else Summand.of(gradients[position], walk.extent(position))
        for slot, arg in enumerate(op.body[position].args):
            if not active[arg]:
                continue
            summand = walk.pull_back(position, slot, incoming)
            if op.body[arg].fn == "load":
                loads.append((arg, summand))
            else:
                gradient = cast(summand.reduced_to(op.step_factors[arg]), op.body[arg].dtype)
                gradients[arg] = gradients[arg] + gradient if arg in gradients else gradient
    for position, summand in loads:
        operand = op.operands[op.body[position].number]
        yield operand.value, adjoint(summand, operand.access, operand.value.shape, walk.operand)


def _is_concatenation(op: Op) -> bool:
    """Whether the body only picks, by position along one factor, the one operand that is within its bounds there.

    Each operand's gradient is then a slice of the result's, with no mask.
    """
    along = {step.factors[0] for step in op.body if step.fn == "index"}
    picks = all(
        step.fn in ("load", "where") if step.dtype.is_float else step.fn in ("index", "const", "lt") for step in op.body
    )
    if not picks or len(along) != 1 or sum(step.fn == "load" for step in op.body) != len(op.operands):
        return False
    (factor,) = along
    frame = Frame.whole(extent(frozenset(along), op.sizes))
    chosen = evaluate(op.body, [np.asarray(number) for number in range(len(op.operands))], frame)
    for number, operand in enumerate(op.operands):
        inside = np.ones((), bool)
        for index in operand.access.indexes:
            if [f for f, _ in index.terms] == [factor]:
                at = index.offset + index.terms[0][1] * frame.positions[factor]
                inside = inside & (at >= 0) & (at < index.length(operand.value.shape))
        if (inside & (chosen != number)).any():
            return False
    return True


class _Walk:
    def __init__(self, op: Op, builder: Builder) -> None:
        self.op, self.builder = op, builder
        self._values: dict[int, Tensor] = {}

    def extent(self, position: int) -> tuple[int, ...]:
        return extent(self.op.step_factors[position], self.op.sizes)

    def operand(self, number: int) -> Tensor:
        op = self.op
        operand = op.operands[number]
        if not operand.access.lookups:
            return lay_out((Tensor(self.builder, operand.value), operand.access), op.sizes)
        reads = [self._read(self.operand(source)) for source in operand.access.lookups]
        slots = {source: slot for slot, source in enumerate(operand.access.lookups)}
        indexes = (i if i.lookup is None else replace(i, lookup=slots[i.lookup]) for i in operand.access.indexes)
        reads.append((Tensor(self.builder, operand.value), Access(tuple(indexes), operand.access.fill)))
        load = Step("load", operand.value.dtype, value=len(reads) - 1)
        return self.builder.emit(extent(op.operand_factors[number], op.sizes), load.dtype, reads, [load])

    def value(self, position: int) -> Tensor:
        """The op's result for its last step; any other is computed again."""
        if position not in self._values:
            self._values[position] = cast(self._compute(position), self.op.body[position].dtype)
        return self._values[position]

    def _compute(self, position: int) -> Tensor:
        op, step = self.op, self.op.body[position]
        if step.fn == "load":
            return self.operand(step.number)
        if step.fn == "const":
            return full(self.builder, (), step.scalar, step.dtype)
        if position == len(op.body) - 1:
            result = Tensor(self.builder, op.result)
            return lay_out((result, broadcast_access(result.shape, op.rank)), op.sizes)
        return self._run(step, self.extent(position), [self.value(arg) for arg in step.args])

    def _run(self, step: Step, shape: tuple[int, ...], args: Sequence[Tensor]) -> Tensor:
        """`step` as an op of its own, on other arguments."""
        rank = len(shape)
        moved = {factor: rank + at for at, factor in enumerate(step.factors)} if step.combine else {}
        renaming = {old: Index((), ((new, 1),)) for old, new in moved.items()}
        reads = [(x, substitute(self._read(x)[1], renaming)) for x in args]
        body = [Step("load", x.dtype, value=at) for at, x in enumerate(args)]
        body.append(replace(step, args=tuple(range(len(args))), factors=tuple(moved.get(f, f) for f in step.factors)))
        return self.builder.emit(shape, step.dtype, reads, body, [self.op.sizes[factor] for factor in moved])

    def _read(self, x: Tensor) -> Read:
        return x, broadcast_access(x.shape, len(self.op.sizes))

    def _read_step(self, position: int, dtype: DType) -> Read:
        """A load keeps its own access, so that a window is never laid out."""
        step = self.op.body[position]
        if step.fn == "load" and not (operand := self.op.operands[step.number]).access.lookups:
            return cast(Tensor(self.builder, operand.value), dtype), operand.access
        return self._read(cast(self.value(position), dtype))

    def pull_back(self, position: int, slot: int, incoming: Summand) -> Summand:
        """What each point contributes to the gradient of the step's argument number `slot`."""
        op, step = self.op, self.op.body[position]
        sizes = tuple(op.sizes[f] if f in step.factors else size for f, size in enumerate(incoming.sizes))
        (read,) = incoming.reads
        if call := step.call:
            reads = [self._read_step(arg, op.body[arg].dtype) for arg in step.args]
            sizes = extent(frozenset(call.factors(call.inputs[slot])), op.sizes)
            return Summand(sizes, (call_gradient(op, slot, reads, read),))
        if step.fn == "dot":
            other = self._read_step(step.args[1 - slot], step.dtype)
            asked = op.useful * prod(op.sizes[f] for f in op.step_factors[position].union(step.factors))
            return Summand(sizes, (read, other), multiply_adds=asked)
        if step.fn == "reduce_add":
            return Summand(sizes, (read,))
        if step.fn.startswith("reduce") and step.value == FIRST_WINS:
            return self._to_first(position, read, sizes)
        g = lay_out(read, op.sizes)
        if step.fn == "cumsum":
            (axis,) = step.factors
            return Summand.of(flip(cumsum(flip(broadcast_to(g, sizes), axis), axis), axis), sizes)
        if step.combine:
            if step.fn.startswith("scatter"):
                sizes = tuple(1 if factor == step.number else size for factor, size in enumerate(sizes))
            return Summand.of(self._to_combined(position, g), sizes)
        if step.fn not in DERIVATIVES:
            raise ModelError(f"cannot differentiate {op.label}: {step.fn} has no derivative")
        rule = DERIVATIVES[step.fn][slot]
        assert rule is not None
        return Summand.of(rule(g, Call(op.body, position, self.value)), sizes)

    def _to_first(self, position: int, cotangent: Read, sizes: tuple[int, ...]) -> Summand:
        """Pooling. Only the winning tap's number is kept, so the windows' gradients are never laid out."""
        step = self.op.body[position]
        taps = full(self.builder, (), 0, DType.I32)
        for factor in step.factors:
            along = iota(self.builder, extent(frozenset({factor}), sizes), factor)
            taps = taps * sizes[factor] + cast(along, DType.I32)
        candidates = where(apply("eq", self.value(step.args[0]), self.value(position)), taps, DType.I32.highest)
        first = self._run(Step("reduce_min", DType.I32, factors=step.factors), self.extent(position), [candidates])
        reads = (cotangent, self._read(first), self._read(taps))
        return Summand(sizes, reads, lambda g, winner, tap: where(apply("eq", winner, tap), g, 0))

    def _to_combined(self, position: int, g: Tensor) -> Tensor:
        """The gradient of what a reduction or a scatter combined."""
        step = self.op.body[position]
        kind = step.fn.partition("_")[0]

        def combined(combine: str, x: Tensor) -> Tensor:
            again = replace(step, fn=f"{kind}_{combine}", value=step.value if kind == "scatter" else None)
            return self._run(again, self.extent(position), [*map(self.value, step.args[:-1]), x])

        def spread(x: Tensor) -> Tensor:
            return self._from_bins(step, x) if kind == "scatter" else x

        if step.combine == "add":
            return spread(g)
        x = self.value(step.args[-1])
        if step.combine == "mul":
            is_zero = apply("eq", x, 0)
            own, divisor = cast(is_zero, step.dtype), where(is_zero, 1, x)
            other_zeros = spread(combined("add", own)) - own
            return where(other_zeros > 0, 0, spread(g * combined("mul", divisor)) / divisor)
        ties = apply("eq", x, spread(self.value(position)))
        return where(ties, spread(g / combined("add", cast(ties, step.dtype))), 0)

    def _from_bins(self, scatter: Step, binned: Tensor) -> Tensor:
        """For each update, its bin's element of `binned`, or zero if it names no bin."""
        sizes, axis = self.op.sizes, scatter.number
        target = self.value(scatter.args[0])
        named = (target >= 0) & (target < sizes[axis])
        factors = self._read(binned)[1].factors
        binned = broadcast_to(binned, extent(factors | {axis}, sizes))
        indexes = list(self._read(binned)[1].indexes)
        indexes[axis] = Index((axis,), lookup=0)
        reads = [self._read(where(named, target, 0)), (binned, Access(tuple(indexes)))]
        shape = extent((factors - {axis}) | reads[0][1].factors, sizes)
        return where(named, self.builder.emit(shape, binned.dtype, reads, [Step("load", binned.dtype, value=1)]), 0)
