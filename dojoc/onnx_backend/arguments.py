"""Turns the inputs of a run, in any of the forms that ONNX backends take, into named tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import numpy_helper

from dojoc.frontend.onnx.files import header, initializers
from dojoc.frontend.onnx.inputs import element_names, flattened, present_type, tensor_type
from dojort.dtypes import Array
from dojort.errors import InputError
from dojort.messages import suggestion
from dojort.program import feeds
from dojort.program.facts import Port


@dataclass(frozen=True)
class Arguments:
    tensors: dict[str, Array]  # In the model's own types
    containers: dict[str, list[str] | None]
    overridden: frozenset[str]
    others: dict[str, Any]  # What training adds


def arguments_of(graph: onnx.GraphProto, inputs: Any, added: Sequence[str], fixed: Collection[str]) -> Arguments:
    """By position, inputs that are `fixed` or have an initializer are skipped, and those `added` come last."""
    stored = {header(tensor).name for tensor in initializers(graph)}
    fed = [info for info in graph.input if info.name not in fixed]
    names = [info.name for info in fed]
    given = by_name([*(name for name in names if name not in stored), *added], inputs)
    for name in given:
        if name in fixed:
            raise InputError(f"the input {name!r} was fixed by constants=, so leave it out of the run")
        if name not in names and name not in added:
            raise InputError(f"{name!r} is not an input{suggestion(str(name), names)}. It takes: {', '.join(names)}.")
    values: dict[str, Any] = {}
    containers: dict[str, list[str] | None] = {}
    for info in fed:
        name, value = info.name, given.get(info.name)
        if value is None and name in stored:
            continue
        if value is None and not info.type.HasField("optional_type"):
            raise InputError(f"the input {name!r} is missing")
        if value is None:
            containers[name] = None
        elif not present_type(info).HasField("sequence_type"):
            values[name] = value
        elif isinstance(value, list | tuple):
            containers[name] = parts = element_names(name, len(value))
            values.update(zip(parts, value))
        else:
            raise InputError(f"the input {name!r} is a sequence, so give a list, not a {type(value).__name__}")
    arrays = {name: as_array(name, value) for name, value in values.items()}
    declared = [info for info in flattened(fed, containers) if info.name in arrays]
    ports = {info.name: Port(arrays[info.name].shape, tensor_type(info)[1]) for info in declared}
    others = {name: given[name] for name in added if name in given}
    return Arguments(feeds.checked_feeds(ports, arrays), containers, frozenset(stored & arrays.keys()), others)


def by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    """`inputs` is a dict, a list in the order of `names`, or the one input itself."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) > len(names):
        raise InputError(f"{len(listed)} inputs were given, but it takes {len(names)}: {', '.join(names) or 'none'}")
    return dict(zip(names, listed))


def as_array(name: str, value: Any) -> Array:
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else feeds.as_array(name, value)
