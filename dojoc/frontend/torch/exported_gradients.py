"""Finds in a user's own export the signs of gradients that it has lost. Its stack traces are the main evidence."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from dojoc.frontend.torch.gradients import refuse_custom_backward, refuse_hook, refuse_hooks_on_weights
from dojort.errors import ModelError

aten = torch.ops.aten

_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)(?:\n    (.*))?')
_APPLIED = re.compile(r"\b(_?[A-Z]\w*)\.apply\(")
_HOOKS = re.compile(r"register_(pre|post_accumulate_grad_|multi_grad_)?hook|saved_tensors_hooks")
_COMPILE_THE_MODULE = "compile the module itself, not its export"

_Functions = dict[tuple[str, int | None], str]  # The autograd functions of this process, by the lines of `forward`


class _Frame(NamedTuple):
    file: str
    line: int
    function: str
    text: str


def refuse_lost_gradients(program: ExportedProgram) -> None:
    refuse_hooks_on_weights(program.state_dict)
    signature = program.graph_signature.inputs_to_parameters
    placeholders = program.graph.find_nodes(op="placeholder")
    trained = {n for n in placeholders if n.name in signature and program.state_dict[signature[n.name]].requires_grad}
    _inspect(program.graph_module, trained, _live_functions())


def _inspect(module: fx.GraphModule, trained: set[fx.Node], live: _Functions) -> None:
    """`trained` gains the nodes that depend on a trained weight."""
    for node in module.graph.nodes:
        values = [x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
        if trained.isdisjoint(node.all_input_nodes) or (values and not any(x.is_floating_point() for x in values)):
            continue
        _inspect_frames(node, live)
        if node.target is not aten.detach.default:
            trained.add(node)
        for at, argument in enumerate(node.args):
            if isinstance(argument, fx.Node) and argument.op == "get_attr":
                region = module.get_submodule(argument.target)
                pairs = zip(region.graph.find_nodes(op="placeholder"), node.args[at + 1 :])
                _inspect(region, {inner for inner, x in pairs if isinstance(x, fx.Node) and x in trained}, live)


def _inspect_frames(node: fx.Node, live: _Functions) -> None:
    frames = [_Frame(f, int(n), name, text) for f, n, name, text in _FRAME.findall(node.meta.get("stack_trace") or "")]
    if any(frame.file.endswith("checkpoint.py") and frame.function == "forward" for frame in frames):
        raise ModelError(f"the export has lost the gradients of a reentrant checkpoint: {_COMPILE_THE_MODULE}")
    for frame in frames:
        if applied := _APPLIED.search(frame.text):
            refuse_custom_backward(applied[1])
        if frame.function == "forward" and (name := live.get((frame.file, frame.line)) or _inspect_source(frame)):
            refuse_custom_backward(name)
    place = f"a call at {frames[-1].file}:{frames[-1].line}" if frames else "a call"
    # Autograd makes this view of an input that a function returns as it is.
    is_passed_through = node.target is aten.view_as.default and node.args[0] is node.args[1]
    if (
        is_passed_through
        or any(f.file.endswith("autograd_function.py") for f in frames)
        or _has_stray_forward(node, frames)
    ):
        refuse_custom_backward(place)


def _has_stray_forward(node: fx.Node, frames: list[_Frame]) -> bool:
    """Where the source is gone: more frames are named `forward` than modules were called, or named in a call."""
    calls = [frame for frame in frames if frame.function == "forward"]
    if not calls or all(map(_definition, calls)) or not all(frame.text for frame in calls):
        return False
    return sum("forward(" not in frame.text for frame in calls) > len(node.meta.get("nn_module_stack") or calls)


def _live_functions() -> _Functions:
    codes: dict[type, Any] = {
        each: getattr(each.forward, "__code__", None) for each in _subclasses(torch.autograd.Function)
    }
    return {(c.co_filename, line): each.__name__ for each, c in codes.items() if c for _, _, line in c.co_lines()}


def _subclasses(base: Any) -> Iterator[Any]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


def _inspect_source(frame: _Frame) -> str | None:
    """The name of the frame's class if that has a backward function. Refuses what else the export has dropped."""
    if not (found := _definition(frame)):
        return None
    owner, function = found
    place = f"{frame.file}:{frame.line}"
    regions = [
        n for n in ast.walk(function) if isinstance(n, ast.With) and n.lineno <= frame.line <= (n.end_lineno or 0)
    ]
    modes = [*function.decorator_list, *(item.context_expr for region in regions for item in region.items)]
    if any("inference_mode" in ast.unparse(mode) for mode in modes):
        raise ModelError(
            f"the export has lost the inference_mode() at {place}: use no_grad(), or {_COMPILE_THE_MODULE}"
        )
    if any(_HOOKS.fullmatch(node.attr) for node in ast.walk(function) if isinstance(node, ast.Attribute)):
        refuse_hook(f"{owner.name}.forward in {frame.file} sets a hook on a gradient")
    is_static = any(ast.unparse(decorator) == "staticmethod" for decorator in function.decorator_list)
    return owner.name if is_static or any("Function" in ast.unparse(base) for base in owner.bases) else None


def _definition(frame: _Frame) -> tuple[ast.ClassDef, ast.FunctionDef] | None:
    """The innermost method around the frame, if its file is still as it was."""
    lines = linecache.getlines(frame.file)
    if not frame.text or frame.line > len(lines) or lines[frame.line - 1].strip() != frame.text.strip():
        return None
    around = [each for each in _forwards("".join(lines)) if each[1].lineno <= frame.line <= (each[1].end_lineno or 0)]
    return around[-1] if around else None


@lru_cache(maxsize=32)
def _forwards(source: str) -> list[tuple[ast.ClassDef, ast.FunctionDef]]:
    try:
        classes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)]
    except SyntaxError:
        return []
    return [(c, f) for c in classes for f in c.body if isinstance(f, ast.FunctionDef) and f.name == "forward"]
