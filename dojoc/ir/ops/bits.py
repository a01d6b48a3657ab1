"""The bits of one type read as another."""

from __future__ import annotations

import numpy as np

from dojoc.ir.builder import Tensor
from dojoc.ir.ops.elementwise import apply, cast, iota
from dojoc.ir.ops.indexing import gather
from dojoc.ir.ops.movement import reshape
from dojoc.ir.ops.reduction import reduce
from dojort.dtypes import DType
from dojort.errors import ModelError

_SIGNED = {1: DType.I8, 2: DType.I16, 4: DType.I32, 8: DType.I64}
_UNSIGNED = {1: DType.U8, 2: DType.U16, 4: DType.U32, 8: DType.U64}


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """A narrower type adds a last axis, lowest bits first, and a wider one takes that axis away."""
    if x.dtype == dtype:
        return x
    bits, word = _bits_of(x), _SIGNED[max(x.dtype.bytes, dtype.bytes)]
    narrow = min(x.dtype.bytes, dtype.bytes)
    if narrow < word.bytes:
        shifts = cast(iota(x.builder, (word.bytes // narrow,), 0) * (8 * narrow), word)
        if narrow == dtype.bytes:
            bits = apply("shr", reshape(cast(bits, word), (*x.shape, 1)), shifts)
        else:
            bits = reduce(apply("shl", cast(cast(bits, _UNSIGNED[narrow]), word), shifts), "add", [x.rank - 1])
    return _from_bits(bits, dtype)


def _bits_of(x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        return x
    if x.dtype is DType.BF16:  # The upper half of a float32
        return cast(apply("shr", _bits_of(cast(x, DType.F32)), 16), DType.I16)
    if x.dtype.bytes > 1:
        return apply(f"bits_of_{x.dtype}", x)
    if not x.is_constant:
        raise ModelError(f"the bits of {x.dtype} can be read only from a constant")
    return x.builder.constant(x.numpy().astype(x.dtype.numpy).view(np.uint8))


def _from_bits(bits: Tensor, dtype: DType) -> Tensor:
    if dtype is DType.BOOL:
        return cast(cast(bits, DType.U8), dtype)
    if not dtype.is_float:
        return cast(bits, dtype)
    if dtype is DType.BF16:
        return cast(_from_bits(apply("shl", cast(bits, DType.I32), 16), DType.F32), dtype)
    if dtype.bytes > 1:
        return apply(f"{dtype}_of_bits", cast(bits, _SIGNED[dtype.bytes]))
    table = bits.builder.constant(np.arange(2**dtype.bits, dtype=np.uint8).view(dtype.numpy))
    return gather(table, cast(cast(bits, DType.U8), DType.I32), 0)
