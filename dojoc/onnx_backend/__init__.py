"""dojoc behind `onnx.backend.base.Backend`. docs/conformance.md describes it.

The module itself is a backend, as `onnx.backend.test.BackendTest` expects.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from dojoc.frontend.onnx.files import checked_external_files, open_model
from dojoc.onnx_backend.arguments import as_array, by_name
from dojoc.onnx_backend.prepared import PreparedModel
from dojoc.options import Options
from dojort.errors import DojocError, InputError, ModelError, OptionError

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_RUNNER_KEYWORDS = ("rtol", "atol")  # ONNX's test runner passes its own settings on to `prepare`.


class Backend(base.Backend):
    """Every method takes the keywords of `dojoc.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """The executor runs on the host's CPU, whichever machine it models."""
        return str(device).partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **keywords: Any) -> PreparedModel:
        """`model` is a ModelProto or a path. It is compiled now if it can be, and otherwise when it is run."""
        if not cls.supports_device(device):
            raise OptionError(f"the device must be 'CPU', not {device!r}; choose the machine to model with target=")
        if not isinstance(model, str | os.PathLike | onnx.ModelProto):
            raise ModelError(f"cannot prepare a {type(model).__name__}: give a ModelProto or the path of one")
        options = Options.from_keywords(**{k: v for k, v in keywords.items() if k not in _RUNNER_KEYWORDS})
        if options.expert_load != 1:
            raise OptionError("the option 'expert_load' applies to PyTorch models that are timed without weights")
        options.machine()
        # A run may compile again, long after the caller has gone on to change its model.
        opened = open_model(deepcopy(model))
        if options.weights:
            checked_external_files(opened)
        return PreparedModel(opened, options)

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **keywords: Any) -> bool:
        """Whether `prepare` accepts the model, which takes as long to find out."""
        try:
            cls.prepare(model, device, **keywords)
        except DojocError:
            return False
        return True

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **keywords: Any
    ) -> tuple[Any, ...]:
        """`opset_version` defaults to the newest. Types and shapes follow from `inputs`, not from `outputs_info`."""
        opsets = {node.domain: 1, "": keywords.pop("opset_version", onnx.defs.onnx_opset_version())}
        given = _node_inputs(node, inputs)
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], node.op_type, [_declared(*each) for each in given.items()], outputs)
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items() if domain != "ai.onnx"]
        return cls.run_model(helper.make_model(graph, opset_imports=imports), given, device, **keywords)


def _node_inputs(node: onnx.NodeProto, inputs: Any) -> dict[str, Any]:
    """A list may skip the inputs that the node omits or repeats, or hold a place for each."""
    names = list(dict.fromkeys(filter(None, node.input)))
    if isinstance(inputs, list | tuple) and len(inputs) != len(names):
        places = list(node.input) if len(inputs) == len(node.input) else list(filter(None, node.input))
        inputs = {name: value for name, value in by_name(places, inputs).items() if name}
    return dict(inputs) if isinstance(inputs, Mapping) else by_name(names, inputs)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    """A list of arrays is a sequence, and None an empty optional."""
    is_sequence = isinstance(value, list) and all(isinstance(part, np.ndarray) for part in value)
    sample = next(iter(value), None) if is_sequence else value
    dtype = np.dtype(np.float32) if sample is None else as_array(name, sample).dtype
    try:
        kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), None)
    except (KeyError, ValueError):
        raise InputError(f"the input {name!r} has the type {dtype}, which ONNX lacks") from None
    kind = helper.make_sequence_type_proto(kind) if is_sequence else kind
    return helper.make_value_info(name, helper.make_optional_type_proto(kind) if value is None else kind)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
