"""Checks the invariants that every pass may assume and must keep."""

from __future__ import annotations

from weakref import WeakSet

from dojoc.ir.graph import Form, Graph, Op, Operand, Value
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.sweeps import Sweeps
from dojort.dtypes import DType
from dojort.kernel.body import ARITIES, Step
from dojort.kernel.scalar import BIT_FUNCTIONS, FLOAT8_FUNCTIONS, FUNCTIONS

_VALID: WeakSet[Form] = WeakSet()


class InvalidGraphError(Exception):
    """A fault in the compiler, never in the user's model."""


def verify(graph: Graph) -> None:
    """Raises NotALoopError, not InvalidGraphError, for repeats that cannot run as loops."""
    _verify_flat(graph)
    if graph.repeats:
        _verify_repeats(graph)


def _verify_repeats(graph: Graph) -> None:
    stored = (*graph.constants, *(item.initial for item in graph.state))
    _require(
        all(each.repeat in (None, *range(len(graph.repeats))) for each in stored), "a constant's repeat is missing"
    )
    for repeat in graph.repeats:
        _require(repeat.turns > 0, "a repeat has no turn")
        _require(all(len(names) == repeat.turns for names in repeat.names.values()), "a turn lacks a name")
        _require(all(len(accesses) == repeat.turns for accesses in repeat.slices.values()), "a turn lacks a slice")
    try:
        links = Sweeps(graph).links
    except KeyError as error:
        raise InvalidGraphError(f"a repeat's boundary lacks {error}") from None
    if any(link.accesses and value in graph.results for value, link in links.items()):
        raise NotALoopError("a slice is handed on without an op")
    for value, link in links.items():
        if any(each.dtype != value.dtype or not (link.accesses or each.shape == value.shape) for each in link.sources):
            raise NotALoopError(f"{value.name!r} changes its shape or its type on crossing a loop's boundary")


def _verify_flat(graph: Graph) -> None:
    defined: dict[str, Value] = {}

    def define(value: Value) -> None:
        if value.name in defined:
            raise InvalidGraphError(f"two values are named {value.name!r}")
        defined[value.name] = value

    def use(value: Value, user: str) -> None:
        _require(defined.get(value.name) == value, "{} uses {}, which is not defined before it", user, value)

    stored = graph.stored
    for value in (*graph.inputs, *stored):
        define(value)
    for op in graph.ops:
        for operand in op.operands:
            if defined.get(operand.value.name) is not operand.value:
                use(operand.value, op.result.name)
        if op.form not in _VALID:
            try:
                _verify_op(op)
            except InvalidGraphError as error:
                raise InvalidGraphError(f"in the op for {op.result.name!r}: {error}") from None
            _VALID.add(op.form)
        define(op.result)
    for name, value in graph.outputs.items():
        use(value, f"the output {name}")
    for item in graph.state:
        use(item.update, f"the state {item.value.name}")
        same = (item.update.shape, item.update.dtype) == (item.value.shape, item.value.dtype)
        _require(same, "the state {!r} is updated with another shape or type", item.value.name)
    _require(set(graph.state_dict.values()) <= set(stored), "the state dict holds what is neither constant nor state")
    _require(graph.weight_inputs <= set(graph.inputs), "a weight input is not an input")
    _require(set(graph.defaults) <= {value.name for value in graph.inputs}, "a default belongs to no input")
    bounds = [0, *graph.sections, len(graph.ops)]
    _require(not graph.sections or bounds == sorted(set(bounds)), "a section is empty or out of order")
    updates = {item.update for item in graph.state}
    for value, copies in graph.copies.items():
        use(value, "a ring")
        _require(copies >= 1, "the ring of {!r} has no slot", value.name)
        _require(copies == 1 or not (value in updates or value in stored), "the stored {!r} has a ring", value.name)


def _require(holds: bool, message: str, *details: object) -> None:
    if not holds:
        raise InvalidGraphError(message.format(*details))


