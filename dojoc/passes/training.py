"""Turns a model into one training step: forward, loss, backward and the optimizer's update."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from dojoc.analysis.roles import written_inputs
from dojoc.ir import ops
from dojoc.ir.autodiff import gradients_of
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Constant, Graph, Op, Operand, State, Value
from dojoc.ir.repeat import NotALoopError, placeholder_of, reader_by_turn
from dojoc.ir.sweeps import Sweeps, own_outputs
from dojoc.passes.accesses import identity_access
from dojoc.passes.losses import objective_of
from dojoc.passes.optimizers import Optimizer, clipping_factor
from dojoc.recipes import Recipe, Rule, plain_recipe
from dojort.dtypes import Array, DType, convert
from dojort.errors import ModelError
from dojort.kernel.body import Step


def training_step(
    graph: Graph,
    optimizer: str | Recipe,
    *,
    loss: str | None = None,
    class_axis: int | None = None,
    loss_scale: float = 1,
    **settings: Any,
) -> Graph:
    """A graph that gives `loss` and any written inputs, and whose state holds the weights and the optimizer's moments.

    `optimizer` is a recipe, or the name of a plain one with its `settings`. It adds an input `lr`, with a default.

    Without `loss`, the first output is the loss. "mse" and "cross-entropy" compare it with a new input `labels` and
    take the mean. For cross-entropy these are int64 class numbers, of which -100 is ignored, shaped like the logits
    without the class axis. The backward pass runs on `loss_scale` times the loss, so that small gradients survive.
    """
    recipe = plain_recipe(optimizer, **settings) if isinstance(optimizer, str) else optimizer
    if recipe.max_grad_norm is not None and graph.repeats:
        raise NotALoopError("no turn can be updated before every turn has its gradients")
    _check_names(graph, ["lr", "labels"] if loss else ["lr"])
    keys = _keys_by_turn(graph)
    rules = {value: rule for value, turns in keys.items() if (rule := _rule(recipe, turns))}
    graph, masters = _weights_as_state(graph, rules)
    builder = Builder.resume(graph)
    weights = [Tensor(builder, masters[value]) for value in rules]
    rate = builder.input("lr", (), DType.F32, np.asarray(recipe.lr, np.float32))
    with builder.layer("optimizer"):
        rate = ops.cast(rate, DType.F64 if any(weight.dtype is DType.F64 for weight in weights) else DType.F32)
        updates = Optimizer(rate, list(rules.values()), recipe.steps_taken)
    with builder.layer("loss"):
        objective = objective_of(builder, graph, loss, class_axis)
        gradients, backward = gradients_of(objective if loss_scale == 1 else objective * loss_scale, weights, graph)
    if not (found := [gradient for gradient in gradients if gradient is not None]):
        raise ModelError("there is nothing to train: the loss depends on no trainable weight")

    with builder.layer("optimizer"):
        most = recipe.max_grad_norm
        factor = None if most is None else clipping_factor(found, most * loss_scale, rate.dtype)
    for (value, rule), weight, gradient in zip(rules.items(), weights, gradients):
        if gradient is not None:
            with builder.layer(weight.value.name):
                clipped = gradient if factor is None else gradient * ops.cast(factor, gradient.dtype)
                clipped = clipped if loss_scale == 1 else clipped / loss_scale
                builder.update(weight, updates.updated(weight, clipped, rule, partial(_resumed, recipe, keys[value])))
    step = builder.finish({"loss": objective} | {name: Tensor(builder, v) for name, v in written_inputs(graph).items()})
    ordered = step.ops if factor else _with_early_updates(backward, step.ops[len(backward.ops) :])
    own = own_outputs(graph)
    return replace(
        step,
        ops=ordered,
        outputs={**step.outputs, **{name: value for name, value in backward.outputs.items() if name not in own}},
        state=tuple(_in_its_repeat(item, graph) for item in step.state),
        weight_inputs=graph.weight_inputs,
        state_dict=graph.state_dict,
        repeats=backward.repeats,
    )


def _keys_by_turn(graph: Graph) -> dict[Value, list[list[str]]]:
    """The state dict's keys for each trainable weight, by turn if it is in a repeat. A tied weight has several."""
    found: dict[Value, list[list[str]]] = {
        each.value: [[] for _ in range(1 if each.repeat is None else graph.repeats[each.repeat].turns)]
        for each in graph.constants
        if each.trainable and each.value.dtype.is_float
    }
    turns = {key: turn for repeat in graph.repeats for key, turn in repeat.keys.items()}
    for key, value in graph.state_dict.items():
        if value in found:
            found[value][turns.get(key, 0)].append(key)
    return found


