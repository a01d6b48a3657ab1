"""Reads a graph from its text form."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from dojoc.ir.graph import Constant, Graph, Op, Operand, State, Value
from dojoc.ir.repeat import Carry, Repeat, reader_by_turn
from dojoc.ir.text import BARE_NAME
from dojort.dtypes import Array, DType, Scalar
from dojort.errors import ModelError
from dojort.kernel.access import Access, Index
from dojort.kernel.body import FIRST_WINS, Step
from dojort.kernel.call import Call

_TOKEN = re.compile(rf'"(?:[^"\\]|\\.)*"|{BARE_NAME}|\d+(?:\.\d*)?(?:e[-+]?\d+)?|\S')
_WORDS: dict[str, Scalar] = {"True": True, "False": False, "inf": np.inf, "nan": np.nan}

_Item = TypeVar("_Item")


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
        """An index, with no `dims` unless the text gives them."""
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

    def access(self) -> Access:
        indexes = tuple(replace(i, dims=i.dims or (at,)) for at, i in enumerate(self.listed(self.index, "[]")))
        return Access(indexes, self.number() if self.skip("fill") else 0)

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
        self._repeats: list[Repeat] = []
        self._sections: tuple[int, ...] = ()

    def read(self, line: _Line) -> None:
        if not line.peek():
            return
        kind = line.take()
        if kind == "input":
            value = self._declare(line)
            self._inputs[value] = line.skip("weight")
            if line.skip("="):
                self._defaults[value.name] = self._array(line, value).reshape(value.shape)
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
        elif kind == "repeat":
            self._repeats.append(Repeat(line.integer()))
        elif kind in ("carry", "entry", "slice", "exit", "names", "turn") and self._repeats:
            self._repeats[-1] = _with_part(self._repeats[-1], kind, line)
        elif kind == "sections":
            self._sections = line.listed(line.integer, "[]")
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
        graph = Graph(tuple(self._inputs), constants, tuple(self._ops), outputs, state, self._defaults, weights, keys)
        return replace(graph, sections=self._sections, repeats=tuple(self._repeats))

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
        return np.array(line.listed(line.number, "[]"), value.dtype.numpy)

    def _constant(self, line: _Line) -> Constant:
        value, trainable = self._declare(line), line.skip("trainable")
        repeat = line.integer() if line.skip("repeat") else None
        shape = value.shape if repeat is None else (-1, *value.shape)
        array = self._array(line, value).reshape(shape) if line.skip("=") else self._data.get(value.name)

        def read() -> Array:
            if array is None and value.size:
                raise ModelError(f"the text gives no data for {value.name!r}")
            return np.zeros(value.shape) if array is None else array

        if repeat is not None and array is not None:
            return Constant(value, reader_by_turn([partial(np.asarray, each) for each in array]), trainable, repeat)
        return Constant(value, read, trainable, repeat)

    def _extended(self, op: Op, sigil: str, line: _Line) -> Op:
        line.expect(str(len(op.body if sigil == "%" else op.operands)))
        line.expect("=")
        if sigil == "%":
            return replace(op, body=(*op.body, line.step()))
        return replace(op, operands=(*op.operands, Operand(self._use(line), line.access())))


def _with_part(repeat: Repeat, kind: str, line: _Line) -> Repeat:
    name = line.name()
    if kind == "carry":
        return replace(repeat, carries=(*repeat.carries, Carry(name, line.skip("reverse"))))
    if kind == "entry":
        return replace(repeat, entries=(*repeat.entries, name))
    if kind == "exit":
        return replace(repeat, exits=(*repeat.exits, name))
    line.expect("=")
    if kind == "slice":
        return replace(repeat, slices={**repeat.slices, name: line.listed(line.access)})
    if kind == "names":
        return replace(repeat, names={**repeat.names, name: line.listed(line.name)})
    return replace(repeat, keys={**repeat.keys, name: line.integer()})
