"""The scalar that a training step minimises."""

from __future__ import annotations

from dojoc.ir import ops
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Graph, Shape
from dojoc.ir.ops.nn import positions, widen
from dojort.dtypes import DType
from dojort.errors import ModelError, OptionError

IGNORED_LABEL = -100  # As in torch.nn.functional


def objective_of(builder: Builder, graph: Graph, loss: str | None, class_axis: int | None = None) -> Tensor:
    if not graph.outputs:
        raise ModelError("the model has no output to train on")
    name, value = next(iter(graph.outputs.items()))
    if not value.dtype.is_float or value.size == 0:
        raise ModelError(f"cannot train on the first output, {name!r}, which is {value.dtype}{list(value.shape)}")
    if loss == "mse":
        return _mse(Tensor(builder, value))
    if loss == "cross-entropy":
        return _cross_entropy(Tensor(builder, value), class_axis_of(value.shape, class_axis))
    if value.size != 1:
        raise ModelError(
            f"the first output, {name!r}, has the shape {value.shape}, so it is not a loss. "
            "Return a scalar loss first, or add one with --loss cross-entropy or --loss mse"
        )
    return ops.reshape(Tensor(builder, value), ())


def class_axis_of(shape: Shape, given: int | None) -> int:
    """The default is the last, as in (batch, token, class), or 1 from rank 4, as in (batch, class, row, column).

    If that guess is wrong, the labels do not have the shape that the program takes. It is refused where they would.
    """
    rank = len(shape)
    if rank == 0:
        raise ModelError("--loss cross-entropy needs logits, but the first output is a scalar. Leave out --loss")
    if given is not None:
        if not -rank <= given < rank:
            raise OptionError(f"--class-axis {given} is no axis of the first output, which has the shape {list(shape)}")
        return given % rank
    if rank >= 3 and len(set(shape[1:])) == 1 and shape[1] > 1:
        raise OptionError(
            f"the class axis of logits of the shape {list(shape)} is ambiguous: give --class-axis 1, as "
            "torch.nn.functional.cross_entropy takes them, or --class-axis -1 if the classes come last"
        )
    return 1 if rank >= 4 else rank - 1


def _mse(prediction: Tensor) -> Tensor:
    error = widen(prediction) - widen(prediction.builder.input("labels", prediction.shape, prediction.dtype))
    return ops.mean(error * error, range(error.rank))


def _cross_entropy(logits: Tensor, axis: int) -> Tensor:
    """Picks each label's logit by comparison rather than by lookup, so that the classes can be sharded."""
    builder = logits.builder
    before, classes, after = logits.shape[:axis], logits.shape[axis], logits.shape[axis + 1 :]
    labels = builder.input("labels", (*before, *after), DType.I64)
    counted = ops.apply("ne", labels, IGNORED_LABEL)
    # The lookup changes nothing, but refuses a label that names no class.
    labels = ops.gather(ops.iota(builder, (classes,), 0), ops.where(counted, labels, 0), 0)
    is_label = ops.apply("eq", positions(logits, axis), ops.reshape(labels, (*before, 1, *after)))
    shifted = widen(logits) - widen(ops.detach(ops.reduce(logits, "max", [axis], keepdims=True)))
    picked = ops.reduce(ops.where(is_label, shifted, 0), "add", [axis])
    losses = ops.apply("log", ops.reduce(ops.apply("exp", shifted), "add", [axis])) - picked
    count = ops.reduce(ops.cast(counted, DType.I32), "add", range(counted.rank))
    return ops.reduce(ops.where(counted, losses, 0), "add", range(losses.rank)) / ops.cast(count, losses.dtype)
