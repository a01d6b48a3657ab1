"""Reads model files and the tensors in or beside them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import prod
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from dojort.dtypes import Array, DType
from dojort.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`"


def read_model(path: Path) -> onnx.ModelProto:
    """The model without its external data."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if not data:
        raise ModelError(f"{path} is empty")
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{path} {_LFS_ADVICE}")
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
        try:
            return read()
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"the data of the tensor {header(tensor).name!r} is damaged: {error}") from None

    return read_or_refuse


def header(tensor: TensorProto | onnx.SparseTensorProto) -> TensorProto:
    """The part that holds the name and the element type."""
    return tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor


def _read_external(tensor: TensorProto, model_path: Path | None) -> Array:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    path = _external_path(tensor.name, fields.get("location", ""), model_path)
    dtype, offset = dtype_of(tensor.data_type), int(fields.get("offset", 0))
    length = -(-prod(tensor.dims) * dtype.bits // 8)
    if int(fields.get("length", length)) < length:
        raise ValueError(f"it has {fields['length']} bytes, but its shape needs {length}")
    if not path.is_file():
        raise ModelError(
            f"the external data file {path}, which holds {tensor.name!r}, is missing; "
            "put it beside the model, or use --no-weights for timing only"
        )
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(f"{path} {_LFS_ADVICE}")
            if (size := path.stat().st_size) < offset + length:
                raise ModelError(
                    f"{path} is truncated: it has {size} bytes, but {tensor.name!r} ends at {offset + length}"
                )
            data = np.memmap(file, np.uint8, "r", offset, length) if length else np.zeros(0, np.uint8)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if dtype.bits < 8:
        return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes()))
    # A copy is aligned, and does not hold the file open.
    return np.array(data).view(dtype.numpy).reshape(tuple(tensor.dims))


def _external_path(name: str, location: str, model_path: Path | None) -> Path:
    if model_path is None:
        raise ModelError(
            f"the tensor {name!r} is stored in {location!r}; pass the model's path, or load it with its external data"
        )
    path = model_path.parent / location
    # A download cache links both the model and its data into one folder of blobs.
    target = path.resolve()
    if not target.is_relative_to(model_path.parent.resolve()) and target.parent != model_path.resolve().parent:
        raise ModelError(f"the external data of {name!r} is at {location!r}, which is outside the model's folder")
    return path
