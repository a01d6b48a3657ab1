"""Checks the arrays that a user gives against a program's inputs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from dojort.dtypes import Array
from dojort.errors import InputError
from dojort.program.code import Port


def checked_feeds(ports: Mapping[str, Port], feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Private copies in the ports' types. Any float type serves for a float, and any integer type whose values fit."""
    given = {name: port.default for name, port in ports.items() if port.default is not None} | dict(feeds)
    faults = [f"{name!r} is not an input" for name in given if name not in ports]
    faults += [f"the input {name!r} is missing" for name in ports if name not in given]
    if faults:
        takes = ", ".join(f"{name} ({port.dtype}{list(port.shape)})" for name, port in ports.items())
        raise InputError(f"{'; '.join(faults)}. The program takes: {takes or 'nothing'}.")
    return {name: _checked(name, port, np.asarray(given[name])) for name, port in ports.items()}


def _checked(name: str, port: Port, array: Array) -> Array:
    if array.shape != port.shape:
        raise InputError(
            f"the input {name!r} has the shape {list(array.shape)}, but the program was compiled for {list(port.shape)}"
        )
    if port.dtype.is_float:
        accepted = "float" in array.dtype.name or (array.ndim == 0 and array.dtype.kind == "i")
    else:
        accepted = array.dtype == port.dtype.numpy or {array.dtype.kind, port.dtype.numpy.kind} <= {"i", "u"}
    if not accepted:
        raise InputError(f"the input {name!r} has the type {array.dtype}, but the program takes {port.dtype}")
    converted = array.astype(port.dtype.numpy)
    if not port.dtype.is_float and (converted != array).any():
        raise InputError(f"the input {name!r} has values that do not fit in {port.dtype}")
    return converted
