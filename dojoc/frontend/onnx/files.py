"""Reads model files and the tensors in or beside them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from dojoc.frontend.onnx.structure import all_nodes, subgraphs
from dojort.dtypes import Array, DType
from dojort.errors import ModelError
from dojort.files import reason, require_content

MAX_FILE_BYTES = 2**31 - 1  # Protobuf's own limit; larger models keep their weights in external data
_HASH = re.compile("[0-9a-f]{30}")


@dataclass(frozen=True)
class OpenModel:
    proto: onnx.ModelProto
    path: Path | None  # Its external data lies beside this file


def open_model(source: str | os.PathLike[str] | onnx.ModelProto) -> OpenModel:
    if isinstance(source, onnx.ModelProto):
        return OpenModel(source, None)
    return OpenModel(read_model(Path(source)), Path(source).absolute())


def read_model(path: Path) -> onnx.ModelProto:
    """The model without its external data."""
    require_content(path, ModelError)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(f"{path} is not an ONNX model: it is larger than 2 GiB, which no .onnx file can be")
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {reason(error)}") from None
    try:
        model = onnx.ModelProto.FromString(data)
        # A file that is cut between two fields still parses, but the operator sets follow the graph.
        if model.HasField("graph") and model.opset_import:
            return model
    except DecodeError:
        pass
    raise ModelError(f"{path} is truncated, damaged or not an ONNX model; export or download it again")


@cache
def dtype_of(code: int) -> DType:
    try:
        return DType.of(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, ValueError):
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise ModelError(f"the element type {name} is not supported") from None


def tensor_reader(tensor: TensorProto | onnx.SparseTensorProto, model_path: Path | None) -> Callable[[], Array]:
    """A function that reads the tensor. No data is touched until it is called."""

    def read() -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, at = (tensor_reader(part, model_path)() for part in (tensor.values, tensor.indices))
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            dense.flat[at if at.ndim == 1 else np.ravel_multi_index(tuple(at.T), dense.shape)] = values
            return dense
        if tensor.data_location == TensorProto.EXTERNAL:
            return _read_external(tensor, model_path)
        return numpy_helper.to_array(tensor)

    def read_or_refuse() -> Array:
        with _blaming(header(tensor)):
            return read()

    return read_or_refuse


def checked_external_files(model: OpenModel) -> dict[str, Path]:
    """Those that hold its initializers, by location. It reads no data, but refuses what reading would refuse."""
    files: dict[str, Path] = {}
    graphs = [model.proto.graph, *(graph for node in all_nodes(model.proto.graph.node) for graph in subgraphs(node))]
    for tensor in (tensor for graph in graphs for tensor in graph.initializer):
        if tensor.data_location == TensorProto.EXTERNAL:
            with _blaming(tensor):
                path, _, _ = _locate(tensor, model.path)
            files |= {entry.value: path for entry in tensor.external_data if entry.key == "location"}
    return files


@contextmanager
def _blaming(tensor: TensorProto) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        raise ModelError(f"the data of the tensor {tensor.name!r} is damaged: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot read the external data of {tensor.name!r}: {error}") from None


def initializers(graph: onnx.GraphProto) -> list[TensorProto | onnx.SparseTensorProto]:
    return [*graph.initializer, *graph.sparse_initializer]


def header(tensor: TensorProto | onnx.SparseTensorProto) -> TensorProto:
    """The part that holds the name and the element type."""
    return tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor


def _locate(tensor: TensorProto, model_path: Path | None) -> tuple[Path, int, int]:
    """The file, offset and length of its external data, all of which is there."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    path = _external_path(tensor.name, fields.get("location", ""), model_path)
    offset, length = int(fields.get("offset", 0)), -(-prod(tensor.dims) * dtype_of(tensor.data_type).bits // 8)
    if offset < 0:
        raise ValueError(f"its offset is {offset}")
    if int(fields.get("length", length)) < length:
        raise ValueError(f"it has {fields['length']} bytes, but its shape needs {length}")
    if not path.is_file():
        raise ModelError(
            f"the external data file {path}, which holds {tensor.name!r}, is missing; "
            "put it beside the model, or use --no-weights for timing only"
        )
    if length:
        require_content(path, ModelError)
    if (size := path.stat().st_size) < offset + length:
        raise ModelError(f"{path} is truncated: it has {size} bytes, but {tensor.name!r} ends at {offset + length}")
    return path, offset, length


def _read_external(tensor: TensorProto, model_path: Path | None) -> Array:
    path, offset, length = _locate(tensor, model_path)
    dtype, data = dtype_of(tensor.data_type), np.fromfile(path, np.uint8, length, offset=offset)
    if dtype.bits < 8:
        return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes()))
    return data.view(dtype.numpy).reshape(tuple(tensor.dims))


def _external_path(name: str, location: str, model_path: Path | None) -> Path:
    if model_path is None:
        raise ModelError(
            f"the tensor {name!r} is stored in {location!r}; pass the model's path, or load it with its external data"
        )
    path = model_path.parent / location
    target = Path(os.path.realpath(path))
    # Caches link to blobs that are named by a hash, in any folder. A stranger's link cannot guess a private one.
    if not (
        target.is_relative_to(model_path.parent.resolve())
        or target.parent == model_path.resolve().parent
        or (path.is_symlink() and _HASH.search(target.name))
    ):
        raise ModelError(f"the external data of {name!r} is at {location!r}, which is outside the model's folder")
    return path
