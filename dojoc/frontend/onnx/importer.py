"""Runs through a model's nodes once, with static shapes, building the Graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast
from zlib import crc32

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto

import dojoc.frontend.onnx.operators  # noqa: F401  (fills the registry)
from dojoc.frontend.fixed_inputs import fixed_array
from dojoc.frontend.names import check_names
from dojoc.frontend.onnx.custom import convert_user_operator, user_operator
from dojoc.frontend.onnx.expansion import Expansion
from dojoc.frontend.onnx.files import (
    OpenModel,
    checked_external_files,
    dtype_of,
    header,
    initializers,
    open_model,
    tensor_reader,
)
from dojoc.frontend.onnx.functions import function_schema, resolved_attributes, schema_body
from dojoc.frontend.onnx.inputs import Bindings, Parts, bind_inputs, element_names, flattened
from dojoc.frontend.onnx.parameters import trainable_names
from dojoc.frontend.onnx.registry import OPERATORS, Item, Node, Subgraph, qualified
from dojoc.frontend.onnx.schemas import misuse
from dojoc.frontend.onnx.static import LimitedBuilder
from dojoc.frontend.onnx.structure import check_text, in_order, keeps_condition, label
from dojoc.frontend.onnx.support import domain_of, functions_of, is_supported, opsets_of, unsupported_operators
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.graph import Graph, Shape, Value
from dojoc.ir.limits import MAX_OPERATIONS, check_limit
from dojort.dtypes import Array, DType
from dojort.errors import DojocError, ModelError

_PLAIN = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS)


def import_onnx(
    source: str | Path | onnx.ModelProto | OpenModel,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, Any] | None = None,
    training: bool = False,
    weights: bool = False,
) -> Graph:
    """The model as a Graph whose weights have not been read.

    `dims` binds symbolic dimensions, `shapes` gives whole shapes by input, and `constants` values.
    With `training`, batch normalisation uses the batch's statistics and keeps the running ones as state.
    With `weights`, external data that is absent is refused now, and not when it is read.
    """
    model = source if isinstance(source, OpenModel) else open_model(source)
    if weights:
        checked_external_files(model)
    graph, outputs = import_bound(model, Bindings(dims or {}, shapes or {}, constants=constants or {}), training)
    for name, parts in outputs.items():
        if parts != name:
            raise ModelError(f"the output {name!r} is a sequence or is empty, which only dojoc.onnx_backend can give")
    return graph


def import_bound(model: OpenModel, bindings: Bindings, training: bool = False) -> tuple[Graph, dict[str, Parts]]:
    """The Graph, and which of its outputs make up each of the model's."""
    check_text(model.proto)
    return _Importer(model.proto, model.path, training).run(bindings)


@dataclass(frozen=True)
class _Scope:
    """What the nodes of one graph or function body can see."""

    values: ChainMap[str, Item]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # Of the calling node
    repeats: int = 1  # How often the loops around it will run it
    prefix: str = ""
    layer: str = ""  # Inside a standard operator's body, whose node names mean nothing to the user

    def get(self, name: str) -> Item:
        if name and name not in self.values:
            raise ModelError(f"nothing produces the value {name!r}")
        return self.values[name] if name else None


