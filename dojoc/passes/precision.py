"""Chooses the type in which each float is stored and multiplied. Vector arithmetic is always float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

from dojoc.ir.graph import Constant, Graph, Op, Operand, State, Value
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.sweeps import own_outputs, with_links_as_ops
from dojoc.passes.caches import cached_values
from dojoc.passes.inline import has_lookups, is_collective, overhangs
from dojoc.passes.memo import by_form
from dojoc.passes.rewrite import Namer, copy_op
from dojoc.passes.unroll import numbers_of
from dojort.dtypes import Array, DType, convert, saturated
from dojort.kernel.access import Access
from dojort.kernel.body import Step, prune

# An argument that is off by a rounding gives these a wholly different result.
_BRITTLE = frozenset(
    {"eq", "ne", "lt", "le", "sin", "cos", "floor", "ceil", "round", "trunc", "mod", "fmod", "argsort"}
)


def to_fp32(graph: Graph) -> Graph:
    return _Retyping(graph, DType.F32, set(), set()).run()


def to_bf16(graph: Graph) -> Graph:
    return _to_16_bits(graph, DType.BF16)


def to_fp16(graph: Graph) -> Graph:
    return _to_16_bits(graph, DType.F16)


def _to_16_bits(graph: Graph, dtype: DType) -> Graph:
    """Stores floats as `dtype` and multiplies them so, except those whose rounding would do real harm."""
    if any(value.dtype.is_float for value in numbers_of(graph)):
        raise NotALoopError("a number in a body is not rounded, but a constant would be")
    flow = with_links_as_ops(graph)
    exact, cached = _integer_carriers(flow), cached_values(flow)
    return _Retyping(graph, dtype, (_statistics(flow, cached) | exact) - cached, exact).run()


def _statistics(graph: Graph, cached: set[Value]) -> set[Value]:
    """State, hyperparameters, the results of reductions other than dots, and what is derived from them alone."""
    constants = {constant.value for constant in graph.constants}
    found = {*(item.value for item in graph.state), *(v for v in graph.inputs if v.name in graph.defaults)} - cached
    for op in graph.ops:
        sources = [o.value for o in op.operands if o.value.dtype.is_float and o.value not in constants]
        derived = found.issuperset(sources) and any(op.result.size <= source.size for source in sources)
        if outermost := _outermost_collectives(op):
            # Max pooling only picks among its operand's elements, so it loses nothing in their type.
            picks = op.body[-1].combine in ("max", "min") and len(op.body) == 2 and not derived
            # Nor is a sum over windows that gives as many elements as it reads, such as a pool's gradient, a statistic.
            spreads = not derived and (_spreads(op, outermost) or _moves_rows(op, outermost[0], graph))
            if not (picks or spreads) and all(step.fn not in ("dot", "call") for step in outermost):
                found.add(op.result)
        elif derived and not has_lookups(op):
            found.add(op.result)
    return found


def _spreads(op: Op, outermost: list[Step]) -> bool:
    is_window = all(step.fn == "reduce_add" for step in outermost) and any(overhangs(op, o) for o in op.operands)
    return is_window and all(operand.value.size <= op.result.size for operand in op.operands)


def _moves_rows(op: Op, step: Step, graph: Graph) -> bool:
    """Whether it puts rows in their places for a matmul, or mixes rows that were looked up, as around experts."""
    if step.fn == "scatter_add":
        return any(reader.has_dot for reader in graph.consumers[op.result])
    floats = [(o, factors) for o, factors in zip(op.operands, op.operand_factors) if o.value.dtype.is_float]
    rows = [o for o, factors in floats if op.rank > 1 and factors >= {op.rank - 1, *step.factors}]
    return step.fn == "reduce_add" and any(
        o.access.lookups or (o.value in graph.producers and has_lookups(graph.producers[o.value])) for o in rows
    )


def _outermost_collectives(op: Op) -> list[Step]:
    """The reductions and scans that reach the result through elementwise steps alone."""
    reaching, found = {len(op.body) - 1}, []
    for position, step in reversed(list(enumerate(op.body))):
        if position in reaching:
            if is_collective(step):
                found.append(step)
            else:
                reaching.update(step.args)
    return found


def _integer_carriers(graph: Graph) -> set[Value]:
    """Floats made from integers and constants alone that reach a brittle step, with the constants that go into them.

    Rotary angles are one case: positions times frequencies, on their way to a sine.
    """
    constants = {constant.value for constant in graph.constants}
    counting: set[Value] = set()
    for op in graph.ops:
        sources = [o.value for o in op.operands if o.value.dtype.is_float and o.value not in constants]
        casts = any(s.fn == "cast" and s.dtype.is_float and not op.body[s.args[0]].dtype.is_float for s in op.body)
        if (casts or sources) and counting.issuperset(sources) and not _mixes(op):
            counting.add(op.result)
    reaching: set[Value] = set()
    found: set[Value] = set()
    for op in reversed(graph.ops):
        sources = _brittle_sources(op, op.result in reaching)
        reaching.update(sources)
        if op.result in counting:
            found.update(constants.intersection(sources))
    return found | (counting & reaching)


def _mixes(op: Op) -> bool:
    return any(_is_contraction(op, step) for step in op.body)


def _is_contraction(op: Op, step: Step) -> bool:
    return step.fn == "dot" and prod(op.sizes[factor] for factor in step.factors) > 1


def _brittle_sources(op: Op, result_reaches: bool) -> list[Value]:
    """The float operands that reach a brittle step, in `op` or after it, other than through a matrix product."""
    reaching = {len(op.body) - 1} if result_reaches else set()
    for position, step in reversed(list(enumerate(op.body))):
        brittle = step.fn in _BRITTLE or (step.fn == "cast" and not step.dtype.is_float)
        if brittle or (position in reaching and not _is_contraction(op, step)):
            reaching.update(arg for arg in step.args if op.body[arg].dtype.is_float)
    return [op.operands[op.body[at].number].value for at in sorted(reaching) if op.body[at].fn == "load"]


def _read_as(constant: Constant, dtype: DType, narrowest: DType) -> Array:
    """What stays wide is kept within the narrowest type's range too, since what is made of it may not stay so."""
    return convert(saturated(convert(constant.read(), constant.value.dtype), narrowest), dtype)


