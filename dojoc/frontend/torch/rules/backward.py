"""Backward operators, each lowered as the IR's own derivative of the rule for its forward operator.

Those that PyTorch decomposes into arithmetic on saved results (activations, softmax, norms) are left to it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from dojoc.frontend.torch.registry import Call, Results, apply_rule, find_op, named_arguments, rule
from dojoc.frontend.torch.rules.embedding import MAX
from dojoc.frontend.torch.tensors import torch_dtype
from dojoc.ir import ops
from dojoc.ir.autodiff import vjp
from dojoc.ir.builder import Tensor


@dataclass(frozen=True)
class _Adjoint:
    """A backward operator takes the cotangent first, and then the forward one's arguments under the same names."""

    forward: str
    wrt: tuple[str, ...] = ("self",)  # The forward argument whose gradient each result is
    renamed: Mapping[str, str] = field(default_factory=dict)  # The backward operator's name for a forward argument


_BY_SUFFIX = [
    *(f"{name}{rank}d" for name in ("reflection_pad", "replication_pad") for rank in (1, 2, 3)),
    *(f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"{name}{rank}d" for name in ("avg_pool", "_adaptive_avg_pool", "adaptive_max_pool") for rank in (2, 3)),
    *(f"max_pool{rank}d_with_indices" for rank in (2, 3)),
    *(f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{name}2d_aa" for name in ("bilinear", "bicubic")),
]
_ADJOINTS = {f"{name}_backward": _Adjoint(name) for name in _BY_SUFFIX} | {
    "convolution_backward": _Adjoint("convolution", ("input", "weight", "bias")),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _Adjoint(
        "_scaled_dot_product_flash_attention_for_cpu", ("query", "key", "value")
    ),
    "embedding_dense_backward": _Adjoint("embedding", ("weight",)),
    "_embedding_bag_backward": _Adjoint("_embedding_bag", ("weight",)),
    "_embedding_bag_per_sample_weights_backward": _Adjoint("_embedding_bag", ("per_sample_weights",)),
    "grid_sampler_2d_backward": _Adjoint("grid_sampler_2d", ("input", "grid")),
    "grid_sampler_3d_backward": _Adjoint("grid_sampler_3d", ("input", "grid")),
    "nll_loss_backward": _Adjoint("nll_loss_forward"),
    "nll_loss2d_backward": _Adjoint("nll_loss2d_forward"),
    "_cdist_backward": _Adjoint("_cdist_forward", ("x1",)),
    "_pdist_backward": _Adjoint("_pdist_forward"),
    "_weight_norm_interface_backward": _Adjoint("_weight_norm_interface", ("v", "g"), {"v": "saved_v", "g": "saved_g"}),
    "masked_scatter_backward": _Adjoint("masked_scatter", ("source",)),
    "select_backward": _Adjoint("select.int"),
    "slice_backward": _Adjoint("slice.Tensor"),
    "diagonal_backward": _Adjoint("diagonal"),
    "unfold_backward": _Adjoint("unfold", renamed={"dimension": "dim"}),
    "col2im": _Adjoint("im2col"),
}


def _backward(name: str, call: Call, *args: Any, **kwargs: Any) -> Tensor | Results:
    adjoint = _ADJOINTS[name]
    (_, cotangent), *rest = named_arguments(find_op(name), args, kwargs).items()
    given = dict(rest)
    if name == "_embedding_bag_backward" and given["mode"] == MAX:
        return _embedding_bag_max_backward(call, cotangent, given["maximum_indices"], given["bag_size"])
    forward = find_op(adjoint.forward)
    defaults = named_arguments(forward, (), {})
    arguments = {key: given.get(adjoint.renamed.get(key, key), default) for key, default in defaults.items()}
    traced = call.traced if len(adjoint.wrt) > 1 else [call.traced]
    asked = given.get("output_mask") or [True] * len(traced)
    wanted = {key: result for key, result, is_asked in zip(adjoint.wrt, traced, asked) if is_asked}
    for key, result in wanted.items():
        # PyTorch does not pass the arguments in which the operator is linear, since any value gives the same gradient.
        arguments[key] = ops.detach(arguments[key] or Call(call.context, result).full(0))
    if name == "masked_scatter_backward":
        arguments["self"] = cotangent  # Anything of this shape will do.
    output = _forward_output(call, forward, arguments, cotangent)
    found = dict(zip(wanted, vjp([output], [cotangent], [arguments[key] for key in wanted])))
    gradients = [
        None if result is None else found.get(key) or Call(call.context, result).full(0)
        for key, result in zip(adjoint.wrt, traced)
    ]
    return gradients if len(gradients) > 1 else gradients[0] or call.full(0)


def _forward_output(call: Call, op: torch._ops.OpOverload, arguments: Mapping[str, Any], like: Tensor) -> Tensor:
    traced = torch.empty(like.shape, dtype=torch_dtype(like.dtype), device="meta")
    was_training, call.context.for_training = call.context.for_training, True
    try:
        result = apply_rule(op, Call(call.context, traced), arguments)
    finally:
        call.context.for_training = was_training
    return ops.cast(result if isinstance(result, Tensor) else result[0], like.dtype)


def _embedding_bag_max_backward(call: Call, cotangent: Tensor, sources: Tensor, sizes: Tensor) -> Tensor:
    """The one case that is not linear and yet gets no forward input, only the rows that won."""
    bags = cotangent.shape[0]
    filled = ops.reshape(ops.slice_axis(sizes, 0, 0, bags), (bags, 1)) > 0
    return ops.scatter(ops.where(filled, cotangent, 0), sources, 0, call.shape[0], "add")


for _name in _ADJOINTS:
    rule(_name)(partial(_backward, _name))