class _Importer:
    def __init__(self, model: onnx.ModelProto, path: Path | None, training: bool) -> None:
        self.builder = LimitedBuilder()
        self.training = training
        self._model = model
        self._path = path
        self._opsets = opsets_of(model.opset_import)
        self._functions = functions_of(model)
        self._expansion = Expansion(self._functions)
        self._state_dict: dict[str, Value] = {}
        self._run_counter: Tensor | None = None
        self._nodes_run = 0
        self._fixed_inputs: dict[str, Array] = {}

    def run(self, bindings: Bindings) -> tuple[Graph, dict[str, Parts]]:
        graph = self._model.graph
        if not graph.output:
            raise ModelError("the model has no outputs")
        if not self._opsets:
            raise ModelError("the model names no operator set")
        if (opset := self._opsets.get("", 0)) > (newest := onnx.defs.onnx_opset_version()):
            raise ModelError(f"the model uses opset {opset}, but the installed onnx package knows only up to {newest}")
        check_limit(self._expansion.nodes_in(graph.node), MAX_OPERATIONS, "nodes, with functions expanded,")
        # An unsupported operator inside a subgraph matters only if its branch is taken.
        if not all(is_supported(node, self._opsets, self._functions) for node in graph.node):
            raise unsupported_operators(self._model)
        scope = _Scope(ChainMap(), self._opsets)
        self._add_inputs(scope, bindings)
        nodes = self._add_parameters(scope)
        self._run_nodes(nodes, scope)
        outputs: dict[str, Tensor] = {}
        parts: dict[str, Parts] = {}
        for name in (info.name for info in graph.output):
            item, parts[name] = scope.get(name), None
            if isinstance(item, Tensor):
                outputs[name], parts[name] = item, name
            elif item is not None:
                parts[name] = names = element_names(name, len(item))
                outputs.update(zip(names, item))
        built = replace(self.builder.finish(outputs), state_dict=self._state_dict, fixed_inputs=self._fixed_inputs)
        return built.pruned(), parts

    def random_key(self, seed: float | None) -> Tensor:
        if self._run_counter is None:
            self._run_counter = self.builder.state("random_counter", (), DType.I64, lambda: np.zeros((), np.int64))
            self.builder.update(self._run_counter, self._run_counter + 1)
        return self._run_counter + (crc32(f"{seed} {self._nodes_run}".encode()) << 30)

    def persist(self, name: str, initial: Tensor) -> Tensor:
        state = self.builder.state(name, initial.shape, initial.dtype, initial.numpy)
        self._state_dict[name] = state.value
        return state

    def _add_inputs(self, scope: _Scope, bindings: Bindings) -> None:
        graph, values, constants = self._model.graph, bindings.values, bindings.constants
        inputs = flattened(graph.input, bindings.containers)
        check_names([*values, *constants], [info.name for info in inputs], "input")
        stored = {header(tensor).name for tensor in initializers(graph)}.difference(
            values, constants, bindings.overridden
        )
        shapes = {name: np.shape(given) for name, given in constants.items() if np.ndim(given)}
        shapes |= {**bindings.shapes, **{name: np.shape(array) for name, array in values.items()}}
        bound = bind_inputs([info for info in inputs if info.name not in stored], bindings.dims, shapes)
        for name, (shape, dtype) in bound.items():
            try:
                if name in constants:
                    scope.values[name] = self._fixed_input(name, constants[name], shape, dtype)
                elif name in values:
                    scope.values[name] = self.builder.constant(values[name], dtype, name)
                else:
                    scope.values[name] = self.builder.input(name, shape, dtype)
            except ModelError as error:
                raise ModelError(f"input {name!r}: {error}") from None
        for name, parts in bindings.containers.items():
            scope.values[name] = None if parts is None else [cast(Tensor, scope.values.pop(part)) for part in parts]

    def _fixed_input(self, name: str, given: Any, shape: Shape, dtype: DType) -> Tensor:
        array = self._fixed_inputs[name] = fixed_array(name, given, shape, dtype)
        if np.ndim(given) or not array.size:
            return self.builder.constant(array, dtype, name)
        with self.builder.layer(name):
            return ops.full(self.builder, shape, array.flat[0].item(), dtype)

    def _add_parameters(self, scope: _Scope) -> Sequence[NodeProto]:
        """Adds the main graph's initializers, and returns the nodes that are left to run."""
        graph = self._model.graph
        tensors = {header(tensor).name: tensor for tensor in initializers(graph)}
        nodes = []
        for node in graph.node:
            # Exporters store parameters that happen to be equal only once, but training must let them drift apart.
            if self.training and node.op_type == "Identity" and node.output and set(node.input) & tensors.keys():
                tensors[node.output[0]] = tensors[node.input[0]]
            else:
                nodes.append(node)
        trainable = trainable_names(graph, {n: t for n, t in tensors.items() if isinstance(t, onnx.TensorProto)})
        for name, tensor in tensors.items():
            if name not in scope.values:
                scope.values[name] = weight = self._weight(name, tensor, name in trainable)
                self._state_dict[name] = weight.value
        return nodes

    def _weight(self, name: str, tensor: onnx.TensorProto | onnx.SparseTensorProto, trainable: bool = False) -> Tensor:
        try:
            dtype = dtype_of(header(tensor).data_type)
            return self.builder.weight(name, tensor.dims, dtype, tensor_reader(tensor, self._path), trainable)
        except ModelError as error:
            raise ModelError(f"tensor {name!r}: {error}") from None

    def _run_nodes(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        for node in in_order(nodes):
            self._nodes_run = check_limit(self._nodes_run + 1, MAX_OPERATIONS, "nodes after unrolling")
            layer = scope.layer or scope.prefix + label(node)
            place = f"its {node.op_type}" if scope.layer else f"node {label(node)!r} ({node.op_type})"
            try:
                with self.builder.layer(layer):
                    results = self._convert(node, scope, layer)
                if any(node.output[len(results) :]):
                    raise ModelError(f"only {len(results)} of its {len(node.output)} outputs can be computed")
            except DojocError as error:
                error.args = (f"{place}: {error}",)
                raise
            except Exception as error:  # A malformed node can break a converter's assumptions in any way.
                raise ModelError(f"{place}: {_fault(node, scope)}") from error
            scope.values.update(zip(node.output, results))

    def _convert(self, node: NodeProto, scope: _Scope, layer: str) -> Sequence[Item]:
        if not is_supported(node, scope.opsets, self._functions):
            raise ModelError(f"{node.op_type} is not supported") if scope.layer else unsupported_operators(self._model)
        names = list(node.input)
        while names and not names[-1]:
            names.pop()
        inputs = [scope.get(name) for name in names]
        attributes = resolved_attributes(node, scope.attributes)
        name = qualified(node.domain, node.op_type)
        if defined := user_operator(node):
            arguments = {key: self._attribute(value, scope, key) for key, value in attributes.items()}
            return convert_user_operator(defined, inputs, arguments)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, inputs, attributes, replace(scope, prefix=f"{layer}/"))
        opset = scope.opsets.get(domain_of(node.domain), 1)
        if name in OPERATORS:
            first = next(iter(node.output), "")
            arguments = {key: self._attribute(value, scope, first) for key, value in attributes.items()}
            return OPERATORS[name](Node(self, opset, names, node.output), inputs, arguments)
        # A body is built for the inputs and outputs that are present, so those passed on as omitted lose their names.
        present = [name if item is not None else "" for name, item in zip(names, inputs)]
        call = NodeProto(op_type=node.op_type, input=present, output=node.output, attribute=attributes.values())
        body = schema_body(function_schema(domain_of(node.domain), node.op_type, opset), opset, call, inputs)
        return self._call(body, inputs, attributes, replace(scope, layer=layer))

    def _call(
        self, function: onnx.FunctionProto, inputs: list[Item], attributes: Mapping[str, AttributeProto], outer: _Scope
    ) -> list[Item]:
        values: ChainMap[str, Item] = ChainMap(dict(zip(function.input, inputs)), dict.fromkeys(function.input))
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        opsets = {**outer.opsets, **opsets_of(function.opset_import)}
        scope = replace(outer, values=values, opsets=opsets, attributes={**defaults, **attributes})
        self._run_nodes(function.node, scope)
        return [values.get(name) for name in function.output]

    def _attribute(self, attribute: AttributeProto, scope: _Scope, name: str) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._weight(name, value)
            case AttributeProto.GRAPH:
                return self._subgraph(value, scope)
        return value

    def _subgraph(self, graph: onnx.GraphProto, outer: _Scope) -> Subgraph:
        stored: dict[str, Item] = {header(t).name: self._weight(header(t).name, t) for t in initializers(graph)}
        names = [info.name for info in graph.input if info.name not in stored]
        size = self._expansion.nodes_in(graph.node)

        def run(inputs: Sequence[Item], steps: int = 1) -> list[Item]:
            repeats = outer.repeats * steps
            check_limit(repeats * size, MAX_OPERATIONS, "nodes after unrolling")
            if len(inputs) != len(names):
                raise ModelError(f"its graph takes {len(names)} inputs, but is given {len(inputs)}")
            scope = replace(outer, values=outer.values.new_child(stored | dict(zip(names, inputs))), repeats=repeats)
            self._run_nodes(graph.node, scope)
            return [scope.get(info.name) for info in graph.output]

        return Subgraph(run, len(graph.output), keeps_condition(graph))


def _fault(node: NodeProto, scope: _Scope) -> str:
    domain, attributes = domain_of(node.domain), resolved_attributes(node, scope.attributes)
    inputs = [name if scope.values.get(name) is not None else "" for name in node.input]
    seen = ", ".join(_describe(scope.values.get(name)) for name in node.input)
    settings = (f"{name}={onnx.helper.get_attribute_value(a)}" for name, a in attributes.items() if a.type in _PLAIN)
    return misuse(domain, node.op_type, scope.opsets.get(domain, 1), inputs, attributes) or (
        f"its inputs ({seen}) do not fit each other or its attributes ({', '.join(settings) or 'none'})"
    )


def _describe(item: Item) -> str:
    return f"{item.dtype}{list(item.shape)}" if isinstance(item, Tensor) else "none" if item is None else "a sequence"
