"""Keeps `linear` and `matmul` whole through autograd, which would flatten their batch dimensions into one."""

from __future__ import annotations

from string import ascii_uppercase
from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("dojoc::einsum", mutates_args=())
def _einsum(equation: str, operands: list[Tensor]) -> Tensor:
    """An einsum of two operands, where each label is in at least two terms and nothing broadcasts."""
    return torch.einsum(equation, operands).contiguous()


@_einsum.register_fake
def _(equation: str, operands: list[Tensor]) -> Tensor:
    *terms, result = _terms(equation)
    lengths = {label: length for term, x in zip(terms, operands) for label, length in zip(term, x.shape)}
    return operands[0].new_empty([lengths[label] for label in result])


def _terms(equation: str) -> list[str]:
    return equation.replace("->", ",").split(",")


def _save(ctx: Any, inputs: tuple[str, list[Tensor]], output: Tensor) -> None:
    ctx.terms = _terms(inputs[0])
    ctx.save_for_backward(*inputs[1])


def _gradients(ctx: Any, cotangent: Tensor) -> tuple[None, list[Tensor]]:
    (left, right, result), (a, b) = ctx.terms, ctx.saved_tensors
    by_a = _einsum(f"{result},{right}->{left}", [cotangent, b])
    return None, [by_a, _einsum(f"{left},{result}->{right}", [a, cotangent])]


_einsum.register_autograd(_gradients, setup_context=_save)


def _autocast(x: Tensor) -> Tensor:
    is_eligible = torch.is_autocast_enabled("cpu") and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if is_eligible else x


def _is_plain(*tensors: Any) -> bool:
    """A custom operator has no rules for the transforms of `torch.func` or for forward-mode autograd."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    return all(x.layout == torch.strided and not x.is_nested and x.is_floating_point() for x in tensors)


def batched_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dim() < 3 or weight.dim() != 2 or not _is_plain(input, weight):
        return torch.nn.functional.linear(input, weight, bias)
    rows = ascii_uppercase[: input.dim() - 1]
    product = _einsum(f"{rows}k,nk->{rows}n", [_autocast(input), _autocast(weight)])
    return product if bias is None else product + _autocast(bias)


def batched_matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dim() < 3 or b.dim() < 2 or not _is_plain(a, b):
        return torch.matmul(a, b)
    a, b = _autocast(a), _autocast(b)
    if b.dim() > 2:
        shape = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = a.expand(*shape, -1, -1), b.expand(*shape, -1, -1)
    batch = ascii_uppercase[: a.dim() - 2]
    return _einsum(f"{batch}mk,{batch[: b.dim() - 2]}kn->{batch}mn", [a, b])
