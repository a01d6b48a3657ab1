"""Stamps out the turns of every repeat, each under its own names. They share their sizes, bodies and accesses."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from itertools import repeat as same
from typing import TypeVar

from dojoc.ir.graph import Constant, Graph, Op, Operand, State, Value
from dojoc.ir.repeat import at_turn, placeholder_of, read_in_turn
from dojoc.ir.sweeps import Sweeps, own_outputs
from dojoc.passes.inline import has_lookups, inline, is_collective, is_concatenation, is_elementwise, overhangs
from dojoc.passes.views import absorb_views
from dojort.dtypes import Scalar, convert
from dojort.errors import DojocError
from dojort.kernel.body import Step

_Stored = TypeVar("_Stored", Constant, State)


def unroll(graph: Graph) -> Graph:
    flat, seams = unroll_with_seams(graph)
    return _with_early_concatenations(flat, seams) if any(repeat.exits for repeat in graph.repeats) else flat


def _with_early_concatenations(graph: Graph, seams: set[Value]) -> Graph:
    """Stacks each few steps of a scan once nothing else reads them, so that it overlaps the steps that follow."""
    places: dict[Value, float] = {op.result: place for place, op in enumerate(graph.ops)}
    updates = {item.update for item in graph.state}
    for op in graph.ops:
        sources = [operand.value for operand in op.operands]
        if op.result not in updates and not seams.isdisjoint(sources) and is_concatenation(op):
            others = (reader.result for source in sources for reader in graph.consumers[source] if reader is not op)
            places[op.result] = min(places[op.result], max(places.get(each, -1) for each in (*sources, *others)) + 0.5)
    return replace(graph, ops=tuple(sorted(graph.ops, key=lambda op: places[op.result])))


def unroll_with_seams(graph: Graph) -> tuple[Graph, set[Value]]:
    """Also gives the values that crossed a loop's boundary, which no pass could see both sides of."""
    if not graph.repeats:
        return graph, set()
    stamper = _Stamper(graph)
    flat = stamper.graph()
    ends = {end for link in stamper.links.values() for end in (link.value, *link.sources)}
    seams = {value for end in ends for value in stamper.column(end)}
    if views := {op.result: op for op in flat.ops if op.result in seams and op.is_view}:
        seams.update(view.operands[0].value for view in views.values())
        flat = replace(flat, ops=tuple(op if op.result in views else _through(op, views) for op in flat.ops))
    return flat.pruned(), seams


def _through(op: Op, views: dict[Value, Op]) -> Op:
    """A concatenation cannot absorb a view that adds the dimension along which it joins, but it can inline one."""
    if not any(operand.value in views for operand in op.operands):
        return op
    op = absorb_views(op, views)
    return inline(op, views) if any(operand.value in views for operand in op.operands) and is_elementwise(op) else op


def stamp(graph: Graph) -> Graph:
    """Quicker than `unroll`, but a view that crosses a boundary stays an op."""
    return _Stamper(graph).graph().pruned() if graph.repeats else graph


def numbers_of(graph: Graph) -> dict[Value, Constant]:
    """The constants that are one number in each turn. They are written into the bodies that load them."""
    return {c.value: c for c in graph.constants if c.repeat is not None and c.value.size == 1 and not c.trainable}


