"""Builds the graph of a whole PyTorch model, with its weights and the buffers that it updates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.exported_gradients import refuse_lost_gradients
from dojoc.frontend.torch.fakes import Fakes
from dojoc.frontend.torch.functional import Functional
from dojoc.frontend.torch.lowering import lower, unpacked
from dojoc.frontend.torch.naming import input_names, named_outputs, parameter_names, program_input_names, uncompiled
from dojoc.frontend.torch.registry import Context
from dojoc.frontend.torch.rules.complex_numbers import Complex
from dojoc.frontend.torch.shapes import concrete_inputs, example_leaves, resized
from dojoc.frontend.torch.sharing import Shared, is_trainable, overlapping, shared_memory
from dojoc.frontend.torch.specialize import is_symbolic
from dojoc.frontend.torch.storage import Layout
from dojoc.frontend.torch.tensors import ir_dtype, packed, to_numpy
from dojoc.frontend.torch.threads import tracing_alone
from dojoc.frontend.torch.trace import Trace
from dojoc.frontend.torch.tracing import trace_module
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.graph import Graph
from dojort.collecting import rare_collections
from dojort.dtypes import Array, DType
from dojort.errors import ModelError


@rare_collections()
@tracing_alone()
def import_torch(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: tuple[Any, ...] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    for_training: bool = False,
) -> Graph:
    """The model as a graph, in the train or eval mode that it is in. Weights are read from it only on demand.

    Set `for_training` if the graph will be differentiated. Max pooling then pays to send each gradient to the first of
    equal maxima, as PyTorch does, and a model whose gradients an export cannot express is refused.
    """
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    fakes = Fakes()
    if isinstance(model, torch.nn.Module):
        model = uncompiled(model)
        if example_inputs is None:
            raise ModelError("a torch.nn.Module needs a tuple of example inputs")
        _refuse_scripts(model)
        names = input_names(parameter_names(model, example_inputs), example_inputs)
        example_inputs = resized(names, tuple(example_inputs), dims or {}, shapes or {})
        trace = trace_module(model, example_inputs, fakes, for_training)
        examples = given = pytree.tree_leaves(example_inputs)
        state_dict = model.state_dict(keep_vars=True)
    elif isinstance(model, ExportedProgram):
        if for_training:
            refuse_lost_gradients(model)
        names, given = program_input_names(model), example_leaves(model, example_inputs) or []
        examples = concrete_inputs(model, example_inputs, dims or {}, shapes or {})
        trace, state_dict = Trace.of(model), model.state_dict
    else:
        raise ModelError(f"expected a torch.nn.Module or an ExportedProgram, not {type(model).__name__}")
    keyed = {name: x for name, x in state_dict.items() if isinstance(x, torch.Tensor)}
    held = _held_tensors(trace, keyed)
    stored = shared_memory(held)
    if for_training:
        _require_trainable(held, stored, keyed, is_module=isinstance(model, torch.nn.Module))
    flat = _flatten(trace, dict(zip(names, examples)), held, stored, keyed, fakes, for_training)
    _require_own_memory([name for name in names if name in flat.new_inputs], dict(zip(names, given)), held)
    return _build(trace, flat, held, stored, keyed, for_training)


def _refuse_scripts(module: torch.nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise ModelError(
                f"{f'the layer {name}' if name else 'the model'} is a TorchScript ScriptModule, which torch.export "
                "cannot trace: give the nn.Module that it was made from, or export it to ONNX"
            )


def _held_tensors(trace: Trace, keyed: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The state dict, and whatever else the graph reads that is no input."""
    held = {**keyed, **{name: trace.tensors[name] for name in trace.held.values() if name not in keyed}}
    if sparse := [name for name, x in held.items() if x.layout != torch.strided]:
        raise ModelError(f"{sparse[0]} is a sparse tensor: store it with to_dense()")
    return held


def _require_trainable(
    held: Mapping[str, torch.Tensor], stored: Sequence[Shared], keyed: Mapping[str, torch.Tensor], is_module: bool
) -> None:
    """An optimizer steps each Parameter apart. A saved program has lost which ones were the same object."""
    if any(x.is_complex() and is_trainable(x) for x in held.values()):
        raise ModelError("a compiled step cannot train complex parameters: store their real and imaginary parts")
    for shared in stored:
        trained = [name for name in shared.views if is_trainable(held[name])]
        for name in shared.views if trained else ():
            is_same = shared.views[name] == Layout.of(shared.base)
            if name in trained:
                is_followed = held[name] is shared.base or (is_same and not is_module)
            else:
                is_followed = is_same or name not in keyed
            if not is_followed:
                other = next(other for other in (*trained, *shared.views) if other != name)
                raise ModelError(
                    f"{name} and {other} are different tensors in the same memory, which a compiled step cannot train: "
                    "keep one Parameter and take its views in forward, as in F.linear(x, self.weight.t())"
                )


def _require_own_memory(written: Sequence[str], given: Mapping[str, Any], held: Mapping[str, torch.Tensor]) -> None:
    """A program is fed each input apart, so it cannot tell whether two are meant to be one."""
    if not written:
        return
    tensors = {f"the input {name}": x for name, x in given.items() if isinstance(x, torch.Tensor)} | dict(held)
    for group in overlapping(tensors):
        if len(group) > 1 and (found := [name for name in written if f"the input {name}" in group]):
            raise ModelError(
                f"forward writes into {found[0]}, and in the example {group[0]} shares memory with {group[1]}. "
                "If that is meant, pass one tensor and take its views in forward; if not, clone one of them"
            )


