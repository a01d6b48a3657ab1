"""onnxruntime as the reference for ONNX models."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from scipy.special import log_softmax

from dojoc.check.compare import Comparison, Tolerance, compare
from dojoc.check.reference import Arrays
from dojoc.check.unsigned import without_mixed_signs
from dojoc.frontend.onnx.files import OpenModel, checked_external_files, open_model, read_model
from dojoc.options import Options
from dojoc.passes.losses import IGNORED_LABEL, class_axis_of
from dojort.dtypes import Array, DType
from dojort.errors import ModelError


class Session:
    """onnxruntime, computing just what a model says."""

    def __init__(self, model: OpenModel, is_edited: bool = True) -> None:
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4  # Its errors also come as exceptions.
        # Its fusions may compute something else than the file says, such as 8-bit matmuls for float ones.
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        proto = without_mixed_signs(model.proto)
        source = proto.SerializeToString() if is_edited or proto is not model.proto else str(model.path)
        if model.path and isinstance(source, bytes):
            folder = os.fspath(model.path.parent)
            settings.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
            # Without the model's own path, it would not follow a download cache's links.
            linked = {name: path for name, path in checked_external_files(model).items() if path.is_symlink()}
            self._mapped = [np.memmap(path, mode="c") for path in linked.values()]
            if linked:
                sizes = [data.size for data in self._mapped]
                settings.add_external_initializers_from_files_in_memory(list(linked), self._mapped, sizes)
        with refusing("onnxruntime refuses this model, so there is nothing to compare with (`dojoc compile` may work)"):
            self._session = onnxruntime.InferenceSession(source, settings, ["CPUExecutionProvider"])

    def run(self, feeds: Arrays) -> Arrays:
        session = self._session
        names = [output.name for output in session.get_outputs()]
        with refusing("onnxruntime cannot run the model"):
            taken = {each.name: np.asarray(feeds[each.name], order="C") for each in session.get_inputs()}
            results = session.run_with_ort_values(names, {name: _to_ort(array) for name, array in taken.items()})
            return dict(zip(names, map(_from_ort, results)))


class OnnxReference:
    name = "onnxruntime"

    def __init__(self, path: str | Path, options: Options, first_output: str) -> None:
        if options.train:
            refuse_training_modes(Path(path))
        self._session = Session(open_model(path), is_edited=False)
        self._options, self._first_output = options, first_output

    def examples(self) -> Arrays:
        return {}

    def outputs(self, feeds: Arrays) -> Arrays:
        return self._session.run(feeds)

    def compare_step(
        self, feeds: Arrays, loss: Array, state: Callable[[], Arrays], tolerance: Tolerance
    ) -> tuple[list[Comparison], list[str]]:
        first: Any = self.outputs(feeds)[self._first_output].astype(np.float64)
        if self._options.loss == "mse":
            first = np.mean((first - feeds["labels"].astype(np.float64)) ** 2)
        elif self._options.loss:
            axis, counted = class_axis_of(first.shape, self._options.class_axis), feeds["labels"] != IGNORED_LABEL
            labels = np.expand_dims(feeds["labels"] * counted, axis)
            first = -np.take_along_axis(log_softmax(first, axis), labels, axis).squeeze(axis)[counted].mean()
        comparison = compare("loss", loss.astype(np.float64), np.asarray(first).reshape(()), tolerance.outputs)
        return [comparison], ["onnxruntime does not train, so the weights after the step are not compared."]


def _to_ort(array: Array) -> Any:
    """By its ONNX type, since onnxruntime does not know bfloat16 and the like as NumPy types."""
    if DType.of(array.dtype).bits < 8:  # It reads them packed, from the start of the array's memory.
        packed = numpy_helper.from_array(array).raw_data.ljust(array.nbytes, b"\0")
        array = np.frombuffer(bytearray(packed), array.dtype).reshape(array.shape)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, helper.np_dtype_to_tensor_dtype(array.dtype))


def _from_ort(value: Any) -> Array:
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw))


def refuse_training_modes(path: Path) -> None:
    model = read_model(path)
    for node in (node for holder in (model.graph, *model.functions) for node in holder.node):
        if node.op_type == "BatchNormalization" and not any(node.output[1:]):
            raise ModelError(
                f"training normalises by the batch's statistics in {node.name or node.output[0]!r}, where onnxruntime "
                "uses the stored ones, so their losses differ. Check without --train, or check the PyTorch model."
            )


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions have no base class of their own.
        raise ModelError(f"{problem}: {' '.join(str(error).split())}") from None
