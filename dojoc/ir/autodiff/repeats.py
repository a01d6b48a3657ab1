"""The backward walk over a graph with repeats. The gradient of a loop is a loop over the same turns, in reverse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dojoc.ir.autodiff.reverse import Gradients
from dojoc.ir.autodiff.steps import active_steps
from dojoc.ir.builder import Tensor
from dojoc.ir.graph import Graph, Op, Value
from dojoc.ir.ops import full, view
from dojoc.ir.repeat import Carry, NotALoopError, Repeat, at_turn
from dojoc.ir.sweeps import Link, Sweeps, with_links_as_ops
from dojort.kernel.access import Access, Index


def gradients_of(objective: Tensor, wrt: Sequence[Tensor], model: Graph) -> tuple[list[Tensor | None], Graph]:
    """The gradients of a scalar that was built after resuming `model`, by some of its inputs or stored values.

    Also gives all that has been built, with the model's outputs and its repeats, which gain the backward loops.
    """
    builder = objective.builder
    forward = replace(builder.finish({}), outputs=model.outputs, repeats=model.repeats)
    sweeps = Sweeps(forward)
    walk = _Walk(objective, forward, sweeps, {x.value for x in wrt if x.dtype.is_float})
    repeats = list(forward.repeats)
    for sweep in reversed(sweeps.order):
        if sweep.repeat is None:
            walk.through(sweep.ops)
        elif repeats[sweep.repeat] is forward.repeats[sweep.repeat]:
            with builder.layer(*sweep.ops[0].layers):
                repeats[sweep.repeat] = walk.through_loop(repeats[sweep.repeat], sweep.ops)
        else:
            raise NotALoopError("the forward pass sweeps a repeat twice")
    built = replace(builder.finish({}), outputs=walk.outputs, repeats=tuple(repeats))
    return [walk.found.get(x.value) for x in wrt], built


class _Walk(Gradients):
    def __init__(self, objective: Tensor, forward: Graph, sweeps: Sweeps, active: set[Value]) -> None:
        super().__init__()
        self.outputs = dict(forward.outputs)
        self._builder, self._members, self._active = objective.builder, sweeps.members, active
        self._links = sweeps.links
        self._inputs = {value.name: value for value in forward.inputs}
        self._totals: dict[Value, Carry] | None = None  # In a loop, the running gradients of what all turns share
        for op in with_links_as_ops(forward).ops:
            if op.result not in active and op.result.dtype.is_float and active_steps(op, active)[-1]:
                active.add(op.result)
        self.add(objective.value, full(self._builder, (), 1, objective.dtype))

    def add(self, value: Value, gradient: Tensor) -> None:
        if value not in self._active:
            return
        if self._totals is not None and value not in self._members and value not in self._totals:
            so_far = self.found.get(value) or full(self._builder, value.shape, 0, value.dtype)
            self._totals[value], self.found[value] = self._carry(f"{value.name}:total{len(self.outputs)}", so_far)
        super().add(value, gradient)

    def through(self, ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            if op.result in self.found:
                self.pull_back(op, active_steps(op, self._active))

    def through_loop(self, repeat: Repeat, ops: Sequence[Op]) -> Repeat:
        """A turn that got zeros for want of a gradient would decay weights that should rest. So all must get one."""
        found, inputs, turns = self.found, self._inputs, range(repeat.turns)
        totals: dict[Value, Carry] = {}
        self._totals = totals
        entries = []
        for name in repeat.exits:
            given = [found[value] for turn in turns if (value := inputs.get(at_turn(name, turn))) in found]
            if len(given) not in (0, repeat.turns):
                raise NotALoopError("only some turns reach the loss")
            if given:
                entries.append(f"{name}:gradient")
                self.outputs |= {at_turn(entries[-1], turn): x.value for turn, x in enumerate(given)}
                self.add(self.outputs[name], self._input(entries[-1], given[0]))
        mirrors = {}
        for carry in repeat.carries:
            if inputs[carry.final] in found:
                mirrors[carry], current = self._carry(f"{carry.current}:gradient", found[inputs[carry.final]])
                self.add(self.outputs[carry.next], current)
        self.through(ops)
        self._totals = None
        if any((inputs[carry.current] in found) != (carry in mirrors) for carry in repeat.carries):
            raise NotALoopError("only some turns reach the loss")

        for value, total in totals.items():
            found[value] = self._final(total, found[value])
        for carry, mirror in mirrors.items():
            self.add(self.outputs[carry.initial], self._final(mirror, found[inputs[carry.current]]))
        exits = []
        for name in (*repeat.entries, *repeat.slices):
            if gradient := found.get(inputs[name]):
                link = self._links[inputs[name]]
                if link.accesses:
                    gradient, link = _laid_out_as_source(gradient, link)
                exits.append(f"{name}:gradient")
                self.outputs[exits[-1]] = gradient.value
                for turn in reversed(turns):
                    part = self._input(at_turn(exits[-1], turn), gradient)
                    if link.accesses:
                        found[part.value] = part
                        self.pull_back(link.view(turn, part.value, ops[0].layers), [True])
                    else:
                        self.add(link.sources[turn], part)
        carries = (*repeat.carries, *mirrors.values(), *totals.values())
        return replace(repeat, carries=carries, entries=(*repeat.entries, *entries), exits=(*repeat.exits, *exits))

    def _carry(self, name: str, initial: Tensor) -> tuple[Carry, Tensor]:
        carry = Carry(name, reverse=True)
        self.outputs[carry.initial] = initial.value
        return carry, self._input(carry.current, initial)

    def _final(self, carry: Carry, following: Tensor) -> Tensor:
        self.outputs[carry.next] = following.value
        return self._input(carry.final, following)

    def _input(self, name: str, like: Tensor) -> Tensor:
        return self._builder.input(name, like.shape, like.dtype)


def _laid_out_as_source(part: Tensor, link: Link) -> tuple[Tensor, Link]:
    """Gives x[t] the dimension that it dropped, inside the loop. Outside, it then takes no more than padding."""
    indexes = link.accesses[0].indexes
    places = {factor: at for at, index in enumerate(indexes) for factor, _ in index.terms}
    is_plain = sum(len(index.terms) for index in indexes) == len(set(places.values())) == len(places)
    is_spread = any(length > 1 and dim not in places for dim, length in enumerate(part.shape))
    if not is_plain or is_spread or len({tuple(index.terms for index in a.indexes) for a in link.accesses}) > 1:
        return part, link
    shape = [part.shape[index.terms[0][0]] if index.terms else 1 for index in indexes]

    def moved(access: Access) -> Access:
        return Access(tuple(Index(i.dims, tuple((places[f], c) for f, c in i.terms), i.offset) for i in access.indexes))

    laid_out = view(part, shape, Access.plain([places.get(dim) for dim in range(part.rank)]))
    return laid_out, replace(link, accesses=tuple(map(moved, link.accesses)))
