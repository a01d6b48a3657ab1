"""Makes loops of ops that repeat, such as layers or the steps of a scan. Only structure counts, not names."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from dojoc.analysis.repeats import Periodic
from dojoc.ir.graph import Constant, Form, Graph, Op, Operand, State, Value
from dojoc.ir.repeat import Carry, NotALoopError, Repeat, at_turn, reader_by_turn
from dojoc.ir.small import is_looked_at
from dojoc.passes.accesses import normalize, through_view
from dojoc.passes.inline import has_lookups
from dojoc.passes.periods import Nodes
from dojoc.passes.statics import is_full
from dojort.errors import DojocError
from dojort.kernel.access import Access

Column = tuple[int, ...]  # One node for each turn

_LEAST_SAVED = 1 / 8  # Of all ops. Checking and stamping out loops costs about that share of the passes' time.


def roll(graph: Graph) -> Graph:
    graph = graph.pruned()
    nodes = Nodes(_with_early_reshapes(graph))
    periods = nodes.periods()
    if not periods or graph.repeats or any(name.startswith("{") for name in (*nodes.numbers, *graph.outputs)):
        return graph
    facts, free = _Facts(nodes), np.ones(len(nodes.values), bool)
    blocks: list[_Block] = []
    for period in periods:
        for run in nodes.runs(period, free):
            try:
                blocks.append(_Block(nodes, facts, run, len(blocks)))
            except NotALoopError:
                continue
            free[run.start : run.stop] = False
    saved = sum(len(block.ops) * (block.run.turns - 1) for block in blocks)
    return _assembled(nodes, blocks).pruned() if saved > _LEAST_SAVED * len(graph.ops) else graph


def _with_early_reshapes(graph: Graph) -> Graph:
    """Moves each reshape to just after its source, so those that stack a scan's steps become part of the steps."""
    reshapes: dict[tuple[Value, Form], list[Op]] = {}
    for op in graph.ops:
        if op.is_view and (source := op.operands[0].value) in graph.producers and source.size == op.result.size:
            reshapes.setdefault((source, op.form), []).append(op)
    followers: dict[str, list[Op]] = {}
    for (source, _), (op, *repeated) in reshapes.items():
        if not repeated:  # One that each layer makes of a shared mask must stay in the layer.
            followers.setdefault(source.name, []).append(op)
    moved = {op.result.name for ops in followers.values() for op in ops}
    ordered, pending = [], [op for op in reversed(graph.ops) if op.result.name not in moved]
    while pending:
        ordered.append(pending.pop())
        pending += reversed(followers.get(ordered[-1].result.name, ()))
    return replace(graph, ops=tuple(ordered))


class _Facts:
    def __init__(self, nodes: Nodes) -> None:
        graph = nodes.graph
        self.constants = {constant.value: constant for constant in graph.constants}
        self.state = {item.value: item for item in graph.state}
        self.static = set(self.constants)
        self.weights = {*graph.stored, *graph.weight_inputs}
        for op in graph.ops:
            sources = [operand.value for operand in op.operands]
            if self.weights.issuperset(sources):
                self.weights.add(op.result)
                if self.static.issuperset(sources):
                    self.static.add(op.result)
        # What goes into a matmul or a lookup as a weight, even if it is only filled with a number
        self.multiplied: set[Value] = set()
        self.positions: set[Value] = set()
        for op in reversed(graph.ops):
            sources = [operand.value for operand in op.operands if operand.value in self.static]
            if sources and (op.result in self.multiplied or op.has_dot or has_lookups(op)):
                self.multiplied.update(sources)
            if sources and (op.result in self.positions or has_lookups(op)):
                self.positions.update(value for value in sources if value.dtype.is_integer)
        self.results = [nodes.numbers[value.name] for value in graph.outputs.values()]
        self.placeholders: dict[str, tuple[str, ...]] = {}


