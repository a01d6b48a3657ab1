"""Seeded random graphs of small, awkward sizes, with every family of op.

Floats stay near 1, and whatever jumps (comparisons, sorts, casts to integers) sees only values that every order of
evaluation gives exactly. So two correct evaluations agree to rounding, and integers agree exactly.
"""

from math import prod

import numpy as np

from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojort.dtypes import DType

LENGTHS = (1, 2, 2, 3, 3, 4, 5, 6, 7)
WIDTHS = (3, 5, 8, 11, 16, 19, 24, 37)
MAX_ELEMENTS = 3000


def random_graph(seed, *, steps=None, state=True, lengths=LENGTHS, trainable=False):
    """A graph and its feeds. With `state`, some graphs have state, so run them twice."""
    return _Generator(seed, lengths, trainable).build(steps, state)


def random_network(seed):
    """A stack of layers with trainable weights, whose batch can be split, and its feeds."""
    return NetworkGenerator(seed, WIDTHS, trainable=True).build()


def assert_same_outputs(actual, expected, tolerance=1e-4):
    assert list(actual) == list(expected)
    for name, want in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (want.shape, want.dtype), name
        if want.dtype.kind == "f":
            scale = max(np.abs(want[np.isfinite(want)]).max(initial=0), 1)
            np.testing.assert_allclose(actual[name], want, rtol=0, atol=tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], want, err_msg=name)


