"""Stores and moves the operands of dots as 8-bit floats, each with a bias that follows from its largest magnitude.

It runs after fusion and `to_bf16`. A factor that a dot's own body computes is never stored, and stays bfloat16.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from dojoc.analysis.roles import is_training_step
from dojoc.ir.builder import broadcast_access
from dojoc.ir.graph import Constant, Graph, Op, Operand, Value
from dojoc.ir.interpret import run_op
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.sweeps import links_of, with_links_as_ops
from dojoc.passes.caches import cached_values
from dojoc.passes.rewrite import with_live_ops
from dojort.dtypes import Array, DType, convert
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Body, Step, prune

_SCALAR = Access(())


@dataclass(frozen=True)
class _Encoded:
    codes: Value
    bias: Value
    fmt: str


def to_cfp8(graph: Graph) -> Graph:
    return _encoded(graph, "1_4_3", "1_5_2")


def to_fp8(graph: Graph) -> Graph:
    """A cache is left to `--cache-format`: one scale for all of it would have to be found again for every token."""
    return _encoded(graph, "e4m3", "e5m2", cached_values(with_links_as_ops(graph)))


def _encoded(graph: Graph, forward_format: str, gradient_format: str, spared: Set[Value] = frozenset()) -> Graph:
    """Gradients span more orders of magnitude than weights and activations, so they give up a bit of the mantissa."""
    encoder = _Encoder(graph, forward_format, gradient_format)
    for op in graph.ops:
        is_encoded = op.has_dot and spared.isdisjoint(operand.value for operand in op.operands)
        rewritten = _multiplying_codes(op, encoder) if is_encoded else op
        encoder.ops.append(rewritten)
    for link in links_of(graph).values():
        is_entry = link.is_inside and link.reverse is None
        if link.value in encoder.encoded and (is_entry or not encoder.encoded.keys().isdisjoint(link.sources)):
            raise NotALoopError("one tensor would be encoded more than once")
    return with_live_ops(replace(graph, constants=tuple(encoder.constants.values())), encoder.ops)


class _Encoder:
    """Encodes each value once, just before the first dot that reads it."""

    def __init__(self, graph: Graph, forward_format: str, gradient_format: str) -> None:
        self._forward_format, self._gradient_format = forward_format, gradient_format
        self.ops: list[Op] = []
        self.constants = {constant.value: constant for constant in graph.constants}
        flow = with_links_as_ops(graph)
        self._gradients = _after_the_loss(flow) if is_training_step(flow) else set()
        self.encoded: dict[Value, _Encoded] = {}

    def encode(self, value: Value, layers: tuple[str, ...]) -> _Encoded:
        if value not in self.encoded:
            fmt = self._gradient_format if value in self._gradients else self._forward_format
            maximum, bias, codes = _encoding_ops(value, fmt, layers)
            if value in self.constants:
                folded = _fold(self.constants[value], maximum, bias, codes)
                self.constants.update((constant.value, constant) for constant in folded)
            else:
                self.ops += [maximum, bias, codes]
            self.encoded[value] = _Encoded(codes.result, bias.result, fmt)
        return self.encoded[value]

    def without_fill(self, operand: Operand, op: Op) -> Operand:
        """Only zero has the same code at every bias, so any other padding is stored and encoded with the rest."""
        value, access = operand.value, operand.access
        if access.fill == 0 or not access.overhangs(value.shape, op.sizes):
            return Operand(value, Access(access.indexes))
        shape, padding, reading = [], [], []
        for dim, index in enumerate(access.indexes):
            first, last = (0, index.length(value.shape) - 1) if index.lookup is not None else index.bounds(op.sizes)
            shape.append(last + 1 - first)
            padding.append(Index(index.dims, ((dim, 1),) if last > first else (), first))
            reading.append(replace(index, dims=(dim,), offset=index.offset - first))
        padded = Value(f"{value.name}#padded{len(self.ops)}", tuple(shape), value.dtype)
        source = Operand(value, Access(tuple(padding), access.fill))
        self.ops.append(Op(padded, padded.shape, (source,), (Step("load", value.dtype, value=0),), op.layers))
        return Operand(padded, Access(tuple(reading)))


def _after_the_loss(graph: Graph) -> set[Value]:
    """The results that the loss does not depend on, which are those of the backward pass."""
    return graph.producers.keys() - graph.ancestors(graph.outputs.values())


def _encoding_ops(value: Value, fmt: str, layers: tuple[str, ...]) -> tuple[Op, Op, Op]:
    dtype = value.dtype
    maximum = Value(f"{value.name}#maximum", (), dtype)
    bias = Value(f"{value.name}#bias", (), DType.U8)
    codes = Value(f"{value.name}#{fmt}", value.shape, DType.U8)
    whole, load = Operand(value, broadcast_access(value.shape, len(value.shape))), Step("load", dtype, value=0)
    largest = [load, Step("abs", dtype, (0,))]
    if value.shape:
        largest.append(Step("reduce_max", dtype, (1,), factors=tuple(range(len(value.shape)))))
    encoded = (
        load,
        Step("load", DType.U8, value=1),
        Step("cast", dtype, (1,)),
        Step(f"encode_{fmt}", DType.U8, (0, 2)),
    )
    return (
        Op(maximum, value.shape, (whole,), tuple(largest), layers),
        Op(bias, (), (Operand(maximum, _SCALAR),), (load, Step(f"bias_{fmt}", DType.U8, (0,))), layers),
        Op(codes, value.shape, (whole, Operand(bias, _SCALAR)), encoded, layers),
    )


def gives_scale(op: Op) -> bool:
    return op.body[-1].fn.startswith("bias_")


def _fold(constant: Constant, maximum: Op, bias: Op, codes: Op) -> tuple[Constant, Constant]:
    def read() -> Array:
        return convert(constant.read(), constant.value.dtype)

    def bias_of(array: Array) -> Array:
        return run_op(bias, [run_op(maximum, [array])])

    return (
        Constant(bias.result, lambda: bias_of(read()), repeat=constant.repeat),
        Constant(codes.result, lambda: run_op(codes, [array := read(), bias_of(array)]), repeat=constant.repeat),
    )


def _multiplying_codes(op: Op, encoder: _Encoder) -> Op:
    operands: list[Operand] = list(op.operands)
    body: list[Step] = []
    moved: list[int] = []

    def add(step: Step) -> int:
        body.append(step)
        return len(body) - 1

    def load(operand: Operand) -> int:
        if operand not in operands:
            operands.append(operand)
        return add(Step("load", operand.value.dtype, value=operands.index(operand)))

    def multiplied(arg: int) -> int:
        if (number := _stored_float(op.body, arg)) is None:
            return moved[arg]
        operand = encoder.without_fill(op.operands[number], op)
        encoded = encoder.encode(operand.value, op.layers)
        args = load(Operand(encoded.codes, operand.access)), load(Operand(encoded.bias, _SCALAR))
        return add(Step(f"decode_{encoded.fmt}", DType.BF16, args))

    for step in op.body:
        args = tuple(multiplied(arg) if step.fn == "dot" else moved[arg] for arg in step.args)
        moved.append(add(replace(step, args=args)))
    return _without_unread_operands(op, operands, prune(body, len(body) - 1))


def _stored_float(body: Body, position: int) -> int | None:
    """The operand that the step loads, perhaps through casts between floats."""
    step = body[position]
    if not step.dtype.is_float:
        return None
    return _stored_float(body, step.args[0]) if step.fn == "cast" else step.number if step.fn == "load" else None


def _without_unread_operands(op: Op, operands: Sequence[Operand], body: Body) -> Op:
    read = {step.number for step in body if step.fn == "load"}
    for number in reversed(range(len(operands))):
        if number in read:
            read.update(operands[number].access.lookups)
    numbers = {old: new for new, old in enumerate(sorted(read))}

    def renumbered(access: Access) -> Access:
        indexes = (i if i.lookup is None else replace(i, lookup=numbers[i.lookup]) for i in access.indexes)
        return Access(tuple(indexes), access.fill)

    return replace(
        op,
        operands=tuple(Operand(operands[old].value, renumbered(operands[old].access)) for old in numbers),
        body=tuple(replace(step, value=numbers[step.number]) if step.fn == "load" else step for step in body),
    )
