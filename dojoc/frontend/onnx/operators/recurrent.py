"""Recurrent layers, unrolled over time. The inputs of all steps are projected in one matmul."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dojoc.frontend.onnx.operators import activation, arithmetic
from dojoc.frontend.onnx.operators.shape import pieces, stack, unstack
from dojoc.frontend.onnx.registry import choose, operator
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.ops import nn

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]


@dataclass(frozen=True)
class _Direction:
    """The parts of one direction that each step uses."""

    number: int
    weights: Tensor
    bias: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    def activate(self, which: int, x: Tensor) -> Tensor:
        return self.activations[which](x if self.clip is None else arithmetic.clip(x, -self.clip, self.clip))

    def recur(self, h: Tensor, gates: range) -> Tensor:
        """The share of the hidden state in these gates."""
        start, stop = gates.start * h.shape[1], gates.stop * h.shape[1]
        result = ops.einsum([(h, "bh"), (ops.slice_axis(self.weights, 0, start, stop), "gh")], "bg")
        return result if self.bias is None else result + ops.slice_axis(self.bias, 0, start, stop)


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    return [activation.named(name, **given) for name in names]


def _gates(x: Tensor, count: int) -> list[Tensor]:
    return pieces(x, -1, [x.shape[-1] // count] * count)


def _unroll(
    cell: Callable[[_Direction, Tensor, State], State],
    defaults: Sequence[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    hidden_size: int = 0,
    output_sequence: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> tuple[Tensor, ...]:
    backwards = choose("direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    functions = _activations(activations or [*defaults] * 2, activation_alpha, activation_beta)
    zeros = ops.full(x.builder, (x.shape[1 - layout], r.shape[2]), 0, x.dtype)
    outputs, finals = [], []
    for number, backward in enumerate(backwards):
        at = np.array(number)
        projected = ops.einsum([(x, "bti" if layout else "tbi"), (nn.take(w, at, 0), "gi")], "tbg")
        input_bias, bias = (None, None) if b is None else _gates(nn.take(b, at, 0), 2)
        steps = list(enumerate(unstack(projected if input_bias is None else projected + input_bias, 0)))
        parts = _Direction(number, nn.take(r, at, 0), bias, functions[number * len(defaults) :], clip)
        state = tuple(zeros if given is None else nn.take(given, at, layout) for given in initial)
        hidden = [zeros] * len(steps)
        for time, step in reversed(steps) if backward else steps:
            new = cell(parts, step, state)
            if lengths is None:
                state, hidden[time] = new, new[0]
            else:
                live = nn.along(lengths, 0, 2) > time
                state = tuple(ops.where(live, *choices) for choices in zip(new, state))
                hidden[time] = ops.where(live, new[0], 0)
        outputs.append(stack(hidden, layout))
        finals.append(state)
    return stack(outputs, 1 + layout), *(stack(each, layout) for each in zip(*finals))


@operator("RNN", note="Unrolled")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(parts: _Direction, step: Tensor, state: State) -> State:
        return (parts.activate(0, step + parts.recur(state[0], range(1))),)

    return _unroll(cell, ["tanh"], x, w, r, b, lengths, [h], **attributes)


@operator("GRU", note="Unrolled")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(parts: _Direction, step: Tensor, state: State) -> State:
        count = 3 if linear_before_reset else 2
        fed, recurrent = _gates(step, 3), _gates(parts.recur(state[0], range(count)), count)
        update, reset = (parts.activate(0, fed[gate] + recurrent[gate]) for gate in range(2))
        memory = reset * recurrent[2] if linear_before_reset else parts.recur(reset * state[0], range(2, 3))
        return ((1 - update) * parts.activate(1, fed[2] + memory) + update * state[0],)

    return _unroll(cell, ["sigmoid", "tanh"], x, w, r, b, lengths, [h], **attributes)


@operator("LSTM", note="Unrolled")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(parts: _Direction, step: Tensor, state: State) -> State:
        gates = _gates(step + parts.recur(state[0], range(4)), 4)  # Input, output, forget, candidate
        peeps = peepholes and _gates(nn.take(peepholes, np.array(parts.number), 0), 3)

        def gate(which: int, memory: Tensor) -> Tensor:
            return parts.activate(0, gates[which] + peeps[which] * memory if isinstance(peeps, list) else gates[which])

        admit = gate(0, state[1])
        memory = (1 - admit if input_forget else gate(2, state[1])) * state[1] + admit * parts.activate(1, gates[3])
        return gate(1, memory) * parts.activations[2](memory), memory

    return _unroll(cell, ["sigmoid", "tanh", "tanh"], x, w, r, b, lengths, [h, c], **attributes)
