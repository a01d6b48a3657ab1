"""Runs a user's kernel on a frame's tiles, as plain arrays with one axis for each index."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dojort.dtypes import Array, DType
from dojort.errors import ProgramError
from dojort.kernel.call import Call
from dojort.kernel.operators import kernel_of
from dojort.kernel.views import grouped, ungrouped

if TYPE_CHECKING:
    from dojort.kernel.evaluate import Frame


def invoke(call: Call, dtype: DType, args: Sequence[Array], frame: Frame, across: Sequence[int]) -> Array:
    """The tiles of all cores are joined along each index, and padding is left out: a kernel sees only real data."""
    kernel = kernel_of(call)
    axes: dict[str, list[int]] = {}  # The tile's axis, and those of the cores that share the index
    real: dict[str, Array] = {}
    for factor, index in enumerate(call.indices):
        positions, own = frame.positions[factor], frame.axes[factor]
        axes[index] = [axis for axis, length in enumerate(positions.shape) if length > 1 or axis == own]
        real[index] = positions.ravel() < frame.sizes[factor]
        if index in call.whole and frame.shape[own] < frame.sizes[factor]:
            raise ProgramError(f"it cuts the index {index!r}, which {call.label} needs whole")
        assert index in call.result or {own, *across}.issuperset(axes[index]), "partial sums are not kept apart"

    def plain(array: Array, indices: str) -> Array:
        groups = [axes[index] for index in indices]
        array = grouped(frame.spread_axes(array, [axis for group in groups for axis in group]), groups)
        for axis, index in enumerate(indices):
            array = array if real[index].all() else array.compress(real[index], axis)
        return array

    padded = np.zeros([real[index].size for index in call.result], dtype.carrier)
    if all(kept.any() for kept in real.values()):
        results = kernel.run(list(map(plain, args, call.inputs)), json.loads(call.attributes))
        result = kernel.checked(results, call.output, [int(real[index].sum()) for index in call.result])
        padded[... if result.shape == padded.shape else np.ix_(*(real[index] for index in call.result))] = result
    return ungrouped(padded, frame.shape, [axis for index in call.result for axis in axes[index]])
