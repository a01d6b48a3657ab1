"""Values that follow from constants alone. Large ones are computed only when someone asks for their data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import partial
from math import prod

import numpy as np

from dojoc.ir.graph import Constant, Op, Value
from dojoc.ir.interpret import run_op
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.small import SMALL_ELEMENTS, is_looked_at
from dojort.dtypes import Array, Scalar, convert
from dojort.errors import DojocError
from dojort.host_memory import require_host_memory

_HELD_AT_ONCE = 3  # An operand, a step and the result


def is_full(op: Op) -> bool:
    return len(op.body) == 1 and op.body[0].fn == "const"


class Statics:
    def __init__(self, constants: Iterable[Constant]) -> None:
        self._constants = {constant.value: constant for constant in constants}
        self._ops: dict[Value, Op] = {}
        self._stored_elements = {value: value.size for value in self._constants}
        self._small = {v for v, c in self._constants.items() if is_looked_at(v.size, c.trainable)}
        self._repeats = {v: c.repeat for v, c in self._constants.items() if c.repeat is not None}
        self._known: dict[Value, Array | None] = {}
        self._splats: dict[Value, Scalar | None] = {}

    def add(self, op: Op) -> bool:
        """Records `op` if all that it reads is static, and says whether it is."""
        sources = {operand.value for operand in op.operands}
        if not all(source in self._stored_elements for source in sources):
            return False
        self._ops[op.result] = op
        self._stored_elements[op.result] = min(sum(self._stored_elements[s] for s in sources), op.result.size)
        self._repeats.update((op.result, self._repeats[s]) for s in sources if s in self._repeats)
        if sources <= self._small and prod(op.sizes) <= SMALL_ELEMENTS:
            self._small.add(op.result)
        if is_full(op):
            self._splats[op.result] = convert(op.body[0].scalar, op.result.dtype).item()
        return True

    def stored_elements(self, value: Value) -> int:
        """The size of the constants that it is computed from, up to its own."""
        return self._stored_elements[value]

    def fold(self, value: Value) -> Constant:
        self._stored_elements[value] = value.size
        return Constant(value, partial(self._compute, value), repeat=self._repeats.get(value))

    def known(self, value: Value) -> Array | None:
        """Its data, if that is small, at hand and the same in every turn."""
        if value in self._small and value not in self._known:
            try:
                self._known[value] = self._compute(value)
            except (OSError, DojocError, NotALoopError):  # Whoever needs absent data will meet that; timing does not.
                self._known[value] = None
        return self._known.get(value)

    def splat(self, value: Value) -> Scalar | None:
        """The number that every element is known to hold."""
        if value not in self._splats and (array := self.known(value)) is not None:
            first = array.flat[0]
            same = (array == first).all() and (np.signbit(array) == np.signbit(first)).all()
            self._splats[value] = first.item() if same else None
        return self._splats.get(value)

    def _compute(self, target: Value) -> Array:
        order: dict[Value, list[Value]] = {}
        pending = [target]
        while pending:
            top = pending.pop()
            computed = top in self._ops and self._known.get(top) is None
            sources = [operand.value for operand in self._ops[top].operands] if computed else []
            if missing := [source for source in sources if source not in order]:
                pending += [top, *missing]
            else:
                order.setdefault(top, sources)
        largest = max(value.size * value.dtype.carrier.itemsize for value in order)
        require_host_memory(_HELD_AT_ONCE * largest, "folding the constants", "Use --no-weights to time it only.")
        uses = Counter(source for sources in order.values() for source in sources)
        arrays: dict[Value, Array] = {}
        for value, sources in order.items():
            if (known := self._known.get(value)) is not None:
                arrays[value] = known
            elif value in self._ops:
                arrays[value] = run_op(self._ops[value], [arrays[source] for source in sources])
            else:
                arrays[value] = convert(self._constants[value].read(), value.dtype)
            for source in sources:
                uses[source] -= 1
                if not uses[source]:
                    del arrays[source]
        return arrays[target]
