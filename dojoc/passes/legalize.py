"""Makes every update of state safe to do in place, and orders the ops to keep little memory live."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate

from dojoc.ir.graph import Graph, Op, Value
from dojoc.ir.repeat import NotALoopError
from dojoc.ir.sweeps import Sweep, Sweeps, links_of
from dojoc.passes.accesses import identity_access, normalize
from dojoc.passes.inline import is_concatenation
from dojoc.passes.rewrite import Namer, copy_op

# Scalars derived from state (Adam's bias corrections) run early, or every update would wait for their turn.
_NEGLIGIBLE_BYTES = 8


def legalize(graph: Graph) -> Graph:
    """Afterwards an update is its state's own value, or the result of an op that may overwrite that value.

    Such an op is no other state's update and no output, reads the old value by the identity access at most, and is the
    last op to read it. No output is a state's old value. With repeats, each sweep becomes a section.
    """
    links = links_of(graph)
    crossing = {value for link in links.values() for value in (link.value, *_viewed(graph, link.sources))}
    if any(item.value in crossing or item.update in crossing for item in graph.state):
        raise NotALoopError("a state that crosses a loop's boundary would have to be copied")
    namer = Namer(graph)
    graph = _with_own_updates(graph, namer)
    graph = replace(graph, ops=_just_in_time(graph))
    sweeps = _sweeps(graph) if graph.repeats else [list(graph.ops)]
    return _Schedule(graph, sweeps, links.keys(), namer).run()


def _viewed(graph: Graph, values: Iterable[Value]) -> Iterator[Value]:
    """The values and what they are views of, which is read directly once the turns are unrolled."""
    for value in values:
        yield value
        if (op := graph.producers.get(value)) and op.is_view:
            yield from _viewed(graph, [op.operands[0].value])


def _sweeps(graph: Graph) -> list[list[Op]]:
    """The ops of each sweep, with no update in an earlier sweep than a reader of its old value."""
    sweeps = [*Sweeps(graph).order, Sweep([])]
    places = {op.result: place for place, sweep in enumerate(sweeps) for op in sweep.ops}
    for item in graph.state:
        if item.update == item.value:
            continue
        last = max(places[value] for value in (item.update, *(op.result for op in graph.consumers[item.value])))
        fitting = [place for place in range(last, len(sweeps)) if sweeps[place].repeat == item.initial.repeat]
        if fitting[:1] != [places[item.update]]:
            if graph.consumers[item.update] or sweeps[places[item.update]].repeat != item.initial.repeat:
                raise NotALoopError(f"the update of {item.value.name!r} cannot wait for the end of a loop")
            sweeps[places[item.update]].ops.remove(graph.producers[item.update])
            sweeps[fitting[0]].ops.append(graph.producers[item.update])
    return [sweep.ops for sweep in sweeps if sweep.ops]


def _copy(graph: Graph, namer: Namer, source: Value) -> Op:
    layers = graph.producers[source].layers if source in graph.producers else ()
    return copy_op(source, namer.value(f"{source.name}.copy", source.shape, source.dtype), layers)


def _with_own_updates(graph: Graph, namer: Namer) -> Graph:
    old_values = {item.value for item in graph.state}
    shown = {v: _copy(graph, namer, v) for v in dict.fromkeys(graph.outputs.values()) if v in old_values}
    outputs = {name: shown[value].result if value in shown else value for name, value in graph.outputs.items()}
    ops, state, taken = [*graph.ops, *shown.values()], [], set(outputs.values())
    for item in graph.state:
        op = graph.producers.get(item.update)
        if item.update != item.value and (op is None or item.update in taken or not _may_overwrite(op, item.value)):
            ops.append(_copy(graph, namer, item.update))
            item = replace(item, update=ops[-1].result)
        taken.add(item.update)
        state.append(item)
    return replace(graph, ops=tuple(ops), outputs=outputs, state=tuple(state))


def _may_overwrite(op: Op, old: Value) -> bool:
    identity = identity_access(old.shape)
    return all(normalize(operand, op.sizes).access == identity for operand in op.operands if operand.value == old)


def _just_in_time(graph: Graph) -> tuple[Op, ...]:
    """The same order, except that ops on nothing but weights come just before their first reader."""
    stored = {*graph.weight_inputs, *graph.stored}
    waiting: dict[Value, Op] = {}
    ordered = []
    for op in graph.ops:
        if op.result not in graph.results and all(operand.value in stored for operand in op.operands):
            stored.add(op.result)
            waiting[op.result] = op
            continue
        pending = [op]
        while pending:
            needed = next((o.value for o in pending[-1].operands if o.value in waiting), None)
            if needed is None:
                ordered.append(pending.pop())
            else:
                pending.append(waiting.pop(needed))
    return (*ordered, *waiting.values())


class _Schedule:
    """List scheduling, sweep by sweep, in which an op that takes no new memory runs as soon as it can."""

    def __init__(self, graph: Graph, sweeps: list[list[Op]], carried: Iterable[Value], namer: Namer) -> None:
        self._graph, self._namer = graph, namer
        self._ops = [op for ops in sweeps for op in ops]
        self._sweeps = [sweep for sweep, ops in enumerate(sweeps) for _ in ops]  # By position
        self._positions = {op.result: position for position, op in enumerate(self._ops)}
        self._temporary = {*self._positions, *carried} - graph.results
        self._updates = {item.value: item.update for item in graph.state}
        self._overwrites = {item.update: item.value for item in graph.state if item.update != item.value}
        self._unread = {value: {op.result for op in readers} for value, readers in graph.consumers.items()}
        self._missing = Counter(op.result for value in graph.producers for op in graph.consumers[value])
        self._changing = {*graph.inputs, *self._updates}
        self._done: dict[Value, Op] = {}
        self._ready: list[tuple[int, bool, int]] = []
        self._blocked: list[tuple[int, int]] = []  # Updates that wait only for readers of the old value

    def run(self) -> Graph:
        for op in self._graph.ops:
            self._offer(op.result)
        while len(self._done) < len(self._ops):
            if self._ready and not (self._blocked and self._blocked[0][0] < self._ready[0][0]):
                self._run_op(self._ops[heapq.heappop(self._ready)[-1]])
            else:
                self._update_through_copy(self._ops[heapq.heappop(self._blocked)[-1]].result)
        state = tuple(replace(item, update=self._updates[item.value]) for item in self._graph.state)
        starts = tuple(accumulate(Counter(self._sweeps).values()))[:-1]
        return replace(
            self._graph, ops=tuple(self._done.values()), state=state, sections=starts or self._graph.sections
        )

    def _offer(self, result: Value) -> None:
        if result in self._done or self._missing[result]:
            return
        position = self._positions[result]
        sweep = self._sweeps[position]
        if result not in self._overwrites:
            heapq.heappush(self._ready, (sweep, self._takes_memory(self._ops[position]), position))
        elif self._unread.get(self._overwrites[result], set()) <= {result}:
            heapq.heappush(self._ready, (sweep, False, position))
        else:
            heapq.heappush(self._blocked, (sweep, position))

    def _takes_memory(self, op: Op) -> bool:
        sources = {operand.value for operand in op.operands}
        producers = self._graph.producers
        if is_concatenation(op) and all(
            source in producers and is_concatenation(producers[source]) for source in sources
        ):
            return True  # The upper levels of a stack would interrupt a scan's steps at uneven distances.
        freed = sum(value.bytes for value in sources & self._temporary if len(self._unread[value]) == 1)
        return op.result.bytes > max(freed, 0 if sources.isdisjoint(self._changing) else _NEGLIGIBLE_BYTES)

    def _run_op(self, op: Op) -> None:
        if op.result in self._done:
            return
        self._done[op.result] = op
        for source in dict.fromkeys(operand.value for operand in op.operands):
            if source in self._changing:
                self._changing.add(op.result)
            unread = self._unread.get(source, set())
            unread.discard(op.result)
            if len(unread) == 1:
                self._offer(next(iter(unread)))
            if len(unread) <= 1 and self._updates.get(source, source) != source:
                self._offer(self._updates[source])
        for reader in self._graph.consumers[op.result]:
            self._missing[reader.result] -= 1
            self._offer(reader.result)

    def _update_through_copy(self, result: Value) -> None:
        """Breaks a cycle, in which a reader of the old value needs the new one: it is kept elsewhere until then."""
        if result in self._done or result not in self._overwrites:
            return
        old = self._overwrites.pop(result)
        copy = copy_op(result, self._namer.value(f"{result.name}.copy", old.shape, old.dtype))
        self._positions[copy.result] = len(self._ops)
        self._sweeps.append(self._sweeps[self._positions[result]])
        self._ops.append(replace(copy, layers=self._ops[self._positions[result]].layers))
        self._overwrites[copy.result], self._updates[old] = old, copy.result
        self._run_op(self._ops[self._positions[result]])
        self._offer(copy.result)