class _Block:
    """One run as a loop. Raises NotALoopError if that would compute anything else, or hide a constant from folding."""

    def __init__(self, nodes: Nodes, facts: _Facts, run: Periodic, number: int) -> None:
        self._nodes, self._facts, self.run, self._number = nodes, facts, run, number
        self.inputs: list[Value] = []
        self.weight_inputs: list[Value] = []
        self.outputs: dict[str, Value] = {}
        self.numbers: list[Constant] = []
        self.stored: dict[Value, tuple[Constant | State, int]] = {}  # What stands for each turn's own, and that turn
        self.leaving: dict[Value, Value] = {}  # How later ops read the turns' results
        self.continuing: dict[tuple[Value, Value], Value] = {}  # The same by reader, for the ops of the turn after
        self._names: dict[str, tuple[str, ...]] = {}
        self._carries: dict[int, tuple[Carry, Value]] = {}  # By the place of the next value
        self._entries: list[str] = []
        self._slices: dict[str, tuple[Access, ...]] = {}
        self._exits: list[str] = []
        self._outer: dict[Column, Value] = {}
        self._results: dict[int, Value] = {}

        self._sources = nodes.sources[run.start : run.stop].reshape(run.turns, run.period, -1)
        steps = self._sources - self._sources[0]
        self._is_shared = (steps == 0).all(0)
        self._is_near = (steps == run.period * np.arange(run.turns)[:, None, None]).all(0)
        self._is_near &= self._sources[0] >= max(run.start - run.period, nodes.leaves)
        self._hoisted = self._slicing_places()
        self.ops = [self._op(place) for place in range(run.period) if place not in self._hoisted]
        if not self._carries or len(self._entries) >= len(self.ops):
            raise NotALoopError("it would save nothing")
        hoisted = sorted(number for place in self._hoisted for number in self._column(place))
        self.before = [nodes.op(number) for number in hoisted]
        if any(operand.value in self.stored for op in self.before for operand in op.operands):
            raise NotALoopError("the turns slice their own weights differently")
        self._add_exits()

    def repeat(self) -> Repeat:
        keys = {key: self.stored[v][1] for key, v in self._nodes.graph.state_dict.items() if v in self.stored}
        carries = tuple(carry for carry, _ in self._carries.values())
        return Repeat(
            self.run.turns, carries, tuple(self._entries), self._slices, tuple(self._exits), self._names, keys
        )

    def _column(self, place: int) -> Column:
        return tuple(range(self.run.start + place, self.run.stop, self.run.period))

    def _turns(self, place: int) -> Sequence[Op]:
        first = self.run.start + place - self._nodes.leaves
        return self._nodes.graph.ops[first : self.run.stop - self._nodes.leaves : self.run.period]

    def _slicing_places(self) -> set[int]:
        """The places of views whose offsets differ by turn, such as x[t], and of what they read. They stay outside."""
        pending = []
        for place in range(self.run.period):
            first, *others = self._turns(place)
            if first.is_view and any(op.form.accesses != first.form.accesses for op in others):
                pending.append(place)
        found = set(pending)
        while pending:
            place = pending.pop()
            for slot, source in enumerate(self._sources[0, place].tolist()):
                if self._is_near[place, slot] and source >= self.run.start:
                    pending += {source - self.run.start} - found
                    found.add(source - self.run.start)
                elif self._sources[:, place, slot].max() >= self.run.start:
                    raise NotALoopError("the turns slice a carry differently")
        return found

    def _placeholder(self, names: tuple[str, ...]) -> str:
        placeholder = f"{{{names[0]}}}"
        while self._facts.placeholders.setdefault(placeholder, names) != names:
            placeholder = f"{{{placeholder}}}"
        self._names[placeholder] = names
        return placeholder

    def _value(self, column: Column, suffix: str = "") -> Value:
        values = [self._nodes.values[number] for number in column]
        return Value(
            self._placeholder(tuple([value.name for value in values])) + suffix, values[0].shape, values[0].dtype
        )

    def _result(self, place: int) -> Value:
        if place not in self._results:
            self._results[place] = self._value(self._column(place))
        return self._results[place]

    def _op(self, place: int) -> Op:
        turns, result = self._turns(place), self._result(place)
        first = turns[0]
        if is_full(first) and first.result in self._facts.multiplied:
            raise NotALoopError("weights that are filled alike would become one")
        operands = [Operand(self._source(place, slot), operand.access) for slot, operand in enumerate(first.operands)]
        body = list(first.body)
        for at, step in enumerate(body if any(op.form is not first.form for op in turns) else ()):
            if step.fn == "const" and len({repr(op.body[at].value) for op in turns}) > 1:
                if first.result in self._facts.positions:
                    raise NotALoopError("known positions would no longer make a lookup a plain access")
                number = Value(f"{result.name}.number{at}", (), step.dtype)
                reads = [partial(np.array, op.body[at].value, step.dtype.carrier) for op in turns]
                self.numbers.append(Constant(number, reader_by_turn(reads), repeat=self._number))
                body[at] = replace(step, fn="load", value=len(operands))
                operands.append(Operand(number, Access(())))
        layers = zip(*(op.layers for op in turns))
        names = tuple(each[0] if len(set(each)) == 1 else self._placeholder(each) for each in layers)
        return Op(result, first.sizes, tuple(operands), tuple(body), names, first.useful)

    def _source(self, place: int, slot: int) -> Value:
        first = int(self._sources[0, place, slot])
        if self._is_shared[place, slot] and first < self.run.start:
            return self._nodes.values[first]
        origin = (first - self.run.start) % self.run.period
        if self._is_near[place, slot] and origin not in self._hoisted:
            return self._result(origin) if first >= self.run.start else self._carry(origin)
        column = tuple(self._sources[:, place, slot].tolist())
        if column not in self._outer:
            if len(set(column)) < len(column) or (max(column) >= self.run.start and not self._is_near[place, slot]):
                raise NotALoopError("the turns do not read alike")
            self._outer[column] = self._own(column) or self._entry(column)
        return self._outer[column]

    def _carry(self, place: int) -> Value:
        if place not in self._carries:
            following, initial = self._result(place), self._nodes.values[self.run.start + place - self.run.period]
            if self._turns(place)[0].result in self._facts.static:
                raise NotALoopError("a carry follows from constants alone")
            carry = Carry(f"{following.name}:carry")
            self._carries[place] = carry, replace(following, name=carry.current)
            self.inputs += [self._carries[place][1], replace(following, name=carry.final)]
            self.outputs |= {carry.initial: initial, carry.next: following}
        return self._carries[place][1]

    def _own(self, column: Column) -> Value | None:
        """A constant or a state of the block, if nothing but its own turn uses each of `column`."""
        nodes, facts, run = self._nodes, self._facts, self.run
        values, starts = [nodes.values[number] for number in column], np.array(self._column(0))
        is_private = (starts <= nodes.first_use[list(column)]) & (nodes.last_use[list(column)] < starts + run.period)
        if not is_private.all() or any(value in nodes.graph.results and not self._is_idle(value) for value in values):
            return None
        if any(value in self.stored for value in values):
            raise NotALoopError("the turns do not read alike")
        made: Constant | State
        if values[0] in facts.constants:
            made = self._constant(column, [facts.constants[value] for value in values])
            if is_looked_at(values[0].size, made.trainable):
                with suppress(OSError, DojocError):
                    # Known positions make a lookup a plain access, and a tensor of one number becomes that number.
                    if values[0] in facts.positions or any(_is_uniform(facts.constants[value]) for value in values):
                        made.read()  # Raises if they differ by turn
        elif values[0] in facts.state:
            items = [facts.state[value] for value in values]
            initial = self._constant(column, [item.initial for item in items])
            updates = tuple(nodes.numbers[item.update.name] for item in items)
            place = updates[0] - run.start
            if updates != column and (updates != self._column(place) or place in self._hoisted):
                return None
            made = replace(
                items[0], initial=initial, update=initial.value if updates == column else self._result(place)
            )
        else:
            return None
        self.stored |= {value: (made, turn) for turn, value in enumerate(values)}
        return made.value

    def _is_idle(self, value: Value) -> bool:
        """Whether it is a result only as a state that is its own update."""
        graph = self._nodes.graph
        updated = [item.value for item in graph.state if item.update == value]
        return updated == [value] and value not in graph.outputs.values()

    def _constant(self, column: Column, constants: Sequence[Constant]) -> Constant:
        read = reader_by_turn([constant.read for constant in constants])
        return Constant(self._value(column), read, constants[0].trainable, self._number)

    def _entry(self, column: Column) -> Value:
        values = [self._nodes.values[number] for number in column]
        is_sliced = max(column) >= self.run.start
        if any(value in self._facts.static and not (is_sliced and value.dtype.is_float) for value in values):
            raise NotALoopError("constants would no longer be known to be constant")
        entry = self._value(column, f":entry{self._number}.{len(self.inputs)}")
        self.inputs.append(entry)
        self.weight_inputs += [entry] * self._facts.weights.issuperset(values)
        parts = [part for value in values if (part := self._as_part(value))]
        if len(parts) == len(values) and all(part.value == parts[0].value for part in parts):
            self._slices[entry.name] = tuple(part.access for part in parts)
            self.outputs[entry.name] = parts[0].value
        else:
            self._entries.append(entry.name)
            self.outputs |= {at_turn(entry.name, turn): value for turn, value in enumerate(values)}
        return entry

    def _as_part(self, value: Value) -> Operand | None:
        """What a chain of views reads, as far back as the one that takes a part of a larger tensor."""
        producers, part = self._nodes.graph.producers, None
        while (view := producers.get(part.value if part else value)) and view.is_view:
            part = through_view(part, value.shape, view) if part else normalize(view.operands[0], value.shape)
            if part is None or part.value.size > value.size:
                return part
        return None

    def _add_exits(self) -> None:
        nodes, run = self._nodes, self.run
        if any(value in self.stored for value in self.outputs.values()):
            raise NotALoopError("the turns do not read alike")
        later = nodes.sources[run.stop :]
        rows, slots = np.nonzero((later >= run.start) & (later < run.stop))
        taken = [*self._facts.results]
        taken += [nodes.numbers[item.update.name] for item in nodes.graph.state if item.value not in self.stored]
        for reader, slot, source in zip((rows + run.stop).tolist(), slots.tolist(), later[rows, slots].tolist()):
            place, before = (source - run.start) % run.period, reader - run.period
            is_like_a_turn = before < run.stop and nodes.sources[before, slot] == source - run.period
            if place in self._carries and source >= run.stop - run.period and is_like_a_turn:
                self.continuing[nodes.values[reader], nodes.values[source]] = self._final(place)
            else:
                taken.append(source)
        exits: dict[int, list[int]] = {}
        for source in sorted({source for source in taken if run.start <= source < run.stop}):
            turn, place = divmod(source - run.start, run.period)
            if place not in self._hoisted:
                exits.setdefault(place, []).append(turn)
        for place, turns in exits.items():
            result, column = self._result(place), self._turns(place)
            if any(column[turn].result in self._facts.static for turn in turns):
                raise NotALoopError("constants would no longer be known to be constant")
            if place in self._carries and turns == [run.turns - 1]:
                self.leaving[column[-1].result] = self._final(place)
                continue
            name = f"{result.name}:exit"
            self._exits.append(name)
            self.outputs[name] = result
            for turn in turns:
                self.inputs.append(replace(result, name=at_turn(name, turn)))
                self.leaving[column[turn].result] = self.inputs[-1]

    def _final(self, place: int) -> Value:
        return replace(self._result(place), name=self._carries[place][0].final)