def _rule(recipe: Recipe, turns: list[list[str]]) -> Rule | None:
    rules = {next((recipe.rules[key] for key in keys if key in recipe.rules), recipe.usual) for keys in turns}
    if len(rules) > 1:
        raise NotALoopError("the turns are updated by different rules")
    return rules.pop()


def _resumed(recipe: Recipe, turns: list[list[str]], moment: str) -> Callable[[], Array] | None:
    found = [recipe.moments[key, moment] for keys in turns for key in keys if (key, moment) in recipe.moments]
    if 0 < len(found) < len(turns):
        raise NotALoopError("only some turns have been updated before")
    return reader_by_turn(found) if len(found) > 1 else next(iter(found), None)


def _in_its_repeat(item: State, graph: Graph) -> State:
    """A moment is named after its weight, and each turn that has its own weight has its own moment."""
    for number, repeat in enumerate(graph.repeats):
        if placeholder_of(item.value.name) in repeat.names:
            return replace(item, initial=replace(item.initial, repeat=number))
    return item


def _with_early_updates(backward: Graph, updates: Sequence[Op]) -> tuple[Op, ...]:
    """Updates each weight as soon as its gradient is known and its old value is done with.

    Fusion moves a gradient into its update, so updates left to the end would keep every activation alive until then.
    """
    places: dict[Value, float] = {op.result: place for place, op in enumerate(backward.ops)}
    sweeps = Sweeps(backward)
    ends = {sweep.repeat: places[sweep.ops[-1].result] for sweep in sweeps.order}
    places |= {value: ends[link.repeat] + 0.5 for value, link in sweeps.links.items() if not link.is_inside}
    last_read: dict[Value, float] = {}
    for op in reversed(backward.ops):
        place = last_read.get(op.result, places[op.result]) if op.is_view else places[op.result]
        for operand in op.operands:
            last_read[operand.value] = max(last_read.get(operand.value, 0), place)
    ordered: list[tuple[float, Op]] = list(enumerate(backward.ops))
    for _, group in groupby(updates, key=lambda op: op.layers):
        update = list(group)
        read = [operand.value for op in update for operand in op.operands]
        place = max(places[value] if value in places else last_read.get(value, 0) for value in read)
        ordered += [(place, op) for op in update]
    return tuple(op for _, op in sorted(ordered, key=lambda entry: entry[0]))


def _check_names(graph: Graph, added: list[str]) -> None:
    for value in (*graph.inputs, *graph.stored):
        if value.name in added:
            remedy = ", or leave out --loss if the model computes its own loss" if value.name == "labels" else ""
            raise ModelError(f"training adds an input {value.name!r}, but the model uses that name. Rename it{remedy}")


def _weights_as_state(graph: Graph, trained: Collection[Value]) -> tuple[Graph, dict[Value, Value]]:
    """A narrow weight gets an fp32 master under its name, which the model reads through a cast."""
    masters = {constant.value: _master(constant) for constant in graph.constants if constant.value in trained}
    narrow = {old: replace(old, name=f"{old.name}#{old.dtype}") for old in masters if old.dtype != old.dtype.wide}

    def read(value: Value) -> Value:
        return narrow.get(value, value)

    casts = [_cast_op(masters[old].value, new) for old, new in narrow.items() if old.size]
    model = [replace(op, operands=tuple(Operand(read(o.value), o.access) for o in op.operands)) for op in graph.ops]
    state = [replace(item, update=read(item.update)) for item in graph.state]
    return replace(
        graph,
        constants=tuple(constant for constant in graph.constants if constant.value not in masters),
        ops=(*casts, *model),
        outputs={name: read(value) for name, value in graph.outputs.items()},
        state=(*state, *(State(master, master.value) for master in masters.values())),
        state_dict={key: masters[old].value if old in masters else old for key, old in graph.state_dict.items()},
    ), {old: master.value for old, master in masters.items()}


def _master(weight: Constant) -> Constant:
    value = weight.value
    wide = replace(value, dtype=value.dtype.wide)
    return Constant(wide, lambda: convert(weight.read(), value.dtype), repeat=weight.repeat)


def _cast_op(master: Value, narrow: Value) -> Op:
    body = (Step("load", master.dtype, value=0), Step("cast", narrow.dtype, (0,)))
    return Op(narrow, narrow.shape, (Operand(master, identity_access(master.shape)),), body, (master.name,))
