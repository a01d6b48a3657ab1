"""User-defined operators as ops, one for each result, and their gradients."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Op
from dojoc.ir.ops.elementwise import detach, full
from dojoc.ir.ops.probe import check_signature
from dojort.dtypes import DType
from dojort.errors import ModelError
from dojort.kernel.access import Access
from dojort.kernel.body import Step
from dojort.kernel.call import Call
from dojort.kernel.operators import Cost, Kernel, Operator, kernel_of, operator_of
from dojort.kernel.signature import ANY, compact, written

Read = tuple[Tensor, Access]


def call_operator(
    operator: Operator, tensors: Sequence[Tensor], attributes: Mapping[str, Any], dtypes: Sequence[DType] = ()
) -> tuple[Tensor, ...]:
    """`dtypes` are the results' types, if the model states them."""
    signature, lengths = operator.signature.bound([x.shape for x in tensors])
    stored = _stored_attributes(operator, attributes)
    known = _arguments(operator, stored, {index: lengths[index] for index in signature.whole if index in lengths})
    for index, length in operator.lengths.items():
        lengths[index] = _evaluated(f"length of {index!r}", length, known)
        if not (isinstance(lengths[index], Real) and lengths[index] >= 0 and lengths[index] % 1 == 0):
            raise ModelError(f"its length of {index!r} is {lengths[index]!r}, not a whole number")
        lengths[index] = int(lengths[index])
    dtypes = dtypes or operator.result_types([x.dtype for x in tensors])
    if len(dtypes) != len(signature.results):
        raise ModelError(f"its signature has {len(signature.results)} results, but the model expects {len(dtypes)}")
    tensors = [detach(x) if name in operator.fixed else x for name, x in zip(operator.inputs, tensors)]
    results = []
    for number, (result, dtype) in enumerate(zip(signature.results, dtypes)):
        call = Call(operator.name, operator.version, signature.inputs, result, signature.whole, (), stored, number)
        reads = [(x, Access.plain(_moving(call.factors(term), x.shape))) for x, term in zip(tensors, call.inputs)]
        results.append(_emit(tensors[0].builder, call, lengths, reads, dtype))
    return tuple(results)


def call_gradient(op: Op, slot: int, reads: Sequence[Read], cotangent: Read) -> Read:
    """The gradient of the call's argument `slot` at each point of that argument's indices.

    It is an operator too, over the same indices: those that the argument lacks are summed, unless they are whole.
    """
    forward, builder = op.call, cotangent[0].builder
    assert forward is not None
    operator = operator_of(forward)
    name = operator.inputs[slot]
    if forward.gradient or name not in operator.gradients:
        raise ModelError(
            f"cannot differentiate {op.label}: the operator {forward.label} has no gradient for its input {name!r}. "
            f"Give it one with `.gradient({name!r}, cost=...)`, or list the input in `fixed`."
        )
    results = [term.replace(ANY, _spread(forward)) for term in operator.signature.results]
    call = replace(forward, inputs=(*forward.inputs, *results), result=forward.inputs[slot], output=0, gradient=name)
    moved = call.factors(forward.indices)

    def renumbered(x: Tensor, access: Access) -> Read:
        indexes = (replace(index, terms=tuple((moved[f], c) for f, c in index.terms)) for index in access.indexes)
        return x, replace(access, indexes=tuple(indexes))

    # Each result is an op of its own, and gradients are linear in those of the results, so the others are zero here.
    cotangents = [
        cotangent if number == forward.output else (full(builder, (), 0, cotangent[0].dtype), Access(()))
        for number in range(len(results))
    ]
    lengths = dict(zip(forward.indices, op.sizes))
    gradient = _emit(builder, call, lengths, [renumbered(*r) for r in (*reads, *cotangents)], reads[slot][0].dtype)
    return gradient, Access.plain(_moving(forward.factors(call.result), gradient.shape))


def without_kernels(ops: Iterable[Op]) -> list[Operator]:
    """Stand-ins for the operators of `ops` that can be pickled. They suffice to differentiate and time those ops."""
    found: dict[tuple[str, int], Operator] = {}
    for op in ops:
        if call := op.call:
            real = operator_of(call)
            gradients = {name: Kernel(each.label, _Absent(), _Costs({})) for name, each in real.gradients.items()}
            blank = replace(real, kernel=Kernel(real.name, _Absent(), 0), lengths={}, gradients=gradients)
            stand_in = found.setdefault((call.name, call.version), blank)
            whole = {index: size for index, size in zip(call.indices, op.sizes) if index in call.whole}
            asked, known = (_arguments(each, call.attributes, whole) for each in (stand_in, real))
            for name, kernel in real.gradients.items():
                costs = stand_in.gradients[name].cost
                assert isinstance(costs, _Costs)
                costs.by_arguments[repr(asked)] = _evaluated("cost", kernel.cost, known)
    return list(found.values())


