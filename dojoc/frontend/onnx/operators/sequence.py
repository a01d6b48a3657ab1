"""Sequences and optionals, whose structure is resolved when compiling."""

from __future__ import annotations

from dojoc.frontend.onnx.operators.shape import pieces, stack, unstack
from dojoc.frontend.onnx.registry import Item, Node, Subgraph, operator
from dojoc.frontend.onnx.static import MAX_STEPS, integer, ints
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_limit
from dojort.dtypes import DType
from dojort.errors import ModelError


def _position(sequence: list[Tensor], position: Tensor | None, spare: int = 0) -> int:
    """The last place by default. `spare` counts the places beyond the last element."""
    at = len(sequence) - 1 + spare if position is None else integer(position)
    if not -len(sequence) <= at < len(sequence) + spare:
        raise ModelError(f"position {at} is out of range for a sequence of {len(sequence)}")
    return at + len(sequence) if at < 0 else at


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*parts: Tensor) -> list[Tensor]:
    return list(parts)


@operator("SequenceLength")
def sequence_length(node: Node, sequence: list[Tensor]) -> Tensor:
    return node.builder.constant(len(sequence), DType.I64)


@operator("SequenceAt", note="Constant position")
def sequence_at(sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[_position(sequence, position)]


@operator("SequenceInsert", note="Constant position")
def sequence_insert(sequence: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    at = _position(sequence, position, spare=1)
    return [*sequence[:at], x, *sequence[at:]]


@operator("SequenceErase", note="Constant position")
def sequence_erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    at = _position(sequence, position)
    return [*sequence[:at], *sequence[at + 1 :]]


@operator("SequenceMap")
def sequence_map(first: list[Tensor], *others: Item, body: Subgraph) -> tuple[list[Tensor], ...]:
    inputs = [[x, *(o[at] if isinstance(o, list) else o for o in others)] for at, x in enumerate(first)]
    steps = [body.run(each, len(first)) for each in inputs]
    return tuple([step[output] for step in steps] for output in range(body.outputs))


@operator("SplitToSequence", note="Constant lengths")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None and not keepdims:
        return unstack(x, axis)
    if split is not None and split.rank:
        return pieces(x, axis, ints(split))
    total, each = x.shape[x.axis(axis)], 1 if split is None else integer(split)
    check_limit(total // each, MAX_STEPS, "parts")
    return pieces(x, axis, [min(each, total - start) for start in range(0, total, each)])


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    if not sequence:
        raise ModelError("the sequence is empty")
    return stack(sequence, axis) if new_axis else ops.concat(sequence, axis)


@operator("Optional")
def optional(x: Item = None, *, type: object = None) -> Item:
    return x


@operator("OptionalHasElement")
def optional_has_element(node: Node, x: Item = None) -> Tensor:
    return node.builder.constant(x is not None)


@operator("OptionalGetElement")
def optional_get_element(x: Item) -> Item:
    if x is None:
        raise ModelError("the optional is empty")
    return x
