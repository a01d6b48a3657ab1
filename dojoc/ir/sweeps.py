"""Which ops of a graph with repeats run in which loop, and in what order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from dojoc.ir.builder import broadcast_access
from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.ir.repeat import NotALoopError, at_turn
from dojort.kernel.access import Access
from dojort.kernel.body import Step


@dataclass(frozen=True)
class Sweep:
    """Ops that run once if `repeat` is None, and otherwise in each turn. A training step sweeps a repeat twice."""

    ops: list[Op]
    repeat: int | None = None
    reverse: bool = False


@dataclass(frozen=True)
class Link:
    """An input on a repeat's boundary, and the outputs that feed it."""

    value: Value
    sources: tuple[Value, ...]
    repeat: int
    is_inside: bool  # A carry's current value, an entry or a slice, rather than a carry's final value or an exit
    reverse: bool | None = None  # Of a carry, whose sources are its initial and its next value
    accesses: tuple[Access, ...] = ()  # Of a slice

    def view(self, turn: int, result: Value, layers: tuple[str, ...]) -> Op:
        """The op that a slice stands for."""
        operand = Operand(self.sources[0], self.accesses[turn])
        return Op(result, result.shape, (operand,), (Step("load", result.dtype, value=0),), layers)


def links_of(graph: Graph) -> dict[Value, Link]:
    inputs, outputs = {value.name: value for value in graph.inputs}, graph.outputs
    links = []
    for number, repeat in enumerate(graph.repeats):
        turns = range(repeat.turns)
        for carry in repeat.carries:
            ends = outputs[carry.initial], outputs[carry.next]
            links.append(Link(inputs[carry.current], ends, number, True, carry.reverse))
            links.append(Link(inputs[carry.final], ends, number, False, carry.reverse))
        for name in repeat.entries:
            links.append(Link(inputs[name], tuple(outputs[at_turn(name, turn)] for turn in turns), number, True))
        for name, accesses in repeat.slices.items():
            links.append(Link(inputs[name], (outputs[name],), number, True, accesses=accesses))
        for name in repeat.exits:
            taken = (inputs.get(at_turn(name, turn)) for turn in turns)
            links += [Link(value, (outputs[name],), number, False) for value in taken if value]
    return {link.value: link for link in links}


def own_outputs(graph: Graph) -> dict[str, Value]:
    """The outputs that are on no repeat's boundary."""
    boundary: set[str] = set()
    for repeat in graph.repeats:
        boundary.update(
            repeat.exits, repeat.slices, (key for carry in repeat.carries for key in (carry.initial, carry.next))
        )
        boundary.update(at_turn(name, turn) for name in repeat.entries for turn in range(repeat.turns))
    return {name: value for name, value in graph.outputs.items() if name not in boundary}


