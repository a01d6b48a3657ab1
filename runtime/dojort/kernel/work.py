"""What a body asks of a core, apart from any tile size or machine. Cost models start from this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log2

from dojort.dtypes import DType
from dojort.kernel.body import Body, Step, step_factors
from dojort.kernel.call import Call
from dojort.kernel.scalar import FUNCTIONS, OCP_FORMATS

Factors = tuple[int, ...]


@dataclass(frozen=True)
class Matmul:
    """A dot, as a batch of (rows x depth) by (depth x columns) products."""

    batch: Factors
    rows: Factors
    columns: Factors
    depth: Factors
    dtype: DType
    stored_bytes: int  # Per operand element, as it lies in SRAM


@dataclass(frozen=True)
class Work:
    matmuls: tuple[Matmul, ...]
    vector: dict[Factors, float]  # 32-bit vector instructions per point of these factors
    loads: dict[Factors, int]  # Bytes that the vector unit reads per point
    kept: tuple[Factors, ...]  # Intermediates that must be held whole, since a reduction lies between their uses


def work_of(body: Body, operands: Sequence[frozenset[int]], sizes: Sequence[int]) -> Work:
    varies = step_factors(body, operands)
    if call := body[-1].call:
        return _work_of_call(call, body, varies)
    matmuls, kept = [], []
    vector: dict[Factors, float] = {}
    loads: dict[Factors, int] = {}
    free = _widenings_for_dots(body)
    issuing = [step for at, step in enumerate(body) if step.fn != "dot" and at not in free and _issues(step, sizes)]
    vector_args = {arg for step in issuing for arg in step.args}
    for position, step in enumerate(body):
        points = _sorted(frozenset(step.factors).union(*(varies[arg] for arg in step.args)))
        if step.fn == "dot":
            left, right = (varies[arg].difference(step.factors) for arg in step.args)
            batch, rows, columns = map(_sorted, (left & right, left - right, right - left))
            dtype = _multiplied_by(body, step)
            stored = 1 if dtype is DType.I8 else max(_stored(body, arg).bytes for arg in step.args)
            matmuls.append(Matmul(batch, rows, columns, step.factors, dtype, stored))
        elif step.fn == "load":
            if position in vector_args or position == len(body) - 1:
                points = _sorted(varies[position])
                loads[points] = loads.get(points, 0) + step.dtype.bytes
        elif position not in free and (issues := _issues(step, sizes)):
            vector[points] = vector.get(points, 0) + issues * max(step.dtype.bytes // 4, 1)
        feeds_reduction = any(later.combine for later in body[position + 1 :]) if step.combine else False
        if step.fn in ("cumsum", "argsort") or (step.fn == "dot" and feeds_reduction):
            kept.append(_sorted(varies[position]))
    return Work(tuple(matmuls), vector, loads, tuple(kept))


def _work_of_call(call: Call, body: Body, varies: Sequence[frozenset[int]]) -> Work:
    """The cost that the user declared, and one reading of each operand. Matmuls multiply the narrowest operands."""
    vector: dict[Factors, float] = {}
    loads: dict[Factors, int] = {}
    for term, count in call.cost:
        if "->" not in term:
            points = _sorted(frozenset(call.factors(term)))
            vector[points] = vector.get(points, 0) + count * max(body[-1].dtype.bytes // 4, 1)
    for arg in body[-1].args:
        loads[_sorted(varies[arg])] = loads.get(_sorted(varies[arg]), 0) + body[arg].dtype.bytes
    dtype = multiplied_type(body)
    matmuls = []
    for left, right, made in call.matmuls:
        batch, rows, columns, depth = map(_sorted, (left & right & made, left - right, right - left, left - made))
        matmuls.append(Matmul(batch, rows, columns, depth, dtype, dtype.bytes))
    kept = tuple(_sorted(made) for _, _, made in call.matmuls if not made <= varies[-1])
    return Work(tuple(matmuls), vector, loads, kept)


def multiplied_type(body: Body) -> DType:
    """The type of its first matmul's operands, or float32 if it has none."""
    if (call := body[-1].call) and call.matmuls:
        return min((body[arg].dtype for arg in body[-1].args), key=lambda dtype: (not dtype.is_float, dtype.bytes))
    return next((_multiplied_by(body, step) for step in body if step.fn == "dot"), DType.F32)


def _multiplied_by(body: Body, dot: Step) -> DType:
    """Bytes of either sign count as int8, and both of OCP's 8-bit floats as E4M3."""
    if all(body[arg].fn.removeprefix("decode_") in OCP_FORMATS for arg in dot.args):
        return DType.F8_E4M3
    is_bytes = dot.dtype.is_integer and all(_holds_bytes(body, arg) for arg in dot.args)
    return DType.I8 if is_bytes else body[dot.args[0]].dtype


def _holds_bytes(body: Body, position: int, is_centred: bool = False) -> bool:
    """Perhaps widened, padded or less a zero point.

    Hardware multiplies the bytes themselves and corrects by sums of rows and columns, which cost what subtracting does.
    """
    step = body[position]
    if step.fn == "const":
        return -128 <= step.scalar <= 255
    if not step.dtype.is_integer or step.dtype.bytes == 1:
        return step.dtype.is_integer
    if step.fn == "sub" and not is_centred:
        return all(_holds_bytes(body, arg, True) for arg in step.args)
    return step.fn in ("cast", "where") and all(_holds_bytes(body, arg, is_centred) for arg in step.args[-2:])


def _widenings_for_dots(body: Body) -> set[int]:
    """The casts that only say how wide the sums of a product of bytes are."""
    dots = [step for step in body if step.fn == "dot" and _multiplied_by(body, step) is DType.I8]
    casts = {arg for dot in dots for arg in dot.args if body[arg].fn == "cast" and body[arg].dtype.bytes > 1}
    return casts and casts.difference(*(step.args for step in body if step not in dots))


def _issues(step: Step, sizes: Sequence[int]) -> int:
    if step.fn in FUNCTIONS:
        return FUNCTIONS[step.fn].issues
    if step.fn == "argsort":  # The stages of a bitonic network, each a comparison and a selection
        levels = ceil(log2(sizes[step.factors[0]]))
        return levels * (levels + 1)
    return 0 if step.fn == "const" else 4 if step.fn.startswith(("scatter", "cumsum")) else 1


def _stored(body: Body, position: int) -> DType:
    """Looks through conversions that cost nothing."""
    step = body[position]
    is_free = step.fn in FUNCTIONS and not FUNCTIONS[step.fn].issues
    return _stored(body, step.args[0]) if is_free else step.dtype


def _sorted(factors: frozenset[int]) -> Factors:
    return tuple(sorted(factors))
