"""The builder that every frontend and graph-growing pass shares, and the tensors that it hands out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dojoc.ir.graph import REMEMBERED_FORMS, Constant, Graph, Op, Operand, Shape, State, Value
from dojoc.ir.interpret import run_op
from dojoc.ir.limits import MAX_OPERATIONS, check_limit, check_shape
from dojort.dtypes import Array, DType, Scalar, convert
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step
from dojort.kernel.scalar import FUNCTIONS


class _Number(NamedTuple):
    value: Scalar
    text: str  # Tells -0.0 from 0.0

    @staticmethod
    def of(number: Scalar) -> _Number:
        return _Number(number if isinstance(number, int | float) else np.asarray(number).item(), repr(number))


class Builder:
    """Collects ops. Anything computed from constants alone can be evaluated on the way, as shapes need."""

    def __init__(self) -> None:
        self._inputs: list[Value] = []
        self._defaults: dict[str, Array] = {}
        self._constants: dict[Value, Constant] = {}
        self._state: dict[Value, State] = {}
        self._ops: dict[Value, Op] = {}
        self._static: set[Value] = set()
        self._evaluated: dict[Value, Array] = {}
        self._names: dict[str, int] = {}  # In order of creation
        self._suffix = 0  # Never falls, so names that a resumed graph has taken are passed over only once
        self._layers: tuple[str, ...] = ()

    @staticmethod
    def resume(graph: Graph) -> Builder:
        """A builder that already holds `graph`, apart from its outputs, `weight_inputs`, `state_dict` and `repeats`."""
        builder = Builder()
        builder._inputs = list(graph.inputs)
        builder._defaults = dict(graph.defaults)
        builder._constants = {constant.value: constant for constant in graph.constants}
        builder._state = {state.value: state for state in graph.state}
        builder._ops = dict(graph.producers)
        values = (*builder._inputs, *builder._constants, *builder._state, *builder._ops)
        rolled = dict.fromkeys(name for repeat in graph.repeats for names in repeat.names.values() for name in names)
        builder._names = {name: serial for serial, name in enumerate(rolled | dict.fromkeys(v.name for v in values))}
        builder._static = set(builder._constants)
        for op in graph.ops:
            if all(operand.value in builder._static for operand in op.operands):
                builder._static.add(op.result)
        return builder

    @contextmanager
    def layer(self, *names: str) -> Iterator[None]:
        """Ops built inside carry these names of the user's."""
        outer, self._layers = self._layers, names
        try:
            yield
        finally:
            self._layers = outer

    def input(self, name: str, shape: Sequence[int], dtype: DType, default: Array | None = None) -> Tensor:
        if name in self._names:
            raise ModelError(f"two values are named {name!r}")
        value = self._new_value(name, shape, dtype)
        self._inputs.append(value)
        if default is not None:
            self._defaults[name] = default
        return Tensor(self, value)

    def constant(self, data: ArrayLike, dtype: DType | None = None, name: str = "") -> Tensor:
        array = np.asarray(data)
        return self.weight(name, array.shape, dtype or DType.of(array.dtype), lambda: array)

    def weight(
        self, name: str, shape: Sequence[int], dtype: DType, read: Callable[[], Array], trainable: bool = False
    ) -> Tensor:
        """A constant whose data is read only if it is needed."""
        value = self._new_value(name, shape, dtype)
        self._constants[value] = Constant(value, read, trainable)
        self._static.add(value)
        return Tensor(self, value)

    def state(self, name: str, shape: Sequence[int], dtype: DType, read: Callable[[], Array]) -> Tensor:
        """A value that persists between runs, unchanged unless it is given an `update`."""
        value = self._new_value(name, shape, dtype)
        self._state[value] = State(Constant(value, read), value)
        return Tensor(self, value)

    def update(self, state: Tensor, new: Tensor) -> None:
        assert (new.shape, new.dtype) == (state.shape, state.dtype)
        self._state[state.value] = replace(self._state[state.value], update=new.value)

    def emit(
        self,
        shape: Sequence[int],
        dtype: DType,
        operands: Sequence[tuple[Tensor, Access]],
        body: Sequence[Step],
        reduced: Sequence[int] = (),
        useful: float = 1.0,
    ) -> Tensor:
        """Adds an op whose factors are `shape` and then `reduced`. An empty result becomes a constant instead."""
        if 0 in shape:
            return self.weight("", shape, dtype, lambda: np.zeros(shape))
        sizes = tuple(map(int, (*shape, *reduced)))
        assert 0 not in sizes and all(0 not in x.value.shape for x, _ in operands), "callers deal with empty operands"
        read = tuple([Operand(x.value, _without_unit_factors(a.indexes, a.fill, sizes)) for x, a in operands])
        return self._add(Op(self._new_value("", shape, dtype), sizes, read, tuple(body), self._layers, useful))

    def apply(self, fn: str, *args: Tensor | Scalar, dtype: DType | None = None) -> Tensor:
        """A scalar function with NumPy's broadcasting. Numbers take the tensors' type, or `dtype` if there are none."""
        kinds = [(arg.value.shape, arg.value.dtype) if isinstance(arg, Tensor) else _Number.of(arg) for arg in args]
        op, sources = _application(fn, dtype, *kinds), [arg.value for arg in args if isinstance(arg, Tensor)]
        if 0 in op.sizes:
            return self.emit(op.sizes, op.result.dtype, [], [])
        return self._add(op.alike(self._new_value("", op.sizes, op.result.dtype), sources, self._layers))

    def _add(self, op: Op) -> Tensor:
        self._ops[op.result] = op
        if self._static.issuperset([operand.value for operand in op.operands]):
            self._static.add(op.result)
        return Tensor(self, op.result)

    def producer(self, value: Value) -> Op | None:
        return self._ops.get(value)

    def serial(self, value: Value) -> int:
        """Grows with each new value, so an op's is greater than its operands'."""
        return self._names[value.name]

    def is_constant(self, value: Value) -> bool:
        return value in self._static

    def evaluate(self, value: Value) -> Array:
        if value not in self._static:
            raise ModelError("its result depends on the values of an input, but shapes must be known when compiling")
        pending = [value]
        while pending:
            top = pending.pop()
            if top in self._evaluated:
                continue
            if top in self._constants:
                self._evaluated[top] = convert(self._constants[top].read(), top.dtype)
                continue
            needed = [operand.value for operand in self._ops[top].operands]
            if missing := [operand for operand in needed if operand not in self._evaluated]:
                pending += [top, *missing]
            else:
                self._evaluated[top] = run_op(self._ops[top], [self._evaluated[operand] for operand in needed])
        return self._evaluated[value]

    def finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        return Graph(
            tuple(self._inputs),
            tuple(self._constants.values()),
            tuple(self._ops.values()),
            {name: tensor.value for name, tensor in outputs.items()},
            tuple(self._state.values()),
            dict(self._defaults),
        )

    def _new_value(self, name: str, shape: Sequence[int], dtype: DType) -> Value:
        unique, self._suffix = name, max(self._suffix, len(self._names))
        while not unique or unique in self._names:
            unique, self._suffix = f"{name}#{self._suffix}", self._suffix + 1
        self._names[unique] = check_limit(len(self._names), MAX_OPERATIONS, "operations")
        return Value(unique, _checked(tuple(map(int, shape))), dtype)


