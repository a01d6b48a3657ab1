"""Graphs: immutable SSA over static shapes, in which every op is a body over einsum-like factors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from threading import Lock
from weakref import WeakValueDictionary

from dojoc.ir.repeat import Repeat
from dojort.dtypes import Array, DType
from dojort.kernel.access import Access, operand_factors
from dojort.kernel.body import Body, step_factors
from dojort.kernel.call import Call

Shape = tuple[int, ...]

REMEMBERED_FORMS = 1 << 13  # The size of each cache that is keyed by the form of an op, or by a part of one


@dataclass(frozen=True, eq=False, init=False)
class Value:
    """Equal values are one object. Nearly every table is keyed by value, and an identity is the cheapest key."""

    name: str
    shape: Shape
    dtype: DType

    def __new__(cls, name: str, shape: Shape, dtype: DType) -> Value:
        if (value := _VALUES.get(key := (name, shape, dtype))) is None:
            vars(value := super().__new__(cls)).update(name=name, shape=shape, dtype=dtype)
            with _NEW_VALUE:
                return _VALUES.setdefault(key, value)
        return value

    def __reduce__(self) -> tuple[object, ...]:
        return Value, (self.name, self.shape, self.dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


_VALUES: WeakValueDictionary[tuple[str, Shape, DType], Value] = WeakValueDictionary()
_NEW_VALUE = Lock()


@dataclass(frozen=True)
class Operand:
    value: Value
    access: Access


@dataclass(frozen=True, eq=False)
class Form:
    """Stands for all of an op but its names. Ops that are alike have the same object, so it is cheap to compare."""

    key: Hashable
    body: Body
    accesses: tuple[Access, ...]

    def __reduce__(self) -> tuple[object, ...]:
        return _form, (self.key, self.body, self.accesses)

    @cached_property
    def operand_factors(self) -> list[frozenset[int]]:
        return operand_factors(self.accesses)

    @cached_property
    def step_factors(self) -> list[frozenset[int]]:
        return step_factors(self.body, self.operand_factors)

    @cached_property
    def has_dot(self) -> bool:
        return any(step.fn == "dot" for step in self.body)


_FORMS: WeakValueDictionary[Hashable, Form] = WeakValueDictionary()


def _form(key: Hashable, body: Body, accesses: tuple[Access, ...]) -> Form:
    return _FORMS.get(key) or _FORMS.setdefault(key, Form(key, body, accesses))


@dataclass(frozen=True)
class Op:
    """`result[f0, f1, ...] = body(operands at their accesses)`, rounded to the result's type.

    The first factors are the result's dimensions, and the body reduces the rest away. A factor of size 1 appears in
    no access. Nothing else says what kind of op this is: strategies, halos, gradients and costs all follow from here.
    """

    result: Value
    sizes: Shape
    operands: tuple[Operand, ...]
    body: Body
    layers: tuple[str, ...] = ()  # The user's names for what this op computes
    useful: float = 1.0  # The share of its multiply-adds that the model asked for; the rest multiply inserted zeros

    @property
    def rank(self) -> int:
        return len(self.result.shape)

    @property
    def label(self) -> str:
        return self.layers[0] if self.layers else self.result.name

    @cached_property
    def form(self) -> Form:
        # Numbers go by their text, which tells -0.0 from 0.0 and matches NaN with itself.
        read = [(o.value.shape, o.value.dtype, o.access, repr(o.access.fill)) for o in self.operands]
        steps = [(s.fn, s.dtype, s.args, repr(s.value) if s.fn == "const" else s.value, s.factors) for s in self.body]
        key = (self.result.shape, self.result.dtype, self.sizes, repr(self.useful), *read, *steps)
        return _form(key, self.body, tuple([operand.access for operand in self.operands]))

    def alike(self, result: Value, sources: Iterable[Value], layers: tuple[str, ...]) -> Op:
        """The same op on other values, which must have the same shapes and types."""
        form = self.form
        op = Op(result, self.sizes, tuple(map(Operand, sources, form.accesses)), self.body, layers, self.useful)
        vars(op)["form"] = form
        return op

    @property
    def operand_factors(self) -> list[frozenset[int]]:
        return self.form.operand_factors

    @property
    def step_factors(self) -> list[frozenset[int]]:
        return self.form.step_factors

    def points(self, operand: Operand) -> int:
        """How many elements it reads of an operand, counting those of overlapping windows and of padding each time."""
        return prod(self.sizes[factor] for factor in operand.access.factors)

    @property
    def is_view(self) -> bool:
        """Whether it only moves its one operand's elements: a reshape, transpose, slice, pad or broadcast."""
        return (
            len(self.operands) == len(self.body) == 1
            and self.body[0].fn == "load"
            and self.operands[0].value.dtype == self.result.dtype
        )

    @property
    def call(self) -> Call | None:
        """The user-defined operator that it applies to its operands, if it is one."""
        return self.body[-1].call

    @property
    def has_dot(self) -> bool:
        return self.form.has_dot

    @property
    def flops(self) -> int:
        """Twice the multiply-adds of its dots, or of the products that a user-defined operator declares."""
        if not (self.has_dot or self.call):
            return 0
        dots = [kept.union(step.factors) for step, kept in zip(self.body, self.step_factors) if step.fn == "dot"]
        dots += [left | right for left, right, _ in self.call.matmuls] if self.call else []
        return round(2 * self.useful * sum(prod(self.sizes[factor] for factor in factors) for factors in dots))