class _Generator:
    def __init__(self, seed, lengths, trainable):
        self.rng = np.random.default_rng(seed)
        self.lengths, self.trainable = lengths, trainable
        self.builder = Builder()
        self.feeds = {}
        self.pool = []

    def build(self, steps, with_state):
        self.pool.append(self.feed(self.normal(self.shape())))
        states = [self.new_state() for _ in range(self.pick([0, 0, 0, 1, 2, 3]) if with_state else 0)]
        self.pool += states
        families = [self.view] * 6 + [self.unary, self.binary, self.binary, self.reduce, self.matmul, self.matmul]
        families += [self.select, self.concat, self.window, self.gather, self.scatter, self.scan, self.attention]
        families += [self.norm, self.integers]
        for number in range(steps or self.between(2, 12)):
            with self.builder.layer(f"layer{number}"):
                result = self.pick(families)(self.pool[-1] if self.chance(0.7) else self.pick(self.pool))
            if 0 < result.size <= MAX_ELEMENTS and result.rank <= 5:
                self.pool.append(result)
        for item in states:
            self.update(item, states)
        outputs = {"y": self.pool[-1]}
        if self.chance(0.4):
            outputs["other"] = self.pick(self.pool)
        if self.chance(0.15):
            whole = self.whole_numbers(self.shape())
            outputs["exact"] = self.view(whole % 3 > 0 if self.chance() else whole * 2 + 1)
        return self.builder.finish(outputs), self.feeds

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self):
        shape = tuple(self.pick(self.lengths) for _ in range(self.between(1, 4)))
        return shape if prod(shape) <= MAX_ELEMENTS else shape[:2]

    def normal(self, shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def feed(self, array):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array
        return self.builder.input(name, array.shape, DType.of(array.dtype))

    def leaf(self, array):
        return self.feed(array) if self.chance() else self.weight(array)

    def weight(self, array):
        return self.builder.weight("", array.shape, DType.of(array.dtype), lambda: array, self.trainable)

    def floats(self, shape):
        """Some tensor of this shape: an earlier one, a fresh one, or a view of a fresh one."""
        shape = tuple(shape)
        earlier = [x for x in self.pool if x.size == prod(shape)]
        if earlier and self.chance(0.4):
            return ops.reshape(self.pick(earlier), shape)
        if self.chance(0.1):
            return ops.full(self.builder, shape, self.pick([0, 1, 0.5]), DType.F32)
        if self.chance(0.2):
            return ops.reshape(self.leaf(self.normal(self.factorize(prod(shape)))), shape)
        if self.chance(0.2):
            return self.unary(self.leaf(self.normal(shape)))
        return self.leaf(self.normal(shape))

    def whole_numbers(self, shape, limit=6):
        if shape and self.chance(0.3):
            return ops.iota(self.builder, shape, self.between(0, len(shape) - 1)) % limit
        return self.leaf(self.rng.integers(0, limit, shape))

    def broadcastable(self, shape):
        return tuple(1 if self.chance(0.3) else n for n in shape)[self.between(0, len(shape)) * self.chance(0.3) :]

    def factorize(self, size):
        shape = []
        while size > 1 and len(shape) < 3:
            shape.append(self.pick([n for n in range(1, size + 1) if size % n == 0]))
            size //= shape[-1]
        return (*shape, size)

    def with_axis(self, x):
        x = x if x.rank else ops.reshape(x, (1,))
        return x, self.between(0, x.rank - 1)

    def new_state(self):
        initial = self.normal(self.pick([self.pool[0].shape, self.shape()]))
        return self.builder.state("state", initial.shape, DType.F32, lambda: initial)

    def update(self, item, states):
        if self.chance(0.15):
            return
        alike = [x for x in (*states, *self.pool) if x.shape == item.shape]
        new = self.pick([item * 0.5 + self.floats(item.shape), ops.flip(item, 0) * 0.5, self.pick(alike)])
        self.builder.update(item, new)
        if self.chance():
            self.pool.append(new - item)

    def view(self, x):
        x, axis = self.with_axis(x)
        length = x.shape[axis]
        match self.between(0, 8):
            case 0 | 1:
                return ops.transpose(x, self.rng.permutation(x.rank).tolist())
            case 2:
                return ops.reshape(x, self.factorize(x.size))
            case 3:
                return ops.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))
            case 4:
                return ops.reshape(x, (*x.shape[:axis], *self.factorize(length), *x.shape[axis + 1 :]))
            case 5:
                start = self.between(0, length - 1)
                return ops.slice_axis(x, axis, start, self.pick([None, start + 2]), self.pick([1, 1, 2, 3]))
            case 6:
                widths = [(self.between(-(n > 1), 2), self.between(0, 2)) if self.chance() else (0, 0) for n in x.shape]
                return ops.pad(x, widths, self.pick([0, 0, 1, -2]))
            case 7:
                spaced = ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
                return ops.broadcast_to(spaced, (*x.shape[:axis], self.between(2, 3), *x.shape[axis:]))
        return ops.flip(x, axis) if self.chance(0.7) else ops.dilate(x, axis, 2)

    def unary(self, x):
        choices = [
            lambda: ops.apply(self.pick(["tanh", "sigmoid", "neg", "abs", "erf", "detach"]), x),
            lambda: ops.apply("max", x, 0),
            lambda: x * self.pick([1, 0.5, -1.25]) + self.pick([0, 0.75]),
            lambda: x / self.pick([1, 2, 3]),
            lambda: ops.apply("pow", ops.apply("tanh", x), self.pick([1, 2, 3])),
            lambda: ops.apply("pow", ops.apply("abs", x) + 1, 0.5),
            lambda: x * ops.apply("sigmoid", x),
        ]
        return self.pick(choices)()

    def binary(self, x):
        other, fn = self.floats(self.broadcastable(x.shape)), self.pick(["add", "sub", "mul", "max", "min"])
        other = ops.apply("tanh", other) if fn == "mul" else other
        return ops.apply(fn, x, other) if self.chance() else ops.apply(fn, other, x)

    def condition(self, shape):
        if self.chance(0.2):
            return ops.uniform(self.leaf(np.array(self.between(0, 99))), shape) < 0.7
        mask = self.whole_numbers(self.broadcastable(shape)) <= self.whole_numbers(self.broadcastable(shape))
        return ~mask | self.leaf(self.rng.random(self.broadcastable(shape)) < 0.3) if self.chance(0.3) else mask

    def select(self, x):
        return ops.where(self.condition(x.shape), x, self.floats(self.broadcastable(x.shape)) if self.chance() else -1)

    def integers(self, x):
        whole = self.whole_numbers(self.broadcastable(x.shape))
        whole = self.pick([whole * 3 / 2, ops.cast(ops.cast(whole * 49, DType.F32) / 49, DType.I32), whole > 2])
        return x + ops.cast(whole, DType.F32) * 0.25

    def reduce(self, x):
        axes, combine = [axis for axis in range(x.rank) if self.chance()], self.pick(["add", "max", "min", "mul"])
        if combine == "add":
            return ops.mean(x, axes, self.chance())
        return ops.reduce(ops.apply("tanh", x) if combine == "mul" else x, combine, axes, self.chance())

    def norm(self, x):
        x, axis = self.with_axis(x)
        if self.chance():
            return ops.softmax(x, [axis])
        centred = x - ops.mean(x, [axis], True)
        return centred / ops.apply("sqrt", ops.mean(centred * centred, [axis], True) + 0.1)

    def matmul(self, x):
        x, _ = self.with_axis(x)
        batch = self.broadcastable(x.shape[:-2]) if self.chance(0.4) else ()
        product = ops.matmul(x, self.floats((*batch, x.shape[-1], self.pick(self.lengths))))
        return ops.apply("tanh", product / x.shape[-1]) if self.chance() or x.shape[-1] > 7 else product

    def concat(self, x):
        x, axis = self.with_axis(x)
        shapes = [(*x.shape[:axis], self.between(1, 3), *x.shape[axis + 1 :]) for _ in range(self.between(1, 4))]
        parts = [self.floats(shape) for shape in shapes]
        parts.insert(self.between(0, len(parts)), x)
        return ops.concat(parts, axis)

    def window(self, x):
        x = x if x.rank in (3, 4) else ops.reshape(x, (1, 1, *self.factorize(x.size))[-4:])
        windows = []
        for _ in x.shape[2:]:
            taps = self.between(1, 3)
            padding = [self.between(0, taps - 1) for _ in range(2)]
            windows.append(ops.Window(taps, self.between(1, 2), self.pick([1, 1, 2]), *padding))
        channels, taps = x.shape[1], [window.taps for window in windows]
        if channels > 12 or self.chance(0.35):
            return ops.apply("max", ops.pool(x, self.pick(["max", "add"]), windows), -3)
        groups = self.pick([n for n in range(1, channels + 1) if channels % n == 0])
        if self.chance(0.25):
            windows = [ops.Window(window.taps, window.stride, window.dilation) for window in windows]
            return ops.conv_transpose(x, self.floats((channels, self.between(1, 2), *taps)), windows, groups) * 0.25
        weight = self.floats((groups * self.between(1, 3), channels // groups, *taps))
        return ops.conv(x, weight, windows, groups) * 0.25

    def gather(self, x):
        x, axis = self.with_axis(x)
        if self.chance(0.3):
            shape = (*x.shape[:axis], self.pick(self.lengths), *x.shape[axis + 1 :])
            return ops.gather_elements(x, self.whole_numbers(shape, x.shape[axis]), axis)
        indices = self.whole_numbers(self.shape()[: self.between(0, 2)], x.shape[axis])
        return ops.gather(x, ops.reshape(indices, (-1,)) if self.chance(0.3) else indices, axis)

    def scatter(self, x):
        x, axis = self.with_axis(x)
        bins, combine = self.pick(self.lengths), self.pick(["add", "add", "max"])
        indices = self.whole_numbers([1 if self.chance(0.3) else n for n in x.shape], bins + 1)
        scattered = ops.scatter(x, indices, axis, bins, combine)
        return ops.apply("max", scattered, -3) if combine == "max" else scattered

    def scan(self, x):
        x, axis = self.with_axis(x)
        if self.chance():
            return ops.cumsum(x, axis) / x.shape[axis]
        return ops.gather_elements(x, ops.argsort(self.whole_numbers(x.shape), axis), axis)

    def attention(self, x):
        batch, groups, repeats = self.between(1, 2), self.between(1, 2), self.pick([1, 1, 2])
        queries, keys, size, heads = self.between(3, 7), self.between(3, 7), self.between(1, 3), groups * repeats

        def split_heads(length, count):
            flat = self.feed(self.normal((batch, length, count * size))) + ops.apply("tanh", ops.mean(x, range(x.rank)))
            split = ops.transpose(ops.reshape(flat, (batch, length, count, 1, size)), (0, 2, 3, 1, 4))
            repeated = ops.broadcast_to(split, (batch, count, heads // count, length, size))
            return ops.reshape(repeated, (*lead, length, size))

        lead = (batch, heads) if self.chance(0.7) else (batch * heads,)
        q, k, v = split_heads(queries, heads), split_heads(keys, groups), split_heads(keys, groups)
        k = ops.transpose(k, (*range(len(lead)), -1, -2))
        scores = ops.matmul(q * 0.7, k * 0.7) if self.chance() else ops.matmul(q, k) / 1.7
        if self.chance(0.2):
            scores = ops.apply("tanh", scores / 5) * 5
        if self.chance(0.3):
            scores = scores + self.floats(self.broadcastable(scores.shape))
        causal = ops.iota(self.builder, (queries, keys), 1) <= ops.iota(self.builder, (queries, keys), 0)
        lowest = float(np.finfo(np.float32).min)
        masked = [scores, ops.where(causal, scores, -np.inf), scores + ops.where(causal, 0, lowest, DType.F32)]
        weights = ops.softmax(self.pick(masked), [-1])
        if self.chance(0.3):
            weights = ops.where(ops.apply("ne", weights, weights), 0, weights)
        if self.chance(0.2):
            weights = ops.where(self.condition(weights.shape), weights / 0.7, 0)
        mixed = ops.reshape(ops.matmul(weights, v), (batch, heads, queries, size))
        return ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (batch, queries, heads * size))


class NetworkGenerator(_Generator):
    """Activations are (batch, token, channel). Every function is smooth, so gradients agree to rounding too."""

    def build(self):
        batch, tokens, width = self.pick([2, 4, 4, 6, 8, 12]), self.pick([1, 3, 6, 9, 14]), self.pick(self.lengths)
        if self.chance(0.25):
            words = self.pick([7, 30, 101])
            x = ops.gather(
                self.weight(self.normal((words, width))), self.feed(self.rng.integers(0, words, (batch, tokens))), 0
            )
        else:
            x = self.feed(self.normal((batch, tokens, width)))
        layers = [self.dense, self.dense, self.residual, self.convolution, self.layer_norm, self.batch_norm]
        layers += [self.self_attention, self.dropout, self.pooling]
        for number, layer in enumerate([*(self.pick(layers) for _ in range(self.between(1, 2))), self.linear]):
            with self.builder.layer(f"layer{number}"):
                x = layer(x)
        return self.builder.finish({"y": x}), self.feeds

    def linear(self, x, width=None):
        depth = x.shape[-1]
        return ops.matmul(x, self.weight(self.normal((depth, width or self.pick(self.lengths))) / depth**0.5))

    def dense(self, x):
        x = self.linear(x)
        x = x + self.weight(self.normal(x.shape[-1:])) if self.chance() else x
        return ops.apply(self.pick(["tanh", "sigmoid", "erf"]), x)

    def residual(self, x):
        return x + ops.apply("tanh", self.linear(x, x.shape[-1]))

    def convolution(self, x):
        taps, channels = self.between(2, 3), x.shape[-1]
        window = ops.Window(taps, self.between(1, 2), 1, taps // 2, taps // 2)
        weight = self.weight(self.normal((self.pick(self.lengths), channels, taps)) / (channels * taps) ** 0.5)
        return ops.transpose(ops.conv(ops.transpose(x, (0, 2, 1)), weight, [window], 1), (0, 2, 1))

    def pooling(self, x):
        pooled = ops.pool(ops.transpose(x, (0, 2, 1)), "add", [ops.Window(3, 2, 1, 1, 1)])
        return ops.transpose(pooled, (0, 2, 1)) / 3

    def normalized(self, x, axes):
        centred = x - ops.mean(x, axes, True)
        scale = self.weight(self.normal(x.shape[-1:]))
        return centred / ops.apply("sqrt", ops.mean(centred * centred, axes, True) + 0.1) * scale

    def layer_norm(self, x):
        return self.normalized(x, [2])

    def batch_norm(self, x):
        return self.normalized(x, [0, 1])

    def self_attention(self, x):
        scores = ops.matmul(self.linear(x, x.shape[-1]), ops.transpose(x, (0, 2, 1))) / x.shape[-1]
        return ops.matmul(ops.softmax(scores, [-1]), x)

    def dropout(self, x):
        kept = ops.uniform(self.builder.constant(np.array(self.between(0, 99))), x.shape) < 0.8
        return ops.where(kept, x / 0.8, 0)
