"""Tensor operations. Each states its factors and accesses once, and no pass knows it by name."""

from dojoc.ir.ops.contraction import contract, einsum, matmul
from dojoc.ir.ops.elementwise import apply, cast, detach, full, iota, uniform, where
from dojoc.ir.ops.grouped import grouped_matmul, grouped_outer
from dojoc.ir.ops.indexing import gather, gather_elements, scatter
from dojoc.ir.ops.movement import broadcast_to, concat, delayed, dilate, flip, pad, reshape, slice_axis, transpose, view
from dojoc.ir.ops.reduction import cumprod, cumsum, mean, reduce, softmax
from dojoc.ir.ops.sorting import argsort
from dojoc.ir.ops.window import Window, conv, conv_transpose, patches, pool

__all__ = [
    "Window",
    "apply",
    "argsort",
    "broadcast_to",
    "cast",
    "concat",
    "contract",
    "conv",
    "conv_transpose",
    "cumprod",
    "cumsum",
    "delayed",
    "detach",
    "dilate",
    "einsum",
    "flip",
    "full",
    "gather",
    "gather_elements",
    "grouped_matmul",
    "grouped_outer",
    "iota",
    "matmul",
    "mean",
    "pad",
    "patches",
    "pool",
    "reduce",
    "reshape",
    "scatter",
    "slice_axis",
    "softmax",
    "transpose",
    "uniform",
    "view",
    "where",
]
