"""Where a body needs data in another order than the stored one. Vector lanes run along a tensor's last dimension."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dojort.kernel.access import Access
from dojort.kernel.body import Body, step_factors
from dojort.kernel.work import Factors, Work

Turned = tuple[tuple[Factors, int], ...]  # What is transposed: so many bytes per point of these factors


@dataclass(frozen=True)
class Transposes:
    vector: Turned  # Operands that run along the result's lanes, but are not stored along them
    matmuls: tuple[tuple[Turned, Turned], ...]  # With the right operand held in a systolic array, and with the left


def transposes_of(
    body: Body,
    work: Work,
    accesses: Sequence[Access],
    operands: Sequence[frozenset[int]],
    rank: int,
    sizes: Sequence[int],
) -> Transposes:
    """`operands` holds the factors that each varies with, and `rank` is the result's.

    A systolic array takes the streamed operand along the depth, and both the held one and the result along its columns.
    """
    if body[-1].call:  # Its declared cost is taken to include them.
        return Transposes((), (((), ()),) * len(work.matmuls))
    varies = step_factors(body, operands)
    result_lanes = frozenset([factor for factor in range(rank) if sizes[factor] > 1][-1:])

    def turned(position: int, wanted: Factors | frozenset[int]) -> Turned:
        """An intermediate takes the order of its largest argument. One that a reduction made takes any order."""
        step = body[position]
        if step.fn != "load":
            is_free = step.combine or not step.args
            return () if is_free else turned(max(step.args, key=lambda arg: len(varies[arg])), wanted)
        lanes = _lanes(accesses[step.number], sizes)
        is_needed = lanes and lanes.isdisjoint(wanted) and any(sizes[f] > 1 for f in varies[position] & set(wanted))
        return ((tuple(varies[position]), step.dtype.bytes),) if is_needed else ()

    matmuls = []
    dots = [step for step in body if step.fn == "dot"]
    for dot, matmul in zip(dots, work.matmuls):
        made = (*matmul.batch, *matmul.rows, *matmul.columns)
        ways = []
        for (streamed, held), columns in [(dot.args, matmul.columns), (dot.args[::-1], matmul.rows)]:
            is_across = dot is dots[-1] and result_lanes & set(made) - set(columns)
            result = ((made, dot.dtype.bytes),) if is_across else ()
            ways.append((*turned(streamed, matmul.depth), *turned(held, columns), *result))
        matmuls.append((ways[0], ways[1]))
    loads = [] if dots else [position for position, step in enumerate(body) if step.fn == "load"]
    # A reduction along the lanes combines them where they are.
    reduced = frozenset(factor for step in body if step.combine for factor in step.factors)
    along = [position for position in loads if varies[position] & result_lanes]
    return Transposes(tuple(each for at in along for each in turned(at, result_lanes | reduced)), tuple(matmuls))


def _lanes(access: Access, sizes: Sequence[int]) -> frozenset[int]:
    """The factors that move along the last dimension in which anything moves."""
    for index in sorted(access.indexes, key=lambda index: -max(index.dims)):
        if moving := frozenset(factor for factor, _ in index.terms if sizes[factor] > 1):
            return moving
    return frozenset()