def _verify_op(op: Op) -> None:
    _require(op.sizes[: op.rank] == op.result.shape, "its first factors are not the result's dimensions")
    _require(min(op.sizes, default=1) > 0, "a factor is empty")
    _require(len(op.body) > 0, "its body is empty")
    for number, operand in enumerate(op.operands):
        _verify_operand(op, number, operand)
    for position, step in enumerate(op.body):
        (_verify_call if step.fn == "call" else _verify_step)(op, position, step)
    used = {step.number for step in op.body if step.fn == "load"}.union(*(o.access.lookups for o in op.operands))
    _require(len(used) == len(op.operands), "an operand is never read")
    reduced = {factor for step in op.body if step.combine for factor in step.factors}
    _require(reduced == set(range(op.rank, len(op.sizes))), "its steps must reduce just the factors past the result's")
    _require(reduced.isdisjoint(op.step_factors[-1]), "its result varies with a reduced factor")
    last = op.body[-1].dtype
    _require(last == op.result.dtype or (last.is_float and op.result.dtype.is_float), "its body gives {}", last)


def _verify_operand(op: Op, number: int, operand: Operand) -> None:
    indexes = operand.access.indexes
    dims = sorted(dim for index in indexes for dim in index.dims)
    once = dims == list(range(len(operand.value.shape))) and all(index.dims for index in indexes)
    _require(once, "operand {} must index each dimension once", number)
    _require(operand.value.size > 0, "operand {} is empty", number)
    for index in indexes:
        _require(len(dict(index.terms)) == len(index.terms), "operand {} repeats a factor in one index", number)
        for factor, coefficient in index.terms:
            moves = 0 <= factor < len(op.sizes) and op.sizes[factor] > 1 and coefficient != 0
            _require(moves, "operand {} has a term in factor {}, which is missing or never moves", number, factor)
        if index.lookup is not None:
            _require(not index.terms and not index.offset, "operand {} adds to a lookup", number)
            _require(0 <= index.lookup < number, "operand {} looks up an operand that is not earlier", number)
            source = op.operands[index.lookup]
            plain = source.value.dtype.is_integer and not source.access.lookups
            _require(plain, "operand {} must look up integers that are not looked up themselves", number)


def _verify_call(op: Op, position: int, step: Step) -> None:
    call, loads = step.call, [earlier for earlier in op.body if earlier.fn == "load"]
    _require(call is not None and position == len(loads) == len(op.body) - 1, "a call must follow just its loads")
    assert call is not None
    _require(
        (len(call.result), len(call.indices)) == (op.rank, len(op.sizes)), "its factors are not its call's indices"
    )
    _require(len(step.args) == len(call.inputs) and set(step.args) <= set(range(position)), "its call lacks arguments")
    for arg, indices in zip(step.args, call.inputs):
        _require(op.step_factors[arg] <= set(call.factors(indices)), "step {} varies with more than {}", arg, indices)


def _verify_step(op: Op, position: int, step: Step) -> None:
    fn = step.fn
    _require(ARITIES.get(fn) == len(step.args), "step {}: no {} takes {} arguments", position, fn, len(step.args))
    _require(all(0 <= arg < position for arg in step.args), "step {} uses a step that is not earlier", position)
    count = len(step.factors) if step.combine else int(fn in ("index", "cumsum", "argsort"))
    valid = len(set(step.factors)) == len(step.factors) == count and all(0 <= f < len(op.sizes) for f in step.factors)
    _require(valid, "step {} has the wrong factors", position)
    if fn == "load":
        _require(step.value in range(len(op.operands)), "step {} loads no operand", position)
        _require(step.dtype == op.operands[step.number].value.dtype, "step {} loads another type", position)
    elif fn == "const":
        _require(isinstance(step.value, bool | int | float), "step {} holds no number", position)
    elif fn.startswith("scatter"):
        _require(step.value in range(op.rank), "step {} scatters along no dimension of the result", position)
    _require(_has_right_types(step, [op.body[arg].dtype for arg in step.args]), "step {} mixes types", position)


def _has_right_types(step: Step, args: list[DType]) -> bool:
    """Narrow floats are computed in float32, so they mix with it freely."""
    if step.fn in ("load", "const", "cast"):
        return True
    if step.fn in FLOAT8_FUNCTIONS:
        return step.dtype == FUNCTIONS[step.fn].result
    if step.fn in BIT_FUNCTIONS:
        return step.dtype.is_float != args[0].is_float
    if step.fn in ("microbatch", "replica"):
        return step.dtype is DType.I64
    if step.fn in ("index", "argsort"):
        return step.dtype.is_integer
    if step.fn == "where" or step.fn.startswith("scatter"):
        selector, *args = args
        if not (selector is DType.BOOL if step.fn == "where" else selector.is_integer):
            return False
    result = (FUNCTIONS[step.fn].result if step.fn in FUNCTIONS else None) or args[0].wide
    return len({dtype.wide for dtype in args}) == 1 and step.dtype.wide == result