class _Retyping:
    def __init__(self, graph: Graph, dtype: DType, wide: set[Value], exact: set[Value]) -> None:
        self._graph, self._dtype, self._exact = graph, dtype, exact
        self._namer = Namer(graph)
        self._state = {item.value for item in graph.state}
        updates = {item.update for item in graph.state if item.value in wide}
        self._shown = {name: value for name, value in own_outputs(graph).items() if not _is_loss(name, value)}
        unread = {value for value in self._shown.values() if value in graph.producers and not graph.consumers[value]}
        self._wide = (wide - unread) | updates | {v for name, v in graph.outputs.items() if _is_loss(name, v)}
        self._ops: list[Op] = []
        self._casts: dict[Value, Value] = {}

    def run(self) -> Graph:
        graph = self._graph
        for op in graph.ops:
            self._ops.append(self._op(op))
        outputs = {
            name: self._narrowed(value) if name in self._shown else self._value(value)
            for name, value in graph.outputs.items()
        }
        return replace(
            graph,
            inputs=tuple(map(self._value, graph.inputs)),
            constants=tuple(map(self._constant, graph.constants)),
            ops=tuple(self._ops),
            outputs=outputs,
            state=tuple(State(self._constant(item.initial), self._value(item.update)) for item in graph.state),
            weight_inputs=frozenset(map(self._value, graph.weight_inputs)),
            state_dict={key: self._value(value) for key, value in graph.state_dict.items()},
        )

    def _value(self, value: Value) -> Value:
        if not _is_retyped(value.dtype):
            return value
        return Value(value.name, value.shape, DType.F32 if value in self._wide else self._dtype)

    def _constant(self, constant: Constant) -> Constant:
        value = self._value(constant.value)
        if not _is_retyped(value.dtype) or value.dtype == constant.value.dtype == self._dtype:
            return constant
        return replace(constant, value=value, read=partial(_read_as, constant, value.dtype, self._dtype))

    def _narrowed(self, old: Value) -> Value:
        """`old` in the chosen type, through one cast op that all who need it share."""
        value = self._value(old)
        if value.dtype == self._dtype or not _is_retyped(value.dtype):
            return value
        if value not in self._casts:
            self._casts[value] = self._namer.value(f"{value.name}.{self._dtype}", value.shape, self._dtype)
            readers = self._graph.consumers[old]
            self._ops.append(copy_op(value, self._casts[value], readers[0].layers[:1] if readers else ()))
        return self._casts[value]

    def _op(self, op: Op) -> Op:
        exact = any(value in self._exact for value in (op.result, *(operand.value for operand in op.operands)))
        products = (at for at, step in enumerate(op.body) if step.fn == "dot" and step.dtype.is_float)
        dots = tuple(at for at in products if _is_contraction(op, op.body[at]) or not exact)
        multiplied = {arg for dot in dots for arg in op.body[dot].args}
        operands = [Operand(self._value(o.value), self._access(o)) for o in op.operands]
        for step in (op.body[arg] for arg in sorted(multiplied)):
            if step.fn == "load" and (old := op.operands[step.number].value) in self._state:
                operands[step.number] = replace(operands[step.number], value=self._narrowed(old))
        retyped = Op(self._value(op.result), op.sizes, tuple(operands), op.body, op.layers, op.useful)
        return _with_retyped_body([retyped], dots, self._dtype)

    def _access(self, operand: Operand) -> Access:
        if not (_is_retyped(operand.value.dtype) and operand.access.fill):
            return operand.access
        dtype = self._value(operand.value).dtype
        return replace(operand.access, fill=convert(saturated(operand.access.fill, self._dtype), dtype).item())


