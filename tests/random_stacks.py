"""Seeded random graphs whose layers repeat, with all that may differ by turn or cross a loop's ends."""

from dataclasses import replace

import numpy as np

from dojoc.ir import ops
from dojort.dtypes import DType
from tests.random_graphs import NetworkGenerator


def random_stack(seed, *, layers=None, widths=(3, 4, 6, 8)):
    """A graph and its feeds. Activations are (batch, token, channel), and the first output is `y`."""
    return _StackGenerator(seed, widths, trainable=True).build(layers)


class _StackGenerator(NetworkGenerator):
    def build(self, layers):
        self.outputs, self.keys, self.shared, self.taps = {}, {}, {}, []
        self.depth = layers or self.between(4, 7)
        batch, tokens, width = self.pick([2, 4]), self.pick([2, 5, 6]), self.pick(self.lengths)
        self.counter = self.builder.state("counter", (), DType.I64, lambda: np.zeros((), np.int64))
        self.builder.update(self.counter, self.counter + 1)
        table = self.named_weight("table", self.normal((7, width))) if self.chance(0.3) else None
        with self.builder.layer("embedding"):
            shape = (batch, tokens, width)
            x = ops.gather(table, self.feed(self.rng.integers(0, 7, shape[:2])), 0) if table else self.leaf_input(shape)
            self.side = ops.apply("tanh", self.leaf_input(shape))
        parts = [self.square, self.square, self.skip, self.relu, self.layer_norm, self.self_attention, self.tied]
        parts += [self.running_norm, self.seeded_dropout, self.scaled, self.frozen, self.cached, self.shown]
        parts += [self.with_side, self.with_own_input, self.sliced, self.alternating, self.recurrent, self.tapped]
        chosen = [self.square, *(self.pick(parts) for _ in range(self.between(0, 3)))]
        self.rng.shuffle(chosen)
        for turn in range(self.depth):
            for number, part in enumerate(chosen):
                self.turn, self.part = turn, number
                with self.builder.layer(self.path):
                    x = part(x)
        with self.builder.layer("head"):
            for tap in self.taps[:: self.pick([1, 1, 2])]:
                x = x + tap
            y = ops.matmul(x, ops.transpose(table, (1, 0))) if table else x
        graph = self.builder.finish({"y": y, **self.outputs})
        return replace(graph, state_dict=self.keys), self.feeds

    @property
    def path(self):
        return f"layers.{self.turn}.{self.part}"

    def leaf_input(self, shape):
        return self.feed(self.normal(shape))

    def named_weight(self, name, array):
        weight = self.builder.weight(name, array.shape, DType.F32, lambda: array, True)
        self.keys[weight.value.name] = weight.value
        return weight

    def weight(self, array):
        return self.named_weight(f"{self.path}.weight", array.astype(np.float32))

    def new_state(self, shape):
        initial = self.normal(shape)
        state = self.builder.state(f"{self.path}.state", shape, DType.F32, lambda: initial)
        self.keys[state.value.name] = state.value
        return state

    def once(self, key, make):
        """What this part of every layer shares."""
        if (self.part, key) not in self.shared:
            self.shared[self.part, key] = make()
        return self.shared[self.part, key]

    def square(self, x):
        return ops.apply("tanh", self.linear(x, x.shape[-1]) + self.weight(self.normal(x.shape[-1:])))

    def skip(self, x):
        return x * 0.5 + self.square(x)

    def relu(self, x):
        x = self.linear(x, x.shape[-1]) + 0.5
        return ops.where(x <= 0, 0, x)

    def tied(self, x, key=None):
        width = x.shape[-1]
        return ops.apply("erf", ops.matmul(x, self.once(key, lambda: self.weight(self.normal((width, width)) / width))))

    def alternating(self, x):
        return x + self.tied(x, self.turn % 2)

    def running_norm(self, x):
        mean = self.new_state(x.shape[-1:])
        self.builder.update(mean, mean * 0.9 + ops.detach(ops.mean(x, [0, 1])) * 0.1)
        return self.batch_norm(x)

    def seeded_dropout(self, x):
        kept = ops.uniform(self.counter + (self.between(1, 999) << 30), x.shape) < 0.8
        return ops.where(kept, x / 0.8, 0)

    def scaled(self, x):
        return x * (1 - 0.07 * self.turn) + self.builder.constant(np.float32(0.1 * self.turn))

    def frozen(self, x):
        """Constants that fold. They are the same in all turns, the same in all but one, or all different."""
        kind = self.once("kind", lambda: self.between(0, 2))
        gain = (
            np.full(x.shape[-1:], 1 + (self.turn == 2) * kind, np.float32)
            + (kind == 2) * self.normal(x.shape[-1:]) ** 2
        )
        return x / ops.apply("sqrt", self.builder.constant(gain) + 1)

    def cached(self, x):
        cache = self.new_state(x.shape)
        updated = ops.where(ops.iota(self.builder, x.shape, 1) < 1, ops.detach(x), cache)
        self.builder.update(cache, updated)
        scores = ops.matmul(x, ops.transpose(updated, (0, 2, 1))) / x.shape[-1]
        return x + ops.matmul(ops.softmax(scores, [-1]), updated)

    def shown(self, x):
        self.outputs[self.path] = self.linear(x, 3) if self.once("kind", self.chance) else x
        return x

    def tapped(self, x):
        self.taps.append(x)
        return x

    def with_side(self, x):
        return x * 0.5 + self.side * self.once("gain", lambda: self.weight(self.normal(x.shape[-1:])))

    def with_own_input(self, x):
        return x * 0.5 + self.leaf_input(x.shape)

    def sliced(self, x):
        rows = self.once("rows", lambda: self.weight(self.normal((self.depth, x.shape[-1]))))
        return x + ops.slice_axis(rows, 0, self.turn, self.turn + 1)

    def recurrent(self, x):
        batch, tokens, width = x.shape
        weight = self.weight(self.normal((width, width)) / width)
        hidden = memory = ops.full(self.builder, (batch, 1, width), 0, DType.F32)
        steps = []
        for time in range(tokens):
            gate = ops.apply("sigmoid", ops.slice_axis(x, 1, time, time + 1) + ops.matmul(hidden, weight))
            memory = memory * gate + gate
            hidden = ops.apply("tanh", memory)
            steps.append(hidden)
        return ops.concat(steps, 1)
