"""The backward walk over a builder's ops."""

from __future__ import annotations

from collections.abc import Sequence

from dojoc.ir.autodiff.steps import active_steps, operand_gradients
from dojoc.ir.builder import Tensor
from dojoc.ir.graph import Op, Value
from dojoc.ir.ops import cast
from dojort.errors import ModelError


def vjp(outputs: Sequence[Tensor], cotangents: Sequence[Tensor], wrt: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of `sum(output * cotangent)` by each of `wrt`, or None where no gradient reaches it.

    As in `torch.autograd.grad`, `wrt` may hold intermediate results, and each gets its total derivative. To treat
    tensors as independent although one is computed from another, or is given twice, build the outputs from their
    `detach`ed copies and differentiate by those.
    """
    if not outputs or not wrt:
        return [None] * len(wrt)
    builder = outputs[0].builder
    active = {x.value for x in wrt if x.dtype.is_float}
    path = []
    for op in _ancestors(outputs, since=min(builder.serial(x.value) for x in wrt)):
        steps = active_steps(op, active)
        if steps[-1] and op.result.dtype.is_float:
            active.add(op.result)
            path.append((op, steps))

    gradients = Gradients()
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if output.shape != cotangent.shape:
            raise ModelError(f"a gradient of shape {cotangent.shape} was given for a result of shape {output.shape}")
        if output.value in active:
            gradients.add(output.value, cotangent)
    for op, steps in reversed(path):
        if op.result in gradients.found:
            gradients.pull_back(op, steps)
    return [gradients.found.get(x.value) for x in wrt]


class Gradients:
    """The sum so far of each value's gradient."""

    def __init__(self) -> None:
        self.found: dict[Value, Tensor] = {}

    def add(self, value: Value, gradient: Tensor) -> None:
        gradient = cast(gradient, value.dtype)
        self.found[value] = self.found[value] + gradient if value in self.found else gradient

    def pull_back(self, op: Op, active: Sequence[bool]) -> None:
        cotangent = self.found[op.result]
        with cotangent.builder.layer(*op.layers):
            for value, gradient in operand_gradients(op, active, cotangent):
                self.add(value, gradient)


def _ancestors(outputs: Sequence[Tensor], since: int) -> list[Op]:
    """The ops behind `outputs` in the order built, ignoring those too early to depend on value number `since`."""
    builder = outputs[0].builder
    found: dict[Value, Op] = {}
    pending = [output.value for output in outputs]
    while pending:
        value = pending.pop()
        op = builder.producer(value)
        if op is not None and value not in found and builder.serial(value) > since:
            found[value] = op
            pending += [operand.value for operand in op.operands]
    return sorted(found.values(), key=lambda op: builder.serial(op.result))