@by_form
def _with_retyped_body(ops: Sequence[Op], dots: tuple[int, ...], dtype: DType) -> Op:
    """Retypes the body of an op whose values have their new types. The steps `dots` multiply in `dtype`."""
    (op,) = ops
    multiplied = {arg for dot in dots for arg in op.body[dot].args}
    body: list[Step] = []
    numbers: list[int] = []
    rounded: dict[int, int] = {}
    for position, step in enumerate(op.body):
        args = tuple((rounded if position in dots else numbers)[arg] for arg in step.args)
        step = replace(step, args=args, dtype=DType.F32 if _is_retyped(step.dtype) else step.dtype)
        if step.fn == "load":
            step = replace(step, dtype=op.operands[step.number].value.dtype)
        elif step.fn == "const" and step.dtype is DType.F32:
            step = replace(step, value=saturated(step.scalar, dtype).item())
        if step.fn == "cast" and step.dtype is DType.F32 and _is_retyped(body[args[0]].dtype):
            numbers.append(args[0])
        else:
            numbers.append(len(body))
            body.append(step)
        if position in multiplied:
            rounded[position] = _rounded(body, numbers[-1], dtype)
    return replace(op, body=prune(body, numbers[-1]))


def _is_retyped(dtype: DType) -> bool:
    """A quantised model's 8-bit floats, and its roundings to them, are part of what it computes."""
    return dtype.is_float and dtype.bytes > 1


def _is_loss(name: str, value: Value) -> bool:
    return name == "loss" and not value.shape


def _rounded(body: list[Step], number: int, dtype: DType) -> int:
    """A step that a dot multiplies as `dtype`. The matrix unit rounds what a step of that type has computed."""
    step = body[number]
    if step.dtype == dtype:
        return number
    if step.fn in ("load", "cast"):
        body.append(Step("cast", dtype, (number,)))
        return len(body) - 1
    body[number] = replace(step, dtype=dtype)
    return number
