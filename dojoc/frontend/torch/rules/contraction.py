"""Matrix products. Batch dimensions stay apart, so that each can be sharded."""

from __future__ import annotations

from collections.abc import Sequence

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojort.dtypes import DType, Scalar
from dojort.errors import ModelError


@rule("mm", "bmm", "mv", "dot", "vdot", "matmul")
def matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(call.tensor(a), call.tensor(b))


@rule("_int_mm")
def integer_matmul(_: Call, a: Tensor, b: Tensor) -> Tensor:
    return ops.matmul(ops.cast(a, DType.I32), ops.cast(b, DType.I32))


@rule("addmm", "baddbmm", "addmv")
def add_product(call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    product = matmul(call, a, b)
    product = product if alpha == 1 else product * alpha
    if beta == 0:  # The bias may then hold anything, even NaN.
        return product
    return product + call.tensor(bias if beta == 1 else bias * beta)


@rule("linear")
def linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, columns = range(x.rank - 1), ["n"] * (weight.rank - 1)
    product = ops.einsum([(call.tensor(x), [*rows, "k"]), (call.tensor(weight), [*columns, "k"])], [*rows, *columns])
    return product if bias is None else product + call.tensor(bias)


@rule("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_matmul(
    call: Call, a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None = None, _dtype: object = None
) -> Tensor:
    """`ends` cuts the rows of a matrix `a`, the columns of a matrix `b` or, if both are matrices, their sum."""
    a, b = call.tensor(a), call.tensor(b)
    if bias is not None:
        raise ModelError("a grouped product takes no bias; add it to the result")
    if ends is None:
        return ops.matmul(a, b)
    if a.rank == 3:
        return ops.transpose(ops.grouped_matmul(ops.transpose(b, [1, 0]), ops.transpose(a, [0, 2, 1]), ends), [1, 0])
    return ops.grouped_matmul(a, b, ends) if b.rank == 3 else ops.grouped_outer(ops.transpose(a, [1, 0]), b, ends)


@rule("transformers.grouped_mm_fallback_backward")
def grouped_matmul_backward(_: Call, x: Tensor, matrices: Tensor, ends: Tensor, cotangent: Tensor) -> Results:
    return [
        lambda: ops.grouped_matmul(cotangent, ops.transpose(matrices, [0, 2, 1]), ends),
        lambda: ops.grouped_outer(x, cotangent, ends),
    ]


@rule("einsum", "dojoc.einsum")
def einsum(call: Call, equation: str, operands: Sequence[Tensor], *, path: Sequence[int] | None = None) -> Tensor:
    return ops.contract(equation, [call.tensor(x) for x in operands])


@rule("_trilinear")
def trilinear(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    a_lacks: Sequence[int],
    b_lacks: Sequence[int],
    c_lacks: Sequence[int],
    summed: Sequence[int],
    _unrolled: int,
) -> Tensor:
    axes = range(a.rank + len(a_lacks))
    operands = [(x, [d for d in axes if d not in lacks]) for x, lacks in ((a, a_lacks), (b, b_lacks), (c, c_lacks))]
    return ops.einsum(operands, [axis for axis in axes if axis not in summed])
