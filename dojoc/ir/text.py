"""Graphs as text, which `dojoc.ir.parse` reads back. docs/ir.md has the grammar."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

import numpy as np

from dojoc.ir.graph import Constant, Graph, Op, Value
from dojoc.ir.repeat import Repeat, read_in_turn
from dojort.dtypes import Array
from dojort.kernel.access import Access, Index
from dojort.kernel.body import FIRST_WINS, Step
from dojort.kernel.call import Call

BARE_NAME = r"[A-Za-z_#][\w.#/]*"


def to_text(graph: Graph, data_elements: int = 0) -> str:
    """Only constants and state of up to `data_elements` elements are read and shown."""

    def stored(kind: str, constant: Constant) -> str:
        line = f"{kind} {_declaration(constant.value)}" + " trainable" * constant.trainable
        is_shown = 0 < constant.value.size <= data_elements
        if constant.repeat is None:
            return f"{line} = {_data(constant.read())}" if is_shown else line
        line, turns = f"{line} repeat {constant.repeat}", range(graph.repeats[constant.repeat].turns)
        return f"{line} = {_data(np.array([read_in_turn(constant.read, t) for t in turns]))}" if is_shown else line

    lines = []
    for value in graph.inputs:
        default = f" = {_data(graph.defaults[value.name])}" if value.name in graph.defaults else ""
        lines.append(f"input {_declaration(value)}" + " weight" * (value in graph.weight_inputs) + default)
    lines += [stored("constant", constant) for constant in graph.constants]
    lines += [stored("state", item.initial) for item in graph.state]
    lines += map(op_text, graph.ops)
    lines += [f"update {_name(s.value.name)} = {_name(s.update.name)}" for s in graph.state if s.update != s.value]
    lines += [f"output {_name(name)} = {_name(value.name)}" for name, value in graph.outputs.items()]
    lines += [f"key {_name(key)} = {_name(value.name)}" for key, value in graph.state_dict.items()]
    lines += map(_repeat, graph.repeats)
    lines += [f"sections {list(graph.sections)}"] * bool(graph.sections)
    return "\n".join(lines) + "\n"


def _repeat(repeat: Repeat) -> str:
    lines = [f"carry {_name(carry.current)}" + " reverse" * carry.reverse for carry in repeat.carries]
    lines += [f"entry {_name(name)}" for name in repeat.entries]
    lines += [f"slice {_name(name)} = {', '.join(map(_access, each))}" for name, each in repeat.slices.items()]
    lines += [f"exit {_name(name)}" for name in repeat.exits]
    lines += [f"names {_name(key)} = {', '.join(map(_name, names))}" for key, names in repeat.names.items()]
    lines += [f"turn {_name(key)} = {turn}" for key, turn in repeat.keys.items()]
    return "\n  ".join([f"repeat {repeat.turns}", *lines])


def op_text(op: Op) -> str:
    head = f"op {_declaration(op.result)}"
    head += f" over {list(op.sizes[op.rank :])}" if len(op.sizes) > op.rank else ""
    head += f" useful {op.useful!r}" if op.useful != 1 else ""
    head += f" from {', '.join(map(_name, op.layers))}" if op.layers else ""
    operands = [f"  ${number} = {_name(o.value.name)}{_access(o.access)}" for number, o in enumerate(op.operands)]
    steps = [f"  %{number} = {step.dtype} {_step(step)}" for number, step in enumerate(op.body)]
    return "\n".join([head, *operands, *steps])


def _name(name: str) -> str:
    return name if re.fullmatch(BARE_NAME, name) else json.dumps(name)


def _declaration(value: Value) -> str:
    return f"{_name(value.name)}: {value.dtype}{list(value.shape)}"


def _data(array: Array) -> str:
    return str(np.asarray(array).ravel().tolist())


def _access(access: Access) -> str:
    parts = []
    for position, index in enumerate(access.indexes):
        dims = "" if index.dims == (position,) else f"({', '.join(map(str, index.dims))}): "
        parts.append(dims + _position(index))
    fill = f" fill {access.fill}" if access.fill else ""
    return f"[{', '.join(parts)}]{fill}"


def _position(index: Index) -> str:
    if index.lookup is not None:
        return f"${index.lookup}"
    terms = [{1: "", -1: "-"}.get(coefficient, f"{coefficient}*") + f"f{factor}" for factor, coefficient in index.terms]
    return " + ".join([*terms, str(index.offset)] if index.offset or not terms else terms).replace("+ -", "- ")


def _step(step: Step) -> str:
    if step.fn == "load":
        return f"load ${step.value}"
    if step.fn == "const":
        return f"const {step.value}"
    words = [step.fn, _listed("%", step.args), "over" * bool(step.factors), _listed("f", step.factors)]
    words.append(f"into f{step.value}" if step.fn.startswith("scatter") else "first" * (step.value == FIRST_WINS))
    return " ".join(filter(None, [*words, _call(step.call) if step.call else ""]))


def _call(call: Call) -> str:
    text = f"of {_name(call.name)} version {call.version} {json.dumps(','.join(call.inputs) + '->' + call.result)}"
    text += f" whole {json.dumps(call.whole)}" if call.whole else ""
    text += f" cost {', '.join(f'{json.dumps(term)} {count!r}' for term, count in call.cost)}" if call.cost else ""
    text += f" with {json.dumps(call.attributes)}" if call.attributes != "{}" else ""
    text += f" output {call.output}" if call.output else ""
    return text + (f" gradient {json.dumps(call.gradient)}" if call.gradient else "")


def _listed(prefix: str, numbers: Iterable[int]) -> str:
    return ", ".join(f"{prefix}{number}" for number in numbers)
