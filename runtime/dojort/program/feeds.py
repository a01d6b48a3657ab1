"""Checks the arrays that a user gives against a program's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from dojort.dtypes import Array, convert
from dojort.errors import InputError
from dojort.messages import suggestion
from dojort.program.facts import Port


def checked_feeds(ports: Mapping[str, Port], feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Private copies in the ports' types. Any float type serves for a float, and any integer type whose values fit."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"give a dict of arrays keyed by input name, not a {type(feeds).__name__}. {_takes(ports)}")
    given = {name: port.default for name, port in ports.items() if port.default is not None} | dict(feeds)
    faults = [f"{name!r} is not an input{suggestion(str(name), ports)}" for name in given if name not in ports]
    faults += [f"the input {name!r} is missing" for name in ports if name not in given]
    if faults:
        raise InputError(f"{'; '.join(faults)}. {_takes(ports)}")
    return {name: _checked(name, port, given[name]) for name, port in ports.items()}


@contextmanager
def describing_indices(feeds: Mapping[str, Array]) -> Iterator[None]:
    """An index that is out of range may have been computed, so every input that it may come from is described."""
    try:
        yield
    except InputError as error:
        integers = {name: array for name, array in feeds.items() if array.dtype.kind in "iu" and array.size}
        ranges = [f"{name!r} runs from {array.min()} to {array.max()}" for name, array in integers.items()]
        raise InputError(f"{error}. Of the inputs, {'; '.join(ranges)}." if ranges else str(error)) from None


def _takes(ports: Mapping[str, Port]) -> str:
    listed = ", ".join(f"{name} ({port.dtype}{list(port.shape)})" for name, port in ports.items())
    return f"The program takes: {listed or 'nothing'}."


def as_array(name: str, given: ArrayLike) -> Array:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"the input {name!r} is not an array: {error}") from None


def _checked(name: str, port: Port, given: ArrayLike) -> Array:
    array = as_array(name, given)
    if array.shape != port.shape:
        raise InputError(
            f"the input {name!r} has the shape {list(array.shape)}, but the program was compiled for {list(port.shape)}"
        )
    if port.dtype.is_float:
        accepted = "float" in array.dtype.name or (array.ndim == 0 and array.dtype.kind == "i")
    else:
        accepted = array.dtype == port.dtype.numpy or ("int" in array.dtype.name and "int" in port.dtype)
    if not accepted:
        raise InputError(f"the input {name!r} has the type {array.dtype}, but the program takes {port.dtype}")
    converted = (
        np.array(convert(array, port.dtype), port.dtype.numpy) if array.dtype != port.dtype.numpy else array.copy()
    )
    if port.dtype.is_float:
        is_lost = converted.dtype != array.dtype and (np.isfinite(array) & ~np.isfinite(converted)).any()
    else:
        is_lost = (converted != array).any()
    if is_lost:
        raise InputError(f"the input {name!r} has values that do not fit in {port.dtype}")
    return converted
