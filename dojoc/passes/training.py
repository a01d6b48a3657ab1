"""Turns a model into one training step: forward, loss, backward and the optimizer's update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from math import isfinite, log

import numpy as np

from dojoc.ir import ops
from dojoc.ir.autodiff import vjp
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Constant, Graph, Op, Operand, State, Value
from dojoc.ir.ops.nn import positions, widen
from dojoc.passes.quotients import defer_quotients
from dojort.dtypes import DType, convert
from dojort.errors import ModelError, OptionError
from dojort.kernel.access import Access
from dojort.kernel.body import Step

# The defaults of torch.optim and torch.nn.functional
_LR = 1e-3
_ADAMW_DECAY, _BETA1, _BETA2, _EPSILON = 1e-2, 0.9, 0.999, 1e-8
_IGNORED_LABEL = -100

# From a weight and its gradient to its next value
Update = Callable[[Tensor, Tensor], Tensor]


def training_step(
    graph: Graph,
    optimizer: str,
    *,
    lr: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    loss: str | None = None,
) -> Graph:
    """A graph whose one output is `loss`, and whose state holds the weights and the optimizer's moments.

    `optimizer` is "sgd" or "adamw", as in `torch.optim`. The learning rate is the default of a new input `lr`.

    Without `loss`, the first output is the loss. "mse" and "cross-entropy" compare it with a new input `labels` and
    take the mean. For cross-entropy these are int64 class numbers, of which -100 is ignored, shaped like the logits
    without the class axis. That is the last axis up to rank 3, as in (batch, token, class), and axis 1 from rank 4,
    as in (batch, class, row, column).
    """
    _check_options(optimizer, loss, {"--lr": lr, "--momentum": momentum, "--weight-decay": weight_decay})
    _check_names(graph, ["lr", "labels"] if loss else ["lr"])
    graph, weight_values = _weights_as_state(defer_quotients(graph))
    builder = Builder.resume(graph)
    weights = [Tensor(builder, value) for value in weight_values]
    rate = builder.input("lr", (), DType.F32, np.asarray(_LR if lr is None else lr, np.float32))
    with builder.layer("optimizer"):
        rate = ops.cast(rate, DType.F64 if any(weight.dtype is DType.F64 for weight in weights) else DType.F32)
        if optimizer == "sgd":
            update = _sgd(rate, momentum or 0, weight_decay or 0)
        else:
            update = _adamw(rate, _ADAMW_DECAY if weight_decay is None else weight_decay)
    with builder.layer("loss"):
        objective = _objective(builder, graph, loss)
        gradients = vjp([objective], [ops.full(builder, (), 1, objective.dtype)], weights)
    if all(gradient is None for gradient in gradients):
        raise ModelError("there is nothing to train: the loss depends on no trainable weight")

    backward = builder.finish({})
    for weight, gradient in zip(weights, gradients):
        if gradient is not None:
            with builder.layer(weight.value.name):
                builder.update(weight, update(weight, gradient))
    step = builder.finish({"loss": objective})
    ordered = _with_early_updates(backward, step.ops[len(backward.ops) :])
    return replace(step, ops=ordered, weight_inputs=graph.weight_inputs, state_dict=graph.state_dict)


def _with_early_updates(backward: Graph, updates: Sequence[Op]) -> tuple[Op, ...]:
    """Updates each weight as soon as its gradient is known and its old value is done with.

    Fusion moves a gradient into its update, so updates left to the end would keep every activation alive until then.
    """
    turns = {op.result: turn for turn, op in enumerate(backward.ops)}
    last_read: dict[Value, int] = {}
    for op in reversed(backward.ops):
        turn = last_read.get(op.result, turns[op.result]) if op.is_view else turns[op.result]
        for operand in op.operands:
            last_read[operand.value] = max(last_read.get(operand.value, 0), turn)
    ordered = list(enumerate(backward.ops))
    for _, group in groupby(updates, key=lambda op: op.layers):
        update = list(group)
        read = [operand.value for op in update for operand in op.operands]
        turn = max(turns[value] if value in turns else last_read.get(value, 0) for value in read)
        ordered += [(turn, op) for op in update]
    return tuple(op for _, op in sorted(ordered, key=lambda entry: entry[0]))


def is_training_step(graph: Graph) -> bool:
    return list(graph.outputs) == ["loss"] and "lr" in graph.defaults


def _check_options(optimizer: str, loss: str | None, numbers: dict[str, float | None]) -> None:
    if optimizer not in ("sgd", "adamw"):
        raise OptionError(f"--train must be sgd or adamw, not {optimizer!r}")
    if loss is not None and loss not in _LOSSES:
        raise OptionError(f"--loss must be {' or '.join(_LOSSES)}, not {loss!r}")
    if optimizer != "sgd" and numbers["--momentum"] is not None:
        raise OptionError("--momentum applies only to --train sgd")
    for flag, number in numbers.items():
        if number is not None and not (isfinite(number) and number >= 0):
            raise OptionError(f"{flag} must be a finite number, zero or more, not {number}")


def _check_names(graph: Graph, added: list[str]) -> None:
    for value in (*graph.inputs, *graph.stored):
        if value.name in added:
            remedy = ", or leave out --loss if the model computes its own loss" if value.name == "labels" else ""
            raise ModelError(f"training adds an input {value.name!r}, but the model uses that name. Rename it{remedy}")


def _weights_as_state(graph: Graph) -> tuple[Graph, list[Value]]:
    """A narrow weight gets an fp32 master under its name, which the model reads through a cast."""
    trainable = [constant for constant in graph.constants if constant.trainable and constant.value.dtype.is_float]
    masters = {constant.value: _master(constant) for constant in trainable}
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
    ), [master.value for master in masters.values()]


def _master(weight: Constant) -> Constant:
    value = weight.value
    return Constant(replace(value, dtype=value.dtype.wide), lambda: convert(weight.read(), value.dtype))


def _cast_op(master: Value, narrow: Value) -> Op:
    access = Access.plain([dim if length > 1 else None for dim, length in enumerate(master.shape)])
    body = (Step("load", master.dtype, value=0), Step("cast", narrow.dtype, (0,)))
    return Op(narrow, narrow.shape, (Operand(master, access),), body, (master.name,))


def _objective(builder: Builder, graph: Graph, loss: str | None) -> Tensor:
    if not graph.outputs:
        raise ModelError("the model has no output to train on")
    name, value = next(iter(graph.outputs.items()))
    if not value.dtype.is_float or value.size == 0:
        raise ModelError(f"cannot train on the first output, {name!r}, which is {value.dtype}{list(value.shape)}")
    if loss is not None:
        return _LOSSES[loss](Tensor(builder, value))
    if value.size != 1:
        raise ModelError(
            f"the first output, {name!r}, has the shape {value.shape}, so it is not a loss. "
            "Return a scalar loss first, or add one with --loss cross-entropy or --loss mse"
        )
    return ops.reshape(Tensor(builder, value), ())


def _mse(prediction: Tensor) -> Tensor:
    error = widen(prediction) - widen(prediction.builder.input("labels", prediction.shape, prediction.dtype))
    return ops.mean(error * error, range(error.rank))


def _cross_entropy(logits: Tensor) -> Tensor:
    """Picks each label's logit by comparison rather than by lookup, so that the classes can be sharded."""
    if logits.rank == 0:
        raise ModelError("--loss cross-entropy needs logits, but the first output is a scalar. Leave out --loss")
    builder, axis = logits.builder, 1 if logits.rank >= 4 else logits.rank - 1
    before, classes, after = logits.shape[:axis], logits.shape[axis], logits.shape[axis + 1 :]
    labels = builder.input("labels", (*before, *after), DType.I64)
    counted = ops.apply("ne", labels, _IGNORED_LABEL)
    # The lookup changes nothing, but refuses a label that names no class.
    labels = ops.gather(ops.iota(builder, (classes,), 0), ops.where(counted, labels, 0), 0)
    is_label = ops.apply("eq", positions(logits, axis), ops.reshape(labels, (*before, 1, *after)))
    shifted = widen(logits) - widen(ops.detach(ops.reduce(logits, "max", [axis], keepdims=True)))
    picked = ops.reduce(ops.where(is_label, shifted, 0), "add", [axis])
    losses = ops.apply("log", ops.reduce(ops.apply("exp", shifted), "add", [axis])) - picked
    count = ops.reduce(ops.cast(counted, DType.I32), "add", range(counted.rank))
    return ops.reduce(ops.where(counted, losses, 0), "add", range(losses.rank)) / ops.cast(count, losses.dtype)