@dataclass(frozen=True)
class _Flat:
    """A graph without writes. Its placeholders are the `inputs` and then the base of each `Shared`."""

    module: torch.nn.Module
    inputs: dict[str, Layout]
    outputs: list[Any]
    new_inputs: dict[str, fx.Node]
    new_state: dict[str, fx.Node]  # Of bases, and of the views of them that the state dict lists


def _flatten(
    trace: Trace,
    examples: Mapping[str, Any],
    held: Mapping[str, torch.Tensor],
    stored: Sequence[Shared],
    keyed: Mapping[str, torch.Tensor],
    fakes: Fakes,
    for_training: bool,
) -> _Flat:
    functional, fed = Functional(fakes, for_training), dict(zip(trace.inputs, examples))
    layouts = {
        name: _input_layout(examples[name], node.meta.get("val"))
        for node, name in fed.items()
        if isinstance(examples[name], torch.Tensor)
    }
    bases = {shared.name: Layout.of(shared.base) for shared in stored}
    with fakes.active():
        inputs = {name: functional.placeholder(layout) for name, layout in layouts.items()}
        kept: dict[str, torch.Tensor] = {}
        for shared in stored:
            base = functional.placeholder(bases[shared.name], for_training and is_trainable(shared.base))
            for name, view in shared.views.items():
                if name != shared.name:
                    kept[name] = functional.alias(
                        base, view, is_trainable(shared.base) and not held[name].requires_grad
                    )
            kept[shared.name] = base
        arguments = {node: inputs.get(name, examples[name]) for node, name in fed.items()}
        arguments |= {node: kept[name] for node, name in trace.held.items()}
        results = functional.run(trace.module, [arguments[node] for node in trace.graph.find_nodes(op="placeholder")])
        outputs = [functional.node(results[at]) for at in trace.returned]
        for node, new in [(node, functional.node(results[at])) for at, node in trace.writes.items()]:
            functional.write(arguments[node], new)
        for buffer, new in functional.assignments:
            functional.write(buffer, new)
        new_inputs = {name: new for name, fake in inputs.items() if (new := functional.written(fake))}
        new_state: dict[str, fx.Node] = {}
        for shared in stored:
            if reshaped := [name for name, view in shared.views.items() if Layout.of(kept[name]) != view]:
                raise ModelError(f"forward changes the shape or strides of {reshaped[0]} in place, but both are fixed")
            if new := functional.written(kept[shared.name]):
                listed = (name for name, view in shared.views.items() if name in keyed and view != bases[shared.name])
                new_state |= {shared.name: new} | {name: functional.node(kept[name]) for name in listed}
    functional.finish([outputs, list(new_inputs.values()), list(new_state.values())])
    return _Flat(functional.module, layouts, outputs, new_inputs, new_state)


def _input_layout(example: torch.Tensor, traced: torch.Tensor) -> Layout:
    """Strides decide whether `reshape` and the like copy, so they are those that the model was traced with."""
    if not is_symbolic(traced):
        return Layout.of(traced)
    hints = [(stride.node.hint or 0) if isinstance(stride, torch.SymInt) else stride for stride in traced.stride()]
    order = sorted(range(traced.dim()), key=lambda dim: -hints[dim])
    return Layout.of(torch.empty_permuted(example.shape, order, dtype=example.dtype, device="meta"))


def _build(
    trace: Trace,
    flat: _Flat,
    held: Mapping[str, torch.Tensor],
    stored: Sequence[Shared],
    keyed: Mapping[str, torch.Tensor],
    for_training: bool,
) -> Graph:
    builder = Builder()
    feeds: list[Any] = [builder.input(name, x.shape, ir_dtype(x.dtype)) for name, x in flat.inputs.items()]
    weights: dict[str, Tensor] = {}
    for shared in stored:
        is_state = shared.name in flat.new_state
        if for_training and is_state and is_trainable(shared.base):
            raise ModelError(
                f"the model changes its parameter {shared.name} in place, so a compiled step cannot train it"
            )
        base = weights[shared.name] = _weight(builder, shared.name, shared.base, is_state)
        feeds.append(unpacked(base, shared.base))
        for name, view in shared.views.items():
            if name in keyed and name != shared.name:
                is_same = view == Layout.of(shared.base)
                weights[name] = base if is_same else _weight(builder, name, held[name].detach(), is_state)
    traced = {node: node.meta.get("val") for node in flat.module.graph.nodes}
    built = lower(Context(builder, lambda: _step_counter(builder), for_training), flat.module, traced, feeds)

    for name, node in flat.new_state.items():
        builder.update(weights[name], new.pack() if isinstance(new := built[node], Complex) else new)
    results = [built[x] if isinstance(x, fx.Node) else x for x in flat.outputs]
    if any(isinstance(result, Complex) for result in results):
        raise ModelError("the model returns a complex tensor: pass it through torch.view_as_real")
    updated = {name: built[node] for name, node in flat.new_inputs.items()}
    outputs = named_outputs(trace.structure.unflatten(results), Tensor, updated)
    return replace(builder.finish(outputs), state_dict={key: weights[key].value for key in keyed})


def _step_counter(builder: Builder) -> Tensor:
    counter = builder.state("random_counter", (), DType.I64, lambda: np.zeros((), np.int64))
    builder.update(counter, counter + 1)
    return counter


def _weight(builder: Builder, name: str, tensor: torch.Tensor, is_state: bool) -> Tensor:
    def read() -> Array:
        if tensor.is_meta:
            raise ModelError(f"{name} is on the meta device and has no values: compile with --no-weights")
        return to_numpy(packed(tensor))

    shape, dtype = packed(tensor).shape, ir_dtype(packed(tensor).dtype)
    if is_state:
        return builder.state(name, shape, dtype, read)
    return builder.weight(name, shape, dtype, read, is_trainable(tensor))
