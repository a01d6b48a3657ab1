"""Random networks in which one block comes many times, as layers, as the steps of a recurrence or as branches."""

import numpy as np

from dojoc.ir import ops
from tests.random_graphs import WIDTHS, NetworkGenerator


def deep_network(seed):
    """A graph with trainable weights, and its feeds."""
    return _DeepGenerator(seed, WIDTHS, trainable=True).build()


def branched_network(seed):
    return _BranchedGenerator(seed, WIDTHS, trainable=True).build()


class _BranchedGenerator(NetworkGenerator):
    def build(self):
        """Each branch starts from an input of its own, or from a stem that they share."""
        shape, width = (self.pick([2, 4, 6]), self.pick([1, 3, 6]), self.pick(self.lengths)), self.pick(self.lengths)
        stem = self.dense(self.feed(self.normal(shape))) if self.chance() else None
        layers = [self.dense, self.dense, self.residual, self.layer_norm, self.batch_norm, self.self_attention]
        ends = []
        for number in range(self.between(2, 3)):
            x = stem if stem is not None and self.chance(0.8) else self.feed(self.normal(shape))
            with self.builder.layer(f"branch{number}"):
                for _ in range(self.between(1, 3)):
                    x = self.pick(layers)(x)
                ends.append(ops.apply("tanh", self.linear(x, width)))
        other = {"other": ends.pop()} if ends[2:] and self.chance(0.3) else {}
        with self.builder.layer("head"):
            y = self.linear(ops.concat(ends, 2)) if self.chance() else sum(ends[1:], ends[0])
        return self.builder.finish({"y": y} | other), self.feeds


class _DeepGenerator(NetworkGenerator):
    def build(self):
        turns, batch, width = self.between(7, 13), self.pick([2, 4, 6]), self.pick([6, 8, 12, 16])
        is_recurrent = self.chance(0.35)
        self.first = x = self.feed(self.normal((batch, turns if is_recurrent else self.pick([1, 3, 6]), width)))
        self.shared = self.weight(self.normal((width, width)) / width**0.5)
        parts = [self.residual, self.residual, self.tied, self.side_input, self.scaled, self.gated, self.attended]
        block = [self.recurrence] if is_recurrent else [self.residual]
        block += [self.pick(parts) for _ in range(self.between(0, 1))]
        if is_recurrent:
            x = ops.slice_axis(x, 1, 0, 1)
        self.before, kept = x, []
        for self.turn in range(turns):
            with self.builder.layer(f"layers.{self.turn}"):
                for part in block:
                    x = part(x)
            kept.append(x)
        with self.builder.layer("head"):
            y = self.linear(ops.concat(kept, 1) if self.chance(0.3) else x)
        return self.builder.finish({"y": y}), self.feeds

    def recurrence(self, x):
        return self.tied(x) + ops.matmul(ops.slice_axis(self.first, 1, self.turn, self.turn + 1), self.shared)

    def tied(self, x):
        return ops.apply("tanh", ops.matmul(x, self.shared))

    def side_input(self, x):
        return self.residual(x * 0.5) + ops.matmul(ops.slice_axis(self.first, 1, 0, x.shape[1]), self.shared)

    def scaled(self, x):
        return self.residual(x) * float(np.float32(0.5 + self.turn / 32))

    def gated(self, x):
        """It reads the value that it made a turn ago."""
        self.before = ops.apply("tanh", self.linear(x, x.shape[-1]) * self.before + self.before)
        return self.before

    def attended(self, x):
        return x + self.self_attention(ops.apply("tanh", x))