@dataclass(frozen=True, eq=False)
class Constant:
    """Data that is read only on demand, so that a model can be timed without its weights.

    `read` gives an array of the value's shape in any numeric type; users round it with `dojort.dtypes.convert`.
    """

    value: Value
    read: Callable[[], Array]
    trainable: bool = False
    repeat: int | None = None  # The number of the repeat, if each of its turns has its own


@dataclass(frozen=True)
class State:
    """A value that stays in the machine: it starts as `initial`, and each run replaces it by `update`."""

    initial: Constant
    update: Value
    persistent: bool = True  # False for an accumulator, which starts afresh in each step and is never saved

    @property
    def value(self) -> Value:
        return self.initial.value


@dataclass(frozen=True)
class Graph:
    """`ops` are in an order in which they can run. Inputs are fed under their values' names."""

    inputs: tuple[Value, ...]
    constants: tuple[Constant, ...]
    ops: tuple[Op, ...]
    outputs: Mapping[str, Value]
    state: tuple[State, ...] = ()
    # Inputs that a run may leave out, such as the learning rate
    defaults: Mapping[str, Array] = field(default_factory=dict)
    # Inputs that are weights (torch.compile passes them on every call), which may be loaded before the step starts
    weight_inputs: frozenset[Value] = frozenset()
    # The constants and state that users read back by key. Tied weights have several keys. Passes keep them all.
    state_dict: Mapping[str, Value] = field(default_factory=dict)
    # Where in `ops` each section after the first starts. A schedule runs a section once, or once per microbatch.
    sections: tuple[int, ...] = ()
    # The ring size of a value that is used outside the section run that made it: slot = microbatch % copies. Default 1.
    copies: Mapping[Value, int] = field(default_factory=dict)
    # Inputs that are weights, which a stage's replicas gather from their shards
    gathered: frozenset[Value] = frozenset()
    # Loops, whose boundaries are among the inputs and the outputs. Only the passes meet them.
    repeats: tuple[Repeat, ...] = ()
    # What the frontend assumed, for the summary. Passes need not keep it.
    notes: tuple[str, ...] = ()
    # The model's inputs that the user made constants, for whatever it is compared with. Passes need not keep them.
    fixed_inputs: Mapping[str, Array] = field(default_factory=dict)

    @property
    def section_ops(self) -> list[tuple[Op, ...]]:
        return [self.ops[start:end] for start, end in pairwise((0, *self.sections, len(self.ops)))]

    @cached_property
    def section_of(self) -> dict[Value, int]:
        """The number of each op's section, by its result."""
        return {op.result: section for section, ops in enumerate(self.section_ops) for op in ops}

    @cached_property
    def producers(self) -> dict[Value, Op]:
        return {op.result: op for op in self.ops}

    @cached_property
    def consumers(self) -> dict[Value, list[Op]]:
        """Each reader once, in order. Values that nothing reads give an empty list."""
        found: dict[Value, list[Op]] = defaultdict(list)
        for op in self.ops:
            for value in dict.fromkeys(operand.value for operand in op.operands):
                found[value].append(op)
        return found

    @cached_property
    def results(self) -> frozenset[Value]:
        """What outlives a run: the outputs and the state's updates."""
        return frozenset([*self.outputs.values(), *(state.update for state in self.state)])

    @property
    def flops(self) -> int:
        return sum(op.flops for op in self.ops)

    @property
    def stored(self) -> list[Value]:
        """The constants and the state."""
        return [item.value for item in self.constants] + [item.value for item in self.state]

    def ancestors(self, values: Iterable[Value]) -> set[Value]:
        """`values` and everything that they are computed from."""
        found = set(values)
        for op in reversed(self.ops):
            if op.result in found:
                found.update([operand.value for operand in op.operands])
        return found

    def pruned(self) -> Graph:
        """The graph with only the ops and constants that its results and its state dict need."""
        live = self.ancestors([*self.results, *self.state_dict.values()])
        constants = tuple(constant for constant in self.constants if constant.value in live)
        ops = tuple(op for op in self.ops if op.result in live)
        is_whole = (len(ops), len(constants)) == (len(self.ops), len(self.constants))
        return self if is_whole else replace(self, ops=ops, constants=constants)
