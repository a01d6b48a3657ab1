"""Gives every input of a model a static shape."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from dojoc.frontend.names import check_names
from dojoc.frontend.onnx.files import dtype_of
from dojoc.ir.graph import Shape
from dojort.dtypes import Array, DType
from dojort.errors import ModelError, OptionError
from dojort.messages import abridged

# A length, a symbolic name, or None for a dimension with neither
Declared = list[int | str | None]
# A program has only tensors. These are the names of the one that is a value, of those in a sequence, or of none at
# all for an empty optional.
Parts = str | list[str] | None


class ShapesNeededError(ModelError):
    """The model alone does not say how large its inputs are."""


@dataclass(frozen=True)
class Bindings:
    """What an import is told of the inputs. The tensors of `containers` count as inputs in `shapes` and `values`."""

    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    containers: Mapping[str, list[str] | None] = field(default_factory=dict)  # Sequences and empty optionals
    overridden: frozenset[str] = frozenset()  # Inputs that are fed although they have an initializer
    constants: Mapping[str, Any] = field(default_factory=dict)  # As users type them: a number fills the whole input.


def element_names(sequence: str, length: int) -> list[str]:
    return [f"{sequence}[{position}]" for position in range(length)]


def flattened(
    inputs: Iterable[onnx.ValueInfoProto], containers: Mapping[str, list[str] | None]
) -> list[onnx.ValueInfoProto]:
    """`inputs`, with each of the `containers` replaced by its tensors, which need not share a shape."""
    found = []
    for info in inputs:
        element = present_type(info).sequence_type.elem_type.tensor_type.elem_type
        parts = [onnx.helper.make_tensor_value_info(name, element, None) for name in containers.get(info.name) or ()]
        found += parts if info.name in containers else [info]
    return found


def present_type(info: onnx.ValueInfoProto) -> onnx.TypeProto:
    return info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type


def bind_inputs(
    inputs: Sequence[onnx.ValueInfoProto], dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> dict[str, tuple[Shape, DType]]:
    """A given shape also binds the symbolic dimensions in it for the other inputs."""
    types = {info.name: tensor_type(info) for info in inputs}
    declared = {name: _declared(tensor) for name, (tensor, _) in types.items()}
    symbols = dict.fromkeys(dim for shape in declared.values() for dim in shape or () if isinstance(dim, str))
    check_names(dims, symbols, "symbolic dimension")
    check_names(shapes, declared, "input")
    for name, length in dims.items():
        if length < 0:
            raise OptionError(f"the dimension {name!r} cannot be {length}")
    bound = dict(dims)
    for name, shape in shapes.items():
        _match(name, declared[name], shape, bound)
        declared[name] = list(shape)
    resolved = {name: _substituted(shape, bound) for name, shape in declared.items()}
    _refuse_unbound(resolved)
    return {name: (tuple(int(n or 0) for n in resolved[name] or ()), dtype) for name, (_, dtype) in types.items()}


def tensor_type(info: onnx.ValueInfoProto) -> tuple[onnx.TypeProto.Tensor, DType]:
    """An optional input counts as present."""
    kind = present_type(info)
    if kind.HasField("sequence_type"):
        raise ShapesNeededError(f"the input {info.name!r} is a sequence, which only dojoc.onnx_backend can take")
    if not kind.HasField("tensor_type"):
        found = (kind.WhichOneof("value") or "untyped value").removesuffix("_type")
        raise ModelError(f"the input {info.name!r} is a {found}; only tensors can be inputs")
    try:
        return kind.tensor_type, dtype_of(kind.tensor_type.elem_type)
    except ModelError as error:
        raise ModelError(f"input {info.name!r}: {error}") from None


def _declared(tensor: onnx.TypeProto.Tensor) -> Declared | None:
    if not tensor.HasField("shape"):
        return None
    # Some exporters write an unknown length as -1 or "?".
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param.strip("?") or None
        for dim in tensor.shape.dim
    ]


def _substituted(shape: Declared | None, bound: Mapping[str, int]) -> Declared | None:
    return shape and [bound.get(dim, dim) if isinstance(dim, str) else dim for dim in shape]


def _match(name: str, declared: Declared | None, shape: Sequence[int], bound: dict[str, int]) -> None:
    problem = f"the input {name!r} cannot have the shape {_spelled(shape)}"
    if min(shape, default=0) < 0:
        raise OptionError(f"{problem}: a length is negative")
    if declared is None:
        return
    if len(declared) != len(shape) or any(isinstance(dim, int) and dim != n for dim, n in zip(declared, shape)):
        raise OptionError(f"{problem}: the model declares {_spelled(declared)}")
    for dim, length in zip(declared, shape):
        if isinstance(dim, str) and bound.setdefault(dim, length) != length:
            raise OptionError(f"{problem}: {dim!r} is already {bound[dim]}")


def _refuse_unbound(shapes: Mapping[str, Declared | None]) -> None:
    flags: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        if shape is None or None in shape:
            example = "AxBx..." if shape is None else _spelled([n if isinstance(n, int) else "N" for n in shape])
            flags[f"--shape {shlex.quote(f'{name}={example}')}"] = [name]
        for dim in dict.fromkeys(shape or ()):
            if isinstance(dim, str):
                flags.setdefault(f"--dim {shlex.quote(f'{dim}=N')}", []).append(name)
    if flags:
        lines = [f"  {flag}  (for {abridged(names)})" for flag, names in flags.items()]
        raise ShapesNeededError("\n".join(["the model has dimensions with no size; bind them with:", *lines]))


def _spelled(shape: Sequence[int | str | None]) -> str:
    return "x".join("?" if dim is None else str(dim) for dim in shape) or "scalar"