class _Stamper:
    def __init__(self, graph: Graph) -> None:
        sweeps = Sweeps(graph)
        self._graph, self._order, self._members, self.links = graph, sweeps.order, sweeps.members, sweeps.links
        self._placeholders = {key: names for repeat in graph.repeats for key, names in repeat.names.items()}
        self._unread_slices = {value: link for value, link in self.links.items() if link.accesses}
        self._numbers = numbers_of(graph)
        self._columns: dict[Value, list[Value]] = {}
        self._exit_turns = {
            at_turn(name, turn): turn for each in graph.repeats for name in each.exits for turn in range(each.turns)
        }
        self._taken = {value.name for value in (*graph.inputs, *graph.stored, *graph.producers)}

    def graph(self) -> Graph:
        graph, ops = self._graph, []
        for sweep in self._order:
            turns = list(zip(*(column for op in sweep.ops for column in (*self._slices(op), self._stamped(op)))))
            ops += [op for turn in (reversed(turns) if sweep.reverse else turns) for op in turn]
        state = [
            (
                item.initial.repeat,
                [State(*pair, item.persistent) for pair in zip(initials, self._for(item.update, len(initials)))],
            )
            for item in graph.state
            if (initials := self._constants(item.initial))
        ]
        turn_of = {key: turn for repeat in graph.repeats for key, turn in repeat.keys.items()}
        return replace(
            graph,
            inputs=tuple(value for value in graph.inputs if value not in self.links),
            constants=tuple(_by_turn([(c.repeat, self._constants(c)) for c in graph.constants])),
            ops=tuple(ops),
            outputs={name: self.column(value)[0] for name, value in own_outputs(graph).items()},
            state=tuple(_by_turn(state)),
            weight_inputs=graph.weight_inputs.difference(self.links),
            state_dict={key: self.column(value)[turn_of.get(key, 0)] for key, value in graph.state_dict.items()},
            sections=(),
            repeats=(),
        )

    def column(self, value: Value) -> list[Value]:
        """What it is in each turn, or just once if it is in no block."""
        if value not in self._columns:
            turns = self._turns(value)
            if value in self.links and not self.links[value].accesses:
                self._columns[value] = [self._linked(value, turn) for turn in range(turns)]
            elif value not in self._members and placeholder_of(value.name) not in self._placeholders:
                self._columns[value] = [value]
            else:
                names = self._names(value.name, turns) or [f"{value.name}@{turn}" for turn in range(turns)]
                self._columns[value] = [Value(self._unique(name), value.shape, value.dtype) for name in names]
        return self._columns[value]

    def _turns(self, value: Value) -> int:
        return self._graph.repeats[self._members[value]].turns if value in self._members else 1

    def _for(self, value: Value, turns: int) -> list[Value]:
        return self.column(value) * (1 if value in self._members else turns)

    def _linked(self, value: Value, turn: int) -> Value:
        while (link := self.links.get(value)) and not link.accesses:
            turns = self._graph.repeats[link.repeat].turns
            if link.reverse is None:
                value, turn = (
                    (link.sources[turn], 0) if link.is_inside else (link.sources[0], self._exit_turns[value.name])
                )
            elif link.is_inside:
                turn += 1 if link.reverse else -1
                value = link.sources[0 <= turn < turns]
            else:
                value, turn = link.sources[1], 0 if link.reverse else turns - 1
        return self.column(value)[turn if value in self._members else 0]

    def _names(self, name: str, turns: int) -> list[str] | None:
        """What was moved out of its block goes by the first turn's name."""
        placeholder = placeholder_of(name)
        if (names := self._placeholders.get(placeholder)) is None:
            return None
        suffix = name[len(placeholder) :]
        return [each + suffix for each in (names if len(names) == turns else names[:1] * turns)]

    def _unique(self, name: str) -> str:
        while name in self._taken:
            name += "#"
        self._taken.add(name)
        return name

    def _constants(self, constant: Constant) -> list[Constant]:
        return [
            Constant(
                value,
                constant.read if constant.repeat is None else partial(read_in_turn, constant.read, turn),
                constant.trainable,
            )
            for turn, value in enumerate(self.column(constant.value))
        ]

    def _slices(self, reader: Op) -> Iterator[list[Op]]:
        """The views that it is the first to read."""
        for operand in reader.operands:
            if link := self._unread_slices.pop(operand.value, None):
                results, link = self.column(link.value), replace(link, sources=tuple(self.column(link.sources[0])))
                yield list(map(link.view, range(len(results)), results, self._layers(reader, len(results))))

    def _layers(self, op: Op, turns: int) -> Iterator[tuple[str, ...]]:
        names = [self._names(layer, turns) or [layer] * turns for layer in op.layers]
        return map(tuple, map(dict.fromkeys, zip(*names))) if names else same(())

    def _stamped(self, op: Op) -> list[Op]:
        results = self.column(op.result)
        turns = len(results)
        numbers = self._inlined_numbers(op, turns)
        sources = [self._for(operand.value, turns) for slot, operand in enumerate(op.operands) if slot not in numbers]
        read = zip(*sources) if sources else same(())
        layers = self._layers(op, turns)
        if not numbers:
            return list(map(op.alike, results, read, layers))
        accesses = [operand.access for slot, operand in enumerate(op.operands) if slot not in numbers]
        operands = (tuple(map(Operand, values, accesses)) for values in read)
        return list(map(Op, results, same(op.sizes), operands, _with_numbers(op, numbers), layers, same(op.useful)))

    def _inlined_numbers(self, op: Op, turns: int) -> dict[int, list[Scalar]]:
        """By operand, each turn's number."""
        found = {}
        for slot, operand in enumerate(op.operands):
            if (constant := self._numbers.get(operand.value)) is None or has_lookups(op) or overhangs(op, operand):
                continue
            fed = (op.body[arg] for step in op.body if is_collective(step) for arg in step.args)
            if not any(step.fn == "load" and step.value == slot for step in fed):
                try:
                    arrays = [read_in_turn(constant.read, turn) for turn in range(turns)]
                except (OSError, DojocError):  # Whoever needs the data will meet this error; timing does not.
                    continue
                found[slot] = [convert(array, operand.value.dtype).item() for array in arrays]
        return found


def _with_numbers(op: Op, numbers: dict[int, list[Scalar]]) -> Iterator[tuple[Step, ...]]:
    kept = [slot for slot in range(len(op.operands)) if slot not in numbers]
    loads = {at: step.number for at, step in enumerate(op.body) if step.fn == "load"}
    body = [replace(s, value=kept.index(s.number)) if loads.get(at) in kept else s for at, s in enumerate(op.body)]
    for turn in zip(*numbers.values()):
        given = dict(zip(numbers, turn))
        for at, slot in loads.items():
            if slot in given:
                body[at] = Step("const", op.body[at].dtype, value=given[slot])
        yield tuple(body)


def _by_turn(columns: list[tuple[int | None, list[_Stored]]]) -> Iterator[_Stored]:
    """Neighbours of one repeat come turn by turn, as a model lists its layers' weights."""
    for _, group in groupby(columns, key=lambda column: column[0]):
        for turn in zip(*(items for _, items in group)):
            yield from turn
