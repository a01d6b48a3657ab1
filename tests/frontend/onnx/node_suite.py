"""Runs the cases of ONNX's node suite through the importer and the interpreter."""

import numpy as np
import onnx
from onnx import numpy_helper

from dojoc.frontend.onnx.files import open_model
from dojoc.frontend.onnx.importer import import_bound
from dojoc.frontend.onnx.inputs import Bindings
from dojoc.frontend.onnx.static import ValuesNeededError
from dojoc.ir.interpret import interpret
from dojoc.ir.verify import verify
from dojort.dtypes import DType
from dojort.errors import ModelError

# The cases whose stored outputs we do not give, and why
OTHER_OUTPUTS = {
    "bernoulli.*|training_dropout(_default)?(_mask)?": "the outputs come from NumPy's random generator",
    "logsoftmax_small_log_probability_.*_expanded(_ver18)?": "the expansion rounds log(1 + tiny) to 0 in any runtime",
    "dft_inverse(_opset19)?": "it stores 1.9e-7 where the exact result, and ours, is 0",
    "optional_has_element_empty_optional_input": "an optional input must be fed",
}


def as_array(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def run_specialised(model, feeds):
    """The outputs, with only those inputs made constant that the importer asks for."""
    values = {}
    while True:
        shapes = {name: x.shape for name, x in feeds.items() if hasattr(x, "shape") and name not in values}
        try:
            graph, parts = import_bound(open_model(model), Bindings(shapes=shapes, values=values))
            if any(part != name for name, part in parts.items()):
                raise ModelError("an output is a sequence or is empty, which the backend's tests cover")
            verify(graph)
            return interpret(graph, feeds)
        except ValuesNeededError as error:
            values |= {name: feeds[name] for name in error.inputs}


def check_case(model, data_sets, rtol, atol):
    for inputs, expected in data_sets:
        feeds = {info.name: as_array(item) for info, item in zip(model.graph.input, inputs)}
        outputs = run_specialised(model, feeds)
        for got, want in zip(outputs.values(), map(as_array, expected), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), (got.shape, got.dtype, want.shape, want.dtype)
            dtype = DType.of(got.dtype)
            if dtype.is_float:
                # ONNX's own runner allows bfloat16 two units in the last place.
                relative = max(rtol, 2**-6) if dtype is DType.BF16 else rtol
                np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), relative, atol)
            else:
                np.testing.assert_array_equal(got.astype(dtype.carrier), want.astype(dtype.carrier))
