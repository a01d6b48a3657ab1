"""Operators that between them have every kind of index, and graphs of one of them."""

import numpy as np

import dojort
from dojoc.ir.builder import Builder
from dojoc.ir.ops.custom import call_operator
from dojort.dtypes import DType


@dojort.operator("test::rms_norm", "...[d], [d] -> ...[d]", cost=4)
def rms_norm(x, gain, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gain


@rms_norm.gradient("x", cost=9)
def _(x, gain, dy, eps=1e-6):
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    return scale * (dy * gain - x * scale**2 * (dy * gain * x).mean(-1, keepdims=True))


@rms_norm.gradient("gain", cost=5)
def _(x, gain, dy, eps=1e-6):
    return (dy * rms_norm(x, 1, eps=eps)).reshape(-1, len(gain)).sum(0)


# No value of the padding would add nothing to this sum.
@dojort.operator("test::cosh_distance", "ik, jk -> ij", cost=14)
def cosh_distance(a, b):
    assert np.isfinite(a).all() and np.isfinite(b).all()
    return np.cosh(a[:, None] - b).sum(-1)


@cosh_distance.gradient("a", cost=15)
def _(a, b, dy):
    return (np.sinh(a[:, None] - b) * dy[..., None]).sum(1)


@cosh_distance.gradient("b", cost=15)
def _(a, b, dy):
    return -(np.sinh(a[:, None] - b) * dy[..., None]).sum(0)


@dojort.operator(
    "test::top",
    "...[n] -> ...[k], ...[k]",
    cost=lambda k: {"...n": k},
    dtype=[None, "int64"],
    lengths={"k": lambda count: count},
)
def top(x, count):
    order = np.argsort(-x, axis=-1)[..., :count]
    return np.take_along_axis(x, order, -1), order


@dojort.operator("test::moments", "b[d] -> b, [d]", cost=4)
def moments(x):
    return np.log(np.exp(x).sum(1)), (x * x).sum(0)


@moments.gradient("x", cost=9)
def _(x, d_rows, d_columns):
    return np.exp(x - moments(x)[0][:, None]) * d_rows[:, None] + 2 * x * d_columns


@dojort.operator("test::attend", "hi[d], h[j][d], h[j]e -> hie", cost={"hid,hjd->hij": 1, "hij": 8, "hij,hje->hie": 1})
def attend(q, k, v):
    weights = np.exp(q @ k.swapaxes(1, 2))
    return weights / weights.sum(-1, keepdims=True) @ v


def graph_of(operator, *shapes, **attributes):
    """The graph, inputs for it, and what the kernel gives for them whole."""
    builder, rng = Builder(), np.random.default_rng(0)
    feeds = {f"x{at}": rng.standard_normal(shape, np.float32) for at, shape in enumerate(shapes)}
    results = call_operator(operator, [builder.input(n, x.shape, DType.F32) for n, x in feeds.items()], attributes)
    expected = operator(*feeds.values(), **attributes)
    expected = expected if isinstance(expected, tuple) else (expected,)
    outputs = {f"y{at}": result for at, result in enumerate(results)}
    return builder.finish(outputs), feeds, dict(zip(outputs, expected))
