"""Recurrent layers, unrolled. PyTorch's own decompositions would be traced step by step, which takes far longer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dojoc.frontend.torch.registry import Call, Results, rule
from dojoc.frontend.torch.rules.contraction import linear
from dojoc.frontend.torch.rules.random import dropout
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn

State = Sequence[Tensor]  # The hidden state comes first.
Cell = Callable[[Tensor, Tensor, State], State]  # Of the gates' parts from the input and from the hidden state

_sigmoid, _tanh = partial(ops.apply, "sigmoid"), partial(ops.apply, "tanh")


@rule("lstm.input")
def lstm(call: Call, x: Tensor, initial: State, *arguments: Any) -> Results:
    def cell(fed: Tensor, recurrent: Tensor, state: State) -> State:
        admit, keep, candidate, emit = _gates(recurrent + fed, 4)
        memory = _sigmoid(keep) * state[1] + _sigmoid(admit) * _tanh(candidate)
        return _sigmoid(emit) * _tanh(memory), memory

    return _layers(call, cell, x, initial, *arguments)


@rule("gru.input")
def gru(call: Call, x: Tensor, initial: Tensor, *arguments: Any) -> Results:
    def cell(fed: Tensor, recurrent: Tensor, state: State) -> State:
        new, old = _gates(fed, 3), _gates(recurrent, 3)
        reset, keep = _sigmoid(old[0] + new[0]), _sigmoid(old[1] + new[1])
        candidate = _tanh(new[2] + old[2] * reset)
        return [(state[0] - candidate) * keep + candidate]

    return _layers(call, cell, x, [initial], *arguments)


@rule("rnn_tanh.input")
def rnn_tanh(call: Call, x: Tensor, initial: Tensor, *arguments: Any) -> Results:
    return _layers(call, lambda fed, recurrent, _: [_tanh(recurrent + fed)], x, [initial], *arguments)


@rule("rnn_relu.input")
def rnn_relu(call: Call, x: Tensor, initial: Tensor, *arguments: Any) -> Results:
    return _layers(call, lambda fed, recurrent, _: [nn.relu(recurrent + fed)], x, [initial], *arguments)


def _layers(
    call: Call,
    cell: Cell,
    x: Tensor,
    initial: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    drop_rate: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> Results:
    directions, time = 1 + is_bidirectional, int(is_batch_first)
    each, finals = len(weights) // (layers * directions), []
    for layer in range(layers):
        x = call.tensor(dropout(call, x, drop_rate, is_training)) if layer else x
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            of_input, of_state, *rest = weights[number * each : (number + 1) * each]
            input_bias, state_bias = rest[:2] if has_biases else (None, None)
            fed, hidden = linear(call, x, of_input, input_bias), []
            state: State = [call.tensor(_select(given, 0, number)) for given in initial]
            order = -1 if direction else 1
            for step in range(x.shape[time])[::order]:
                state = cell(_select(fed, time, step), linear(call, state[0], of_state, state_bias), state)
                if len(rest) % 2:  # An LSTM's projection
                    state = linear(call, state[0], rest[-1], None), *state[1:]
                hidden.append(state[0])
            outputs.append(_stack(hidden[::order], time))
            finals.append(state)
        x = ops.concat(outputs, 2)
    return [x, *(_stack(parts, 0) for parts in zip(*finals))]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[1] // count
    return [ops.slice_axis(x, 1, gate * width, (gate + 1) * width) for gate in range(count)]


def _select(x: Tensor, axis: int, position: int) -> Tensor:
    return ops.reshape(ops.slice_axis(x, axis, position, position + 1), (*x.shape[:axis], *x.shape[axis + 1 :]))


def _stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return ops.concat([ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)