@dataclass(frozen=True)
class _Absent:
    def __call__(self, *arrays: Any, **attributes: Any) -> Any:
        raise LookupError("only its cost is known here")


@dataclass(frozen=True)
class _Costs:
    by_arguments: dict[str, Cost]

    def __call__(self, /, **arguments: Any) -> Cost:
        return self.by_arguments[repr(arguments)]


def _emit(builder: Builder, call: Call, lengths: Mapping[str, int], reads: Sequence[Read], dtype: DType) -> Tensor:
    sizes, rank = [lengths[index] for index in call.indices], len(call.result)
    if empty := {index for index in call.indices if not lengths[index]}:
        if empty.isdisjoint(call.result) and empty.issubset(call.whole):
            raise ModelError(f"the index {written(min(empty))!r}, which {call.label} needs whole, is empty")
        return full(builder, sizes[:rank], 0, dtype)
    call = replace(call, cost=_cost(call, lengths))
    check_signature(kernel_of(call), call, tuple(sizes), tuple(x.dtype for x, _ in reads))
    loads = [Step("load", x.dtype, value=number) for number, (x, _) in enumerate(reads)]
    step = Step("call", dtype, tuple(range(len(loads))), call, tuple(range(rank, len(sizes))))
    return builder.emit(sizes[:rank], dtype, reads, [*loads, step], sizes[rank:])


def _moving(factors: Sequence[int], shape: Sequence[int]) -> list[int | None]:
    return [factor if length > 1 else None for factor, length in zip(factors, shape)]


def _spread(call: Call) -> str:
    """The indices that `...` stands for."""
    return "".join(sorted(filter(str.isdigit, call.indices)))


def _stored_attributes(operator: Operator, attributes: Mapping[str, Any]) -> str:
    try:
        inspect.signature(operator.kernel.function).bind(*operator.inputs, **attributes)
    except TypeError as error:
        raise ModelError(f"the kernel of {operator.name} does not take its attributes: {error}") from None
    except ValueError:  # Some built-in functions do not tell.
        pass
    for name, value in attributes.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(item, bool | int | float | str | None):
                raise ModelError(f"its attribute {name!r} is not a number, a string or a list of them")
    return json.dumps(attributes, sort_keys=True)


def _arguments(operator: Operator, attributes: str, whole: Mapping[str, int]) -> dict[str, Any]:
    """What a cost or a length may depend on. The other indices' lengths change with the tile."""
    try:
        parameters = list(inspect.signature(operator.kernel.function).parameters.values())
    except ValueError:
        parameters = []
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return defaults | json.loads(attributes) | {index: n for index, n in whole.items() if index.isalpha()}


def _evaluated(what: str, given: Any, known: Mapping[str, Any]) -> Any:
    """`given`, or if it is a function, its value for those of `known` that it names."""
    if not callable(given):
        return given
    parameters = inspect.signature(given).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    try:
        return given(**{name: value for name, value in known.items() if takes_all or name in parameters})
    except Exception as error:
        raise ModelError(
            f"its {what} raised {type(error).__name__}: {error}. It may name attributes and the indices in brackets: "
            f"{', '.join(known) or 'there are none'}"
        ) from error


def _cost(call: Call, lengths: Mapping[str, int]) -> tuple[tuple[str, float], ...]:
    known = _arguments(operator_of(call), call.attributes, {index: lengths[index] for index in call.whole})
    cost = _evaluated("cost", kernel_of(call).cost, known)
    terms = []
    for key, count in cost.items() if isinstance(cost, Mapping) else [(call.indices, cost)]:
        term = compact(str(key)).replace("[", "").replace("]", "").replace(ANY, _spread(call))
        if not (isinstance(count, Real) and 0 <= float(count) < math.inf and ("->" not in term or count % 1 == 0)):
            raise ModelError(f"the cost of {call.label} has {count!r} where it needs a count, zero or more")
        if not _is_term(term, set(call.indices)):
            raise ModelError(
                f"the cost of {call.label} has the key {key!r}. Write some of its indices ({written(call.indices)}), "
                'or a matrix product of them such as "ik,kj->ij"'
            )
        terms.append((term, float(count)))
    return tuple(terms)


def _is_term(term: str, indices: set[str]) -> bool:
    operands, arrow, made = term.partition("->")
    if not arrow:
        return indices.issuperset(term)
    left, comma, right = operands.partition(",")
    return bool(comma) and set(left) ^ set(right) <= set(made) <= set(left + right) <= indices