_LOSSES = {"cross-entropy": _cross_entropy, "mse": _mse}


def _sgd(lr: Tensor, momentum: float, weight_decay: float) -> Update:
    def update(weight: Tensor, gradient: Tensor) -> Tensor:
        if weight_decay:
            gradient = gradient + weight * weight_decay
        if momentum:
            # Starting from zero makes the first step's buffer the gradient itself, as in PyTorch.
            buffer = _moment(weight, "momentum_buffer")
            gradient = buffer * momentum + gradient
            weight.builder.update(buffer, gradient)
        return weight - ops.cast(lr, weight.dtype) * gradient

    return update


def _adamw(lr: Tensor, weight_decay: float) -> Update:
    builder = lr.builder
    finished = builder.state("optimizer.step", (), DType.I64, lambda: np.zeros((), np.int64))
    step = finished + 1
    builder.update(finished, step)
    # This is 1 - beta ** step, without the cancellation.
    bias1, bias2 = (-ops.apply("expm1", ops.cast(step, lr.dtype) * log(beta)) for beta in (_BETA1, _BETA2))
    shared = (lr * weight_decay, lr / bias1, 1 / ops.apply("sqrt", bias2))

    def update(weight: Tensor, gradient: Tensor) -> Tensor:
        decay, step_size, unbias = (ops.cast(scalar, weight.dtype) for scalar in shared)
        first, second = _moment(weight, "exp_avg"), _moment(weight, "exp_avg_sq")
        new_first = first + (gradient - first) * (1 - _BETA1)
        new_second = second * _BETA2 + gradient * gradient * (1 - _BETA2)
        builder.update(first, new_first)
        builder.update(second, new_second)
        decayed = weight - weight * decay if weight_decay else weight
        return decayed - step_size * (new_first / (ops.apply("sqrt", new_second) * unbias + _EPSILON))

    return update


def _moment(weight: Tensor, name: str) -> Tensor:
    shape, dtype = weight.shape, weight.dtype
    zero = np.zeros((), dtype.carrier)
    return weight.builder.state(f"{weight.value.name}.{name}", shape, dtype, lambda: np.broadcast_to(zero, shape))