@lru_cache(REMEMBERED_FORMS)
def _checked(shape: Shape) -> Shape:
    check_shape(shape)
    return shape


@lru_cache(REMEMBERED_FORMS)
def broadcast_access(shape: Shape, rank: int) -> Access:
    """Reads a tensor of `shape` against the last of `rank` factors, as NumPy broadcasts."""
    return Access.plain([None if length == 1 else rank - len(shape) + dim for dim, length in enumerate(shape)])


@lru_cache(REMEMBERED_FORMS, typed=True)
def _without_unit_factors(indexes: tuple[Index, ...], fill: Scalar, sizes: Shape) -> Access:
    def tidy(index: Index) -> Index:
        terms = sorted((int(f), int(coefficient)) for f, coefficient in index.terms if sizes[f] > 1 and coefficient)
        return Index(index.dims, tuple(terms), int(index.offset), index.lookup)

    return Access(tuple(tidy(index) for index in indexes), fill)


@lru_cache(REMEMBERED_FORMS)
def _application(fn: str, dtype: DType | None, *args: tuple[Shape, DType] | _Number) -> Op:
    """The op of `Builder.apply` on nameless values."""
    tensors = [Value("", *arg) for arg in args if not isinstance(arg, _Number)]
    typed = [arg[1] for arg in (args[1:] if fn == "where" else args) if not isinstance(arg, _Number)]
    if len(set(typed)) > 1:
        raise ModelError(f"{fn} mixes the types {' and '.join(sorted(set(typed)))}")
    common = typed[0] if typed else dtype
    assert common is not None and len(args) == FUNCTIONS[fn].arity
    try:
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        raise ModelError(f"{fn} cannot broadcast the shapes {[tensor.shape for tensor in tensors]}") from None
    loads = (Step("load", tensor.dtype, value=number) for number, tensor in enumerate(tensors))
    body = [
        Step("const", common, value=convert(arg.value, common.wide).item()) if isinstance(arg, _Number) else next(loads)
        for arg in args
    ]
    result = Value("", shape, dtype or FUNCTIONS[fn].result or common)
    operands = tuple(Operand(tensor, broadcast_access(tensor.shape, len(shape))) for tensor in tensors)
    return Op(result, shape, operands, (*body, Step(fn, result.dtype, tuple(range(len(args))))))


def _binary(fn: str, reflected: bool = False) -> Callable[[Tensor, Tensor | Scalar], Tensor]:
    def method(self: Tensor, other: Tensor | Scalar) -> Tensor:
        return self.builder.apply(fn, other, self) if reflected else self.builder.apply(fn, self, other)

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value under construction. Operators never promote types, and `/` on integers rounds toward zero."""

    builder: Builder
    value: Value

    __array_ufunc__ = None  # Makes NumPy scalars defer to the reflected operators.

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def rank(self) -> int:
        return len(self.value.shape)

    @property
    def size(self) -> int:
        return self.value.size

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def is_constant(self) -> bool:
        return self.builder.is_constant(self.value)

    def numpy(self) -> Array:
        """Its contents, which must follow from constants alone."""
        return self.builder.evaluate(self.value)

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise ModelError(f"axis {axis} is out of range for the shape {self.shape}")
        return int(axis) % self.rank

    def __neg__(self) -> Tensor:
        return self.builder.apply("neg", self)

    def __invert__(self) -> Tensor:
        return self.builder.apply("not", self)

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", reflected=True)
    __le__, __ge__ = _binary("le"), _binary("le", reflected=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __mod__ = _binary("mod")
