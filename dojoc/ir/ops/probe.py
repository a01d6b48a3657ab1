"""Tries a user's kernel against its signature, since a wrong signature gives wrong values only on some machines."""

from __future__ import annotations

import json
from functools import lru_cache
from math import prod

import numpy as np

from dojoc.ir.graph import Shape
from dojort.dtypes import Array, DType
from dojort.errors import ModelError, ProgramError
from dojort.kernel.call import Call
from dojort.kernel.operators import Kernel
from dojort.kernel.signature import written

_LENGTH_CUT, _LENGTH_BESIDE = 4, 2
_MAX_POINTS = 2**24
_TOLERANCE = 1e-3
_SHARE_WRONG = 0.02  # A kernel that rounds may tip a few elements the other way.


@lru_cache(maxsize=256)  # Layers repeat.
def check_signature(kernel: Kernel, call: Call, sizes: Shape, dtypes: tuple[DType, ...]) -> None:
    """On small made-up arrays, the kernel's result must be that of two parts along each index that may be cut."""
    lengths = dict(zip(call.indices, sizes))
    for cut in (index for index in call.indices if index not in call.whole and lengths[index] > 1):
        small = {index: n if index in call.whole else min(n, _LENGTH_BESIDE) for index, n in lengths.items()}
        small[cut] = min(lengths[cut], _LENGTH_CUT)
        if prod(small.values()) <= _MAX_POINTS and (fault := _fault(kernel, call, dtypes, small, cut)):
            hint = "Put it in brackets if the kernel needs all of it"
            raise ModelError(
                f"the signature of {call.label} lets the index {written(cut)!r} be cut, but {fault}. {hint}"
            )


def _fault(kernel: Kernel, call: Call, dtypes: tuple[DType, ...], lengths: dict[str, int], cut: str) -> str | None:
    rng = np.random.default_rng(0)
    shapes = [[lengths[index] for index in term] for term in call.inputs]
    arrays = [_made_up(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes)]

    def run(positions: range) -> tuple[Array, ...]:
        parts = [x.take(positions, term.index(cut)) if cut in term else x for x, term in zip(arrays, call.inputs)]
        with np.errstate(all="ignore"):
            return kernel.run(parts, json.loads(call.attributes))

    def checked(results: tuple[Array, ...], count: int) -> Array:
        shape = [count if index == cut else lengths[index] for index in call.result]
        return kernel.checked(results, call.output, shape).astype(np.float64)

    try:
        results = run(range(lengths[cut]))
    except ProgramError:  # It may take only special values, such as positive definite matrices.
        return None
    whole = checked(results, lengths[cut])
    try:
        parts = [checked(run(positions), len(positions)) for positions in (range(1), range(1, lengths[cut]))]
    except ProgramError as error:
        return f"on a part of it {error}"
    joined = np.concatenate(parts, call.result.index(cut)) if cut in call.result else parts[0] + parts[1]
    scale = np.abs(whole[np.isfinite(whole)]).max(initial=0)
    if np.mean(~np.isclose(joined, whole, 0, _TOLERANCE * scale, equal_nan=True)) <= _SHARE_WRONG:
        return None
    how = "joined" if cut in call.result else "added"
    return f"the kernel's results for two parts of it, when {how}, are not its result for all of it"


def _made_up(rng: np.random.Generator, shape: list[int], dtype: DType) -> Array:
    return np.asarray(rng.uniform(0.1, 1, shape) if dtype.is_float else rng.integers(0, 2, shape), dtype.carrier)