def _is_uniform(constant: Constant) -> bool:
    return constant.value.size > 1 and bool(((array := np.asarray(constant.read())) == array.flat[0]).all())


def _assembled(nodes: Nodes, blocks: Sequence[_Block]) -> Graph:
    graph = nodes.graph
    leaving = {old: new for block in blocks for old, new in block.leaving.items()}
    continuing = {pair: new for block in blocks for pair, new in block.continuing.items()}
    stored = {old: made for block in blocks for old, (made, _) in block.stored.items()}

    def reading(op: Op) -> Op:
        values = [continuing.get((op.result, o.value)) or leaving.get(o.value, o.value) for o in op.operands]
        return op if all(v is o.value for v, o in zip(values, op.operands)) else op.alike(op.result, values, op.layers)

    ops: list[Op] = []
    done = 0
    for block in sorted(blocks, key=lambda block: block.run.start):
        ops += [*graph.ops[done : block.run.start - nodes.leaves], *block.before, *block.ops]
        done = block.run.stop - nodes.leaves
    outputs = {**graph.outputs, **{name: value for block in blocks for name, value in block.outputs.items()}}
    constants = [*(stored.get(c.value, c) for c in graph.constants), *(n for block in blocks for n in block.numbers)]
    state = [stored.get(s.value) or replace(s, update=leaving.get(s.update, s.update)) for s in graph.state]
    return replace(
        graph,
        inputs=(*graph.inputs, *(value for block in blocks for value in block.inputs)),
        constants=tuple(each for each in dict.fromkeys(constants) if isinstance(each, Constant)),
        ops=tuple(map(reading, (*ops, *graph.ops[done:]))),
        outputs={name: leaving.get(value, value) for name, value in outputs.items()},
        state=tuple(each for each in dict.fromkeys(state) if isinstance(each, State)),
        weight_inputs=graph.weight_inputs.union(*(block.weight_inputs for block in blocks)),
        state_dict={key: stored[value].value if value in stored else value for key, value in graph.state_dict.items()},
        repeats=tuple(block.repeat() for block in blocks),
    )
