"""Inputs whose values the user fixes while compiling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dojoc.frontend.names import check_names
from dojoc.ir.graph import Constant, Graph, Op, Shape
from dojort.dtypes import Array, DType, convert
from dojort.errors import OptionError
from dojort.kernel.body import Step


def fixed_array(name: str, given: Any, shape: Shape, dtype: DType) -> Array:
    """`given`, broadcast without a copy. Only a float may round."""
    array = np.asarray(given)
    with np.errstate(all="ignore"):
        converted = np.array(convert(array, dtype), dtype.numpy)
    if (np.isfinite(array) & ~np.isfinite(converted)).any() if dtype.is_float else (converted != array).any():
        raise OptionError(f"--constant {name}: the input has the type {dtype}, which cannot hold {given}")
    try:
        return np.broadcast_to(converted, shape)
    except ValueError:
        raise OptionError(
            f"--constant {name}: the input has the shape {list(shape)}, but the value {list(array.shape)}"
        ) from None


def with_fixed_inputs(graph: Graph, values: Mapping[str, Any]) -> Graph:
    inputs = {value.name: value for value in graph.inputs}
    check_names(values, inputs, "input")
    fixed, fills, constants = {}, [], []
    for name, given in values.items():
        value = inputs.pop(name)
        array = fixed[name] = fixed_array(name, given, value.shape, value.dtype)
        if np.ndim(given) or not value.size:
            constants.append(Constant(value, partial(np.asarray, array)))
        else:  # However large it is, the passes then see its one number.
            fills.append(Op(value, value.shape, (), (Step("const", value.dtype, value=array.flat[0].item()),), (name,)))
    return replace(
        graph,
        inputs=tuple(inputs.values()),
        constants=(*graph.constants, *constants),
        ops=(*fills, *graph.ops),
        fixed_inputs=fixed,
    )
