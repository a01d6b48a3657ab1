"""A glance at a run's outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dojoc.report.text import dimensions, table
from dojort.dtypes import Array, DType


def array_facts(array: Array) -> dict[str, Any]:
    facts = {"dtype": array.dtype.name, "shape": list(array.shape)}
    return {**facts, "value": _widened(array).item()} if array.size == 1 else facts


def array_lines(outputs: Mapping[str, Array]) -> list[str]:
    rows = [(name, array.dtype.name, dimensions(array.shape), _values(array)) for name, array in outputs.items()]
    return table([("Output", "Type", "Shape", "Values"), *rows])


def _widened(array: Array) -> Array:
    return array.astype(DType.of(array.dtype).carrier, copy=False)


def _values(array: Array) -> str:
    values = _widened(array).ravel()
    style = ".6g" if values.dtype.kind == "f" else ""
    if values.size <= 4:
        return " ".join(format(value, style) for value in values.tolist())
    finite = values[np.isfinite(values)]
    parts = [f"from {finite.min():{style}} to {finite.max():{style}}"] if finite.size else []
    if finite.size < values.size:
        parts.append(f"{values.size - finite.size:,} NaN or infinite")
    return "; ".join(parts)
