"""Graphs as text that parses back. docs/ir.md has the grammar."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dojoc.ir.graph import Constant, Graph, Op, Operand, State, Value
from dojort.dtypes import Array, DType, Scalar
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index
from dojort.kernel.body import FIRST_WINS, Step
from dojort.kernel.call import Call

_BARE_NAME = r"[A-Za-z_#][\w.#/]*"
_TOKEN = re.compile(rf'"(?:[^"\\]|\\.)*"|{_BARE_NAME}|\d+(?:\.\d*)?(?:e[-+]?\d+)?|\S')
_WORDS: dict[str, Scalar] = {"True": True, "False": False, "inf": np.inf, "nan": np.nan}

_Item = TypeVar("_Item")


def to_text(graph: Graph, data_elements: int = 0) -> str:
    """Only constants and state of up to `data_elements` elements are read and shown."""

    def stored(kind: str, constant: Constant) -> str:
        line = f"{kind} {_declaration(constant.value)}" + " trainable" * constant.trainable
        return f"{line} = {_data(constant.read())}" if 0 < constant.value.size <= data_elements else line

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
    return "\n".join(lines) + "\n"


def op_text(op: Op) -> str:
    head = f"op {_declaration(op.result)}"
    head += f" over {list(op.sizes[op.rank :])}" if len(op.sizes) > op.rank else ""
    head += f" useful {op.useful!r}" if op.useful != 1 else ""
    head += f" from {', '.join(map(_name, op.layers))}" if op.layers else ""
    operands = [f"  ${number} = {_operand(operand)}" for number, operand in enumerate(op.operands)]
    steps = [f"  %{number} = {step.dtype} {_step(step)}" for number, step in enumerate(op.body)]
    return "\n".join([head, *operands, *steps])


def _name(name: str) -> str:
    return name if re.fullmatch(_BARE_NAME, name) else json.dumps(name)


def _declaration(value: Value) -> str:
    return f"{_name(value.name)}: {value.dtype}{list(value.shape)}"


def _data(array: Array) -> str:
    return str(np.asarray(array).ravel().tolist())


def _operand(operand: Operand) -> str:
    parts = []
    for position, index in enumerate(operand.access.indexes):
        dims = "" if index.dims == (position,) else f"({', '.join(map(str, index.dims))}): "
        parts.append(dims + _position(index))
    fill = f" fill {operand.access.fill}" if operand.access.fill else ""
    return f"{_name(operand.value.name)}[{', '.join(parts)}]{fill}"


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


def parse(text: str, data: Mapping[str, Array] | None = None) -> Graph:
    """`data` gives, by name, the constants and state that the text shows no numbers for. Nothing is verified."""
    parser = _Parser(data or {})
    for number, content in enumerate(text.splitlines(), 1):
        try:
            parser.read(_Line(content))
        except ValueError as error:
            raise ModelError(f"line {number}: {error}: {content.strip()}") from None
    return parser.graph()


class _Line:
    def __init__(self, content: str) -> None:
        self._tokens = _TOKEN.findall(content)[::-1]

    def peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def take(self) -> str:
        if not self._tokens:
            raise ValueError("the line ends too soon")
        return self._tokens.pop()

    def skip(self, token: str) -> bool:
        return self.peek() == token and bool(self.take())

    def expect(self, token: str) -> None:
        if not self.skip(token):
            raise ValueError(f"expected {token!r}, not {self.peek()!r}")

    def listed(self, item: Callable[[], _Item], brackets: str = "") -> tuple[_Item, ...]:
        if brackets:
            self.expect(brackets[0])
            if self.skip(brackets[1]):
                return ()
        items = [item()]
        while self.skip(","):
            items.append(item())
        if brackets:
            self.expect(brackets[1])
        return tuple(items)

    def name(self) -> str:
        token = self.take()
        return json.loads(token) if token.startswith('"') else token

    def integer(self) -> int:
        return int(self.take())

    def number(self) -> Scalar:
        if self.skip("-"):
            return -self.number()
        token = self.take()
        return _WORDS[token] if token in _WORDS else int(token) if token.isdigit() else float(token)

    def numbered(self, sigil: str) -> int:
        self.expect(sigil)
        return self.integer()

    def factor(self) -> int:
        if not re.fullmatch(r"f\d+", token := self.take()):
            raise ValueError(f"expected a factor, not {token!r}")
        return int(token[1:])

    def index(self) -> Index:
        """With no `dims` unless the text gives them."""
        dims = self.listed(self.integer, "()") if self.peek() == "(" else ()
        if dims:
            self.expect(":")
        if self.peek() == "$":
            return Index(dims, lookup=self.numbered("$"))
        terms, offset, sign = [], 0, -1 if self.skip("-") else 1
        while sign:
            if not self.peek().isdigit():
                terms.append((self.factor(), sign))
            elif (scale := sign * self.integer()) and self.skip("*"):
                terms.append((self.factor(), scale))
            else:
                offset += scale
            sign = 1 if self.skip("+") else -1 if self.skip("-") else 0
        return Index(dims, tuple(terms), offset)

    def step(self) -> Step:
        dtype, fn = DType(self.take()), self.take()
        if fn in ("load", "const"):
            return Step(fn, dtype, value=self.numbered("$") if fn == "load" else self.number())
        args = self.listed(lambda: self.numbered("%")) if self.peek() == "%" else ()
        factors = self.listed(self.factor) if self.skip("over") else ()
        value = self.factor() if self.skip("into") else FIRST_WINS if self.skip("first") else None
        return Step(fn, dtype, args, self.call() if fn == "call" else value, factors)

    def call(self) -> Call:
        self.expect("of")
        name = self.name()
        self.expect("version")
        version, (inputs, result) = self.integer(), self.name().split("->")
        whole = self.name() if self.skip("whole") else ""
        cost = self.listed(lambda: (self.name(), float(self.number()))) if self.skip("cost") else ()
        attributes = self.name() if self.skip("with") else "{}"
        output = self.integer() if self.skip("output") else 0
        gradient = self.name() if self.skip("gradient") else None
        return Call(name, version, tuple(inputs.split(",")), result, whole, cost, attributes, output, gradient)


class _Parser:
    def __init__(self, data: Mapping[str, Array]) -> None:
        self._data = data
        self._values: dict[str, Value] = {}
        self._inputs: dict[Value, bool] = {}  # Whether each is a weight
        self._defaults: dict[str, Array] = {}
        self._stored: dict[str, list[Constant]] = {"constant": [], "state": []}
        self._bound: dict[str, dict[str, Value]] = {"update": {}, "output": {}, "key": {}}
        self._ops: list[Op] = []

    def read(self, line: _Line) -> None:
        if not line.peek():
            return
        kind = line.take()
        if kind == "input":
            value = self._declare(line)
            self._inputs[value] = line.skip("weight")
            if line.skip("="):
                self._defaults[value.name] = self._array(line, value)
        elif kind in self._stored:
            self._stored[kind].append(self._constant(line))
        elif kind in self._bound:
            name = line.name()
            line.expect("=")
            self._bound[kind][name] = self._use(line)
        elif kind == "op":
            result = self._declare(line)
            sizes = result.shape + (line.listed(line.integer, "[]") if line.skip("over") else ())
            useful = line.number() if line.skip("useful") else 1.0
            self._ops.append(Op(result, sizes, (), (), line.listed(line.name) if line.skip("from") else (), useful))
        elif kind in ("$", "%") and self._ops:
            self._ops[-1] = self._extended(self._ops[-1], kind, line)
        else:
            raise ValueError(f"a line cannot start with {kind!r} here")
        if line.peek():
            raise ValueError(f"unexpected {line.peek()!r}")

    def graph(self) -> Graph:
        updates = self._bound["update"]
        state = tuple(
            State(initial, updates.get(initial.value.name, initial.value)) for initial in self._stored["state"]
        )
        if strays := sorted(set(updates) - {item.value.name for item in state}):
            raise ModelError(f"{strays[0]!r} is updated, but is not state")
        weights = frozenset(value for value, is_weight in self._inputs.items() if is_weight)
        constants, outputs, keys = tuple(self._stored["constant"]), self._bound["output"], self._bound["key"]
        return Graph(tuple(self._inputs), constants, tuple(self._ops), outputs, state, self._defaults, weights, keys)

    def _declare(self, line: _Line) -> Value:
        name = line.name()
        line.expect(":")
        dtype = DType(line.take())
        self._values[name] = Value(name, line.listed(line.integer, "[]"), dtype)
        return self._values[name]

    def _use(self, line: _Line) -> Value:
        if (name := line.name()) not in self._values:
            raise ValueError(f"{name!r} is not defined")
        return self._values[name]

    def _array(self, line: _Line, value: Value) -> Array:
        return np.array(line.listed(line.number, "[]"), value.dtype.numpy).reshape(value.shape)

    def _constant(self, line: _Line) -> Constant:
        value, trainable = self._declare(line), line.skip("trainable")
        array = self._array(line, value) if line.skip("=") else self._data.get(value.name)

        def read() -> Array:
            if array is None and value.size:
                raise ModelError(f"the text gives no data for {value.name!r}")
            return np.zeros(value.shape) if array is None else array

        return Constant(value, read, trainable)

    def _extended(self, op: Op, sigil: str, line: _Line) -> Op:
        line.expect(str(len(op.body if sigil == "%" else op.operands)))
        line.expect("=")
        if sigil == "%":
            return replace(op, body=(*op.body, line.step()))
        value = self._use(line)
        indexes = tuple(replace(i, dims=i.dims or (at,)) for at, i in enumerate(line.listed(line.index, "[]")))
        access = Access(indexes, line.number() if line.skip("fill") else 0)
        return replace(op, operands=(*op.operands, Operand(value, access)))
