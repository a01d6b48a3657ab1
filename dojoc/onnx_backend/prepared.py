"""A model that is compiled for each kind of input that it meets."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from onnx.backend.base import BackendRep, namedtupledict

from dojoc.compiler import compile_graph
from dojoc.frontend.onnx.files import OpenModel
from dojoc.frontend.onnx.importer import import_bound
from dojoc.frontend.onnx.inputs import Bindings, Parts, ShapesNeededError
from dojoc.frontend.onnx.static import ValuesNeededError
from dojoc.onnx_backend.arguments import Arguments, arguments_of
from dojoc.options import Options
from dojort.dtypes import Array
from dojort.errors import InputError, OptionError
from dojort.program.program import Program

_PROGRAMS_KEPT = 8  # Each holds a copy of the weights.


@dataclass(frozen=True)
class _Specialised:
    program: Program
    outputs: dict[str, Parts]
    bindings: Bindings

    def suits(self, arguments: Arguments) -> bool:
        bindings, tensors, ports = self.bindings, arguments.tensors, self.program.code.inputs
        return (
            (bindings.containers, bindings.overridden) == (arguments.containers, arguments.overridden)
            and all(ports[name].shape == array.shape for name, array in tensors.items() if name in ports)
            and all(_bits(tensors[name]) == _bits(array) for name, array in bindings.values.items())
        )


class PreparedModel(BackendRep):
    """What `prepare` returns. Its interface is `run` and `program`."""

    def __init__(self, model: OpenModel, options: Options) -> None:
        self._model, self._options = model, options
        self._recent: list[_Specialised] = []  # The latest comes last.
        with suppress(ShapesNeededError, ValuesNeededError):
            self._recent.append(self._compile(Bindings(options.dims, options.shapes, constants=options.constants)))

    @property
    def program(self) -> Program | None:
        """The one last compiled or run, for its `summary()`. None while the model waits for its first inputs."""
        return self._recent[-1].program if self._recent else None

    def run(self, inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        """The outputs, by position and by name. A sequence is a list, and an empty optional is None."""
        if keywords:
            raise OptionError(f"run takes no keyword {next(iter(keywords))!r}; give compile options to prepare")
        added = ["labels"] * bool(self._options.loss) + ["lr"] * bool(self._options.train)
        arguments = arguments_of(self._model.proto.graph, inputs, added, self._options.constants)
        chosen = next((each for each in self._recent if each.suits(arguments)), None) or self._specialise(arguments)
        self._recent = [*(each for each in self._recent if each is not chosen), chosen][-_PROGRAMS_KEPT:]
        fed = {name: array for name, array in arguments.tensors.items() if name not in chosen.bindings.values}
        results = chosen.program.run(fed | arguments.others)
        outputs = {name: _gathered(parts, results) for name, parts in chosen.outputs.items()}
        names = list(outputs) if self._options.train else [info.name for info in self._model.proto.graph.output]
        named_tuple: Any = namedtupledict("Outputs", names)
        return named_tuple(*(outputs[name] for name in names))

    def _specialise(self, arguments: Arguments) -> _Specialised:
        """Only the inputs that a shape, an axis or a branch depends on become constants."""
        options, tensors = self._options, arguments.tensors
        if options.train and self._recent:
            raise InputError("these inputs need another program, which would lose the training so far; keep the shapes")
        shapes = {name: array.shape for name, array in tensors.items()}
        for name in shapes.keys() & options.shapes.keys():
            if shapes[name] != options.shapes[name]:
                raise InputError(f"the input {name!r} has the shape {shapes[name]}, not {options.shapes[name]}")
        bindings = Bindings(
            options.dims, options.shapes | shapes, {}, arguments.containers, arguments.overridden, options.constants
        )
        while True:
            try:
                return self._compile(bindings)
            except ValuesNeededError as error:
                bindings = replace(bindings, values={name: tensors[name] for name in (*bindings.values, *error.inputs)})

    def _compile(self, bindings: Bindings) -> _Specialised:
        graph, outputs = import_bound(self._model, bindings, training=self._options.train is not None)
        program = compile_graph(graph, self._options)
        if bindings.values:
            note = (
                f"It is compiled for the given values of {', '.join(map(repr, bindings.values))}. "
                "What follows from those alone may have been computed while compiling, and then takes no modelled time."
            )
            facts = program.code.facts
            program.code = replace(program.code, facts=replace(facts, notes=(*facts.notes, note)))
        return _Specialised(program, {"loss": "loss"} if self._options.train else outputs, bindings)


def _bits(array: Array) -> Hashable:
    return array.shape, array.tobytes()


def _gathered(parts: Parts, results: dict[str, Array]) -> Array | list[Array] | None:
    return None if parts is None else results[parts] if isinstance(parts, str) else [results[name] for name in parts]
