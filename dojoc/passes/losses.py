"""The scalar that a training step minimises."""

from __future__ import annotations

from dojoc.ir import ops
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Graph
from dojoc.ir.ops.nn import positions, widen
from dojort.dtypes import DType
from dojort.errors import ModelError

_IGNORED_LABEL = -100  # As in torch.nn.functional


def objective_of(builder: Builder, graph: Graph, loss: str | None) -> Tensor:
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