class Sweeps:
    """Keeps the order of the ops, but holds a block's back until its section ends or something needs its results.

    Raises NotALoopError if they cannot run as loops.
    """

    def __init__(self, graph: Graph) -> None:
        self.links = links_of(graph)
        self.order: list[Sweep] = []
        # The repeat of each value that differs by turn
        self.members = {value: link.repeat for value, link in self.links.items() if link.is_inside}
        stored = (*graph.constants, *(item.initial for item in graph.state))
        self.members |= {each.value: each.repeat for each in stored if each.repeat is not None}
        self._to_come = set(graph.producers)
        self._held: list[dict[Value, Op]] = [{} for _ in graph.repeats]
        self._running: set[Value] = set()
        self._settled: set[Value] = set()
        for section in graph.section_ops:
            for op in section:
                self._add(op)
            for number in range(len(graph.repeats)):
                self._run(number)
        for value in own_outputs(graph).values():
            self._settle_once(value)
        for item in graph.state:
            if item.initial.repeat is None or self.members.get(item.update) != item.initial.repeat:
                self._settle_once(item.update)

    def _add(self, op: Op) -> None:
        repeats = set()
        for operand in op.operands:
            if operand.value in self.members:
                repeats.add(self.members[operand.value])
            elif operand.value in self.links:
                self._settle_once(operand.value)
        self._to_come.discard(op.result)
        if len(repeats) > 1:
            raise NotALoopError(f"{op.result.name!r} mixes the turns of two repeats")
        if repeats:
            number = self.members[op.result] = repeats.pop()
            self._held[number][op.result] = op
        elif self.order and self.order[-1].repeat is None:
            self.order[-1].ops.append(op)
        else:
            self.order.append(Sweep([op]))

    def _settle_once(self, value: Value) -> None:
        """Runs what is needed for a value that has to be the same for all turns."""
        if value in self.members:
            raise NotALoopError(f"{value.name!r} differs by turn, but is used outside its loop")
        self._settle(value)

    def _settle(self, value: Value) -> None:
        if value in self._to_come or value in self._running:
            raise NotALoopError(f"{value.name!r} is needed before it is computed")
        if value in self.members and value in self._held[self.members[value]]:
            self._run(self.members[value])
        elif (link := self.links.get(value)) and value not in self._settled:
            self._settled.add(value)
            for source in self._take_outer_sources(link):
                self._settle(source)

    def _take_outer_sources(self, link: Link) -> tuple[Value, ...]:
        """Settles the sources that lie before the loop, and gives those that its block may compute."""
        outer = 1 if link.reverse is not None else len(link.sources) * link.is_inside
        for source in link.sources[:outer]:
            self._settle_once(source)
        if any(self.members.get(source, link.repeat) != link.repeat for source in link.sources):
            raise NotALoopError(f"{link.value.name!r} mixes the turns of two repeats")
        return link.sources[outer:]

    def _run(self, number: int) -> None:
        held, self._held[number] = self._held[number], {}
        if not held:
            return
        self._running.update(held)
        directions = set()
        pending = [operand.value for op in held.values() for operand in op.operands]
        while pending:
            if (link := self.links.get(pending.pop())) and link.is_inside and link.value not in self._settled:
                self._settled.add(link.value)
                for source in self._take_outer_sources(link):
                    if source in held or (source in self.links and source in self.members):
                        directions.add(link.reverse)
                        pending.append(source)
                    else:
                        self._settle(source)
        if len(directions) > 1:
            raise NotALoopError("a block needs both the turn before it and the turn after it")
        self._running.difference_update(held)
        self.order.append(Sweep(list(held.values()), number, True in directions))


def with_links_as_ops(graph: Graph) -> Graph:
    """For an analysis that follows values forwards or backwards through the ops, and only ever adds to its findings.

    Links become copies, and a block is listed until every carry can have reached every other. The graph is invalid.
    """
    if not graph.repeats:
        return graph
    sweeps = Sweeps(graph)
    copies = [
        list(_copies(each for each in sweeps.links.values() if each.repeat == n)) for n in range(len(graph.repeats))
    ]
    ops: list[Op] = []
    for sweep in sweeps.order:
        if sweep.repeat is None:
            ops += sweep.ops
        else:
            repeat = graph.repeats[sweep.repeat]
            carries = sum(carry.reverse == sweep.reverse for carry in repeat.carries)
            ops += (copies[sweep.repeat] + sweep.ops) * min(repeat.turns, carries + 1) + copies[sweep.repeat]
    inputs = tuple(value for value in graph.inputs if value not in sweeps.links)
    return replace(graph, inputs=inputs, ops=tuple(ops), outputs=own_outputs(graph), repeats=())


def _copies(links: Iterable[Link]) -> Iterable[Op]:
    for link in links:
        shape = link.value.shape
        access, body = broadcast_access(shape, len(shape)), (Step("load", link.value.dtype, value=0),)
        yield from (Op(link.value, shape, (Operand(source, access),), body) for source in link.sources)
