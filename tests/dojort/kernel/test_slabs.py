"""Whole ops, by the quicker ways that their shapes allow, against plain NumPy."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import dojoc
from dojort.dtypes import DType, convert
from dojort.kernel import slabs
from dojort.kernel.access import Access, Index
from dojort.kernel.body import Step
from dojort.kernel.evaluate import Frame, evaluate
from dojort.kernel.views import affine_view
from tests.dojort.programs import ONE_STAGE, small
from tests.frontend.onnx.models import normal, parse

F32, I32, I64, BOOL = DType.F32, DType.I32, DType.I64, DType.BOOL
LOADS = Step("load", F32, value=0), Step("load", F32, value=1)
CONVOLUTION = (*LOADS, Step("dot", F32, (0, 1), factors=(5, 6, 7)))


def convolution(x, w, strides=(1, 1), dilations=(1, 1), pads=(1, 1), body=CONVOLUTION):
    """Of x[image, group, channel, y, x] and w[group, feature, channel, i, j]."""
    ways = list(zip(x.shape[3:], w.shape[3:], strides, dilations, pads))
    sizes = len(x), *w.shape[:2], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, d, p in ways), *w.shape[2:]
    sliding = [Index((3 + at,), ((3 + at, s), (6 + at, d)), -p) for at, (_, _, s, d, p) in enumerate(ways)]
    group = 1 if len(w) > 1 else None
    accesses = Access((*Access.plain([0, group, 5]).indexes, *sliding)), Access.plain([group, 2, 5, 6, 7])
    return np.errstate(all="ignore")(
        slabs.Slabs(body, list(zip([x.shape, w.shape], accesses)), Frame.whole(sizes), 5, F32)
    )


def plain(x, w, strides=(1, 1), dilations=(1, 1), pads=(1, 1)):
    padded = np.pad(x.astype(np.float64), [(0, 0)] * 3 + [(p, p) for p in pads])
    windows = sliding_window_view(padded, [d * (k - 1) + 1 for k, d in zip(w.shape[3:], dilations)], (3, 4))
    return np.einsum("ngcyxij,gfcij->ngfyx", windows[(..., *(slice(None, None, s) for s in strides + dilations))], w)


def multiplications(call, monkeypatch):
    counts, matmul = [], np.matmul

    def counted(left, right, **keywords):
        counts.append((result := matmul(left, right, **keywords)).size * left.shape[-1])
        return result

    with monkeypatch.context() as patch:
        patch.setattr(np, "matmul", counted)
        call()
    return sum(counts)


def test_convolutions_of_whole_numbers_are_exact():
    rng = np.random.default_rng(0)
    for _ in range(200):
        groups, channels, features = rng.choice([1, 1, 3], 3)
        taps, strides, dilations, pads = (
            tuple(rng.choice(of, 2).tolist()) for of in [(1, 2, 3, 5), (1, 1, 2, 3), (1, 1, 2), 3]
        )
        x = rng.integers(-9, 9, (rng.integers(1, 3), groups, channels, *rng.integers(9, [20, 50]))).astype(np.float32)
        w = rng.integers(-9, 9, (groups, features, channels, *taps)).astype(np.float32)
        if rng.random() < 0.3:
            x = np.moveaxis(np.moveaxis(x, (1, 2), (3, 4)).copy(), (3, 4), (1, 2))
        if rng.random() < 0.3:
            x[0, 0, 0, 4, 4] = rng.choice([np.nan, np.inf])
        ways = strides, dilations, pads
        np.testing.assert_array_equal(convolution(x, w, *ways)(x, w), plain(x, w, *ways))


@pytest.mark.parametrize("elements", [2**22, 60_000], ids=["whole", "slabs"])
@pytest.mark.parametrize(
    ("images", "channels", "features", "sides", "pads"),
    [
        (1, 32, 128, (16, 16), (1, 1)),
        (3, 33, 37, (13, 18), (0, 2)),
        (1, 40, 96, (7, 8), (1, 1)),
        (20, 32, 32, (1, 3), (1, 0)),
    ],
)
def test_large_convolutions_are_within_rounding(images, channels, features, sides, pads, elements, monkeypatch):
    monkeypatch.setattr(slabs, "_ELEMENTS", elements)
    x, w = normal(images, 1, channels, *sides), normal(1, features, channels, 3, 3)
    op, expected = convolution(x, w, pads=pads), plain(x, w, pads=pads)
    for image in (x, np.moveaxis(np.moveaxis(x, 2, 4).copy(), 4, 2)):
        np.testing.assert_allclose(op(image, w), expected, atol=4e-6 * abs(expected).max())
    np.testing.assert_allclose(op(x, -w), -expected, atol=4e-6 * abs(expected).max())


@pytest.mark.parametrize("ways", [((2, 1), (1, 1)), ((1, 1), (1, 2)), ((2, 2), (2, 2))])
def test_large_convolutions_with_strides_and_dilations(ways):
    x, w = normal(1, 1, 32, 31, 33), normal(1, 32, 32, 3, 3)
    np.testing.assert_allclose(convolution(x, w, *ways)(x, w), plain(x, w, *ways), atol=1e-4)


def test_a_large_convolution_multiplies_half_as_much_unless_a_value_is_not_finite(monkeypatch):
    x, w = normal(1, 1, 128, 16, 16), normal(1, 128, 128, 3, 3)
    op = convolution(x, w)
    op(x, w), op(x, w)
    assert 0 < multiplications(lambda: op(x, w), monkeypatch) < w.size * 16 * 16 / 2
    for odd in (np.nan, np.inf):
        x[0, 0, 5, 6, 7] = odd
        np.testing.assert_allclose(op(x, w), plain(x, w), atol=1e-3)


def test_a_large_convolution_of_bytes_is_exact_as_a_float_too():
    x, w = (np.random.default_rng(0).integers(-128, 128, s, np.int8) for s in [(1, 1, 32, 16, 16), (1, 32, 32, 3, 3)])
    loads = (
        *(Step("load", DType.I8, value=number) for number in range(2)),
        *(Step("cast", I32, (at,)) for at in range(2)),
    )
    body = (*loads, Step("dot", I32, (2, 3), factors=(5, 6, 7)), Step("cast", F32, (4,)))
    np.testing.assert_array_equal(convolution(x, w, body=body)(x, w), plain(x, w))


def test_a_convolution_rounds_its_filters_and_has_an_epilogue():
    narrow = [Step("load", DType.BF16, value=number) for number in range(2)]
    scaled = Step("const", DType.BF16, value=0.3), Step("mul", DType.BF16, (1, 2))
    body = (*narrow, *scaled, Step("dot", F32, (3, 0), factors=(5, 6, 7)), Step("max", F32, (4, 2)))
    x, w = convert(normal(1, 1, 32, 16, 16), DType.BF16), convert(normal(1, 32, 32, 3, 3), DType.BF16)
    expected = np.maximum(plain(x, convert(w * np.float32(0.3), DType.BF16)), 0.3)
    stored = [array.astype(DType.BF16.numpy) for array in (x, w)]
    np.testing.assert_allclose(convolution(x, w, body=body)(*stored), expected, atol=1e-4)


def test_transformed_filters_go_with_their_weights():
    x = normal(1, 1, 64, 16, 16)
    op = convolution(x, w := normal(1, 64, 64, 3, 3))
    tracemalloc.start()
    for step in range(10):
        op(x, changed := w + step), op(x, changed)
    del changed
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < w.nbytes


def test_filters_that_the_caller_changes_between_runs(monkeypatch):
    text = "g (float[1,32,16,16] x, float[32,32,3,3] w) => (float[1,32,16,16] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    program = dojoc.compile(parse(text), overrides=small(2, 2), strategy="greedy", **ONE_STAGE)
    x, w = normal(1, 32, 16, 16), normal(32, 32, 3, 3)
    for _ in range(4):
        w += 1
        np.testing.assert_allclose(program.run({"x": x, "w": w})["y"], plain(x[None], w[None])[0], atol=1e-3)
    assert multiplications(lambda: program.run({"x": x, "w": w}), monkeypatch) < w.size * 16 * 16 * 0.6


@pytest.mark.parametrize(("fn", "order", "bound"), list(product(["lt", "le"], [1, -1], [-1, 0, 2, 4, 5])))
def test_branches_by_position(fn, order, bound):
    body = (
        *LOADS,
        *(Step("index", I64, factors=(factor,)) for factor in range(2)),
        Step("const", I64, value=bound),
        *(Step(fn, BOOL, (index, 4)[::order]) for index in (2, 3)),
        Step("cast", F32, (3,)),
        Step("where", F32, (6, 1, 7)),
        Step("where", F32, (5, 0, 8)),
    )
    tensors, frame = [normal(3, 6), normal(4, 5)], Frame.whole((5, 6))
    accesses = [Access.plain([0, 1]), Access((Index((0,), ((1, -1),), 4), Index((1,), ((0, 1),), -1)), 7)]
    views = [affine_view(tensor, each.indexes, frame.sizes, each.fill) for tensor, each in zip(tensors, accesses)]
    op = slabs.Slabs(body, [(tensor.shape, each) for tensor, each in zip(tensors, accesses)], frame, 2, F32)
    for _ in range(2):
        np.testing.assert_array_equal(op(*tensors), evaluate(body, views, frame))


def test_branches_by_sums_of_positions():
    rng, frame = np.random.default_rng(0), Frame.whole((4, 3, 1))
    tensors, access = normal(2, 4, 3), Access.plain([0, 1])
    for _ in range(300):
        body = (
            *LOADS,
            *(Step("index", I64, factors=(factor,)) for factor in rng.permutation(3)[:2].tolist()),
            *(Step("const", I64, value=int(rng.integers(-most, most))) for most in (5, 10)),
            Step("mul", I64, (2, 4)[:: rng.choice([1, -1])]),
            Step(str(rng.choice(["add", "sub"])), I64, (6, 3)),
            Step(str(rng.choice(["lt", "le"])), BOOL, (7, 5)[:: rng.choice([1, -1])]),
            Step("where", F32, (8, 0, 1)),
        )
        got = slabs.Slabs(body, [((4, 3), access)] * 2, frame, 2, F32)(*tensors)
        np.testing.assert_array_equal(got, evaluate(body, list(tensors[..., None]), frame)[..., 0])


@pytest.mark.parametrize("mask", [(1, 1), (2, 1), (1, 2), (1, 0)], ids=str)
@pytest.mark.parametrize("reader", ["dot", "reduce_max"])
@pytest.mark.parametrize("dtype", [F32, DType.BF16])
def test_work_on_overlapping_windows(mask, reader, dtype):
    """It may be done on the image only if the mask, too, depends on just the position there."""
    body = (
        *(Step("load", dtype, value=number) for number in range(2)),
        *(Step("index", I64, factors=(factor,)) for factor in (1, 2)),
        *(Step("const", I64, value=value) for value in (*mask, 5)),
        *(Step("mul", I64, args) for args in [(2, 4), (3, 5)]),
        Step("add", I64, (7, 8)),
        Step("lt", BOOL, (9, 6)),
        Step("exp", dtype, (0,)),
        Step("where", dtype, (10, 11, 0)),
        Step(reader, F32, (12, 1) if reader == "dot" else (12,), factors=(2,)),
    )
    tensors, frame = [convert(normal(*shape), dtype) for shape in [(2, 11), (3,)]], Frame.whole((2, 7, 3))
    for stride, dilation in [(1, 1), (2, 1), (1, 2), (2, 2), (1, -1)]:
        accesses = Access((Index((0,), ((0, 1),)), Index((1,), ((1, stride), (2, dilation)), -1)), 2), Access.plain([2])
        views = [affine_view(tensor, each.indexes, frame.sizes, each.fill) for tensor, each in zip(tensors, accesses)]
        op = slabs.Slabs(body, [(tensor.shape, each) for tensor, each in zip(tensors, accesses)], frame, 2, F32)
        np.testing.assert_allclose(op(*tensors), evaluate(body, views, frame)[..., 0], 1e-6, 1e-6)


@pytest.mark.parametrize(("groups", "stride", "dilation"), [(1, 1, 1), (1, 2, 1), (2, 1, 2), (70, 1, 1), (70, 2, 1)])
def test_convolutions_of_bytes_are_exact(groups, stride, dilation):
    rng, ways = np.random.default_rng(0), ((stride, 1), (1, dilation), (1, 2))
    x, w = rng.integers(200, 256, (1, 70, 9, 12), np.uint8), rng.integers(100, 128, (70, 70 // groups, 3, 3), np.int8)
    expected = plain(x.reshape(1, groups, -1, 9, 12) - 3.0, w.reshape(groups, -1, *w.shape[1:]), *ways)
    height, width = expected.shape[3:]
    text = f"""g (uint8[1,70,9,12] x) => (int32[1,70,{height},{width}] y) {{
        y = ConvInteger<group={groups}, strides=[{stride},1], dilations=[1,{dilation}], pads=[1,2,1,2]>(x, w, zero)
    }}"""
    program = dojoc.compile(
        parse(text, w=w, zero=np.array(3, np.uint8)), overrides=small(2, 2), strategy="greedy", **ONE_STAGE
    )
    np.testing.assert_array_equal(program.run({"x": x})["y"], expected.reshape(1, 70, height, width))


def test_a_large_convolution_whose_channels_and_features_are_two_factors_each():
    x, w, body = (
        normal(1, 1, 32, 15, 17),
        normal(1, 40, 32, 3, 3),
        (*LOADS, Step("dot", F32, (0, 1), factors=(4, 5, 6, 7))),
    )
    channel, sliding = (
        Index((2,), ((4, 1), (7, 8))),
        [Index((3 + at,), ((2 + at, 1), (5 + at, 1)), -1) for at in range(2)],
    )
    image = Access((Index((0,)), Index((1,)), channel, *sliding))
    filters = Access(
        (Index((0,)), Index((1,), ((0, 8), (1, 1))), channel, Index((3,), ((5, 1),)), Index((4,), ((6, 1),)))
    )
    op = slabs.Slabs(body, [(x.shape, image), (w.shape, filters)], Frame.whole((5, 8, 15, 17, 8, 3, 3, 4)), 4, F32)
    np.testing.assert_allclose(op(x, w), plain(x, w).reshape(5, 8, 15, 17), atol=2e-4)


@pytest.mark.parametrize("depth", [5, 700, 40_000])
@pytest.mark.parametrize(("dtype", "zero"), [(DType.U8, 0), (DType.U8, 255), (DType.I8, 127), (DType.I8, -128)])
def test_products_of_bytes_less_zero_points_are_exact(dtype, zero, depth):
    body = (
        *(Step("load", dtype, value=number) for number in range(3)),
        *(Step("cast", I32, (at,)) for at in range(3)),
        Step("const", I32, value=zero),
        Step("sub", I32, (3, 5)),
        Step("sub", I32, (4, 6)),
        Step("dot", I32, (7, 8), factors=(2,)),
    )
    far, rng = dtype.lowest + dtype.highest - zero, np.random.default_rng(0)
    left, right = (far ^ rng.integers(2, size=shape) for shape in [(3, 1, depth), (1, 4, depth)])
    operands = [array.astype(dtype.numpy) for array in (left, right, np.full((1, 1, 1), zero))]
    expected = ((left - zero) * (right - zero)).sum(2, keepdims=True).astype(np.int32)
    np.testing.assert_array_equal(evaluate(body, operands, Frame.whole((3, 4, depth))), expected, strict=True)
    got = evaluate((*body, Step("cast", F32, (9,))), operands, Frame.whole((3, 4, depth)))
    np.testing.assert_array_equal(got, expected.astype(np.float32), strict=True)


@pytest.mark.parametrize(("combine", "plainly"), [("max", np.max), ("add", np.sum)])
def test_pooling(combine, plainly):
    rng = np.random.default_rng(0)
    body = LOADS[0], Step(f"reduce_{combine}", F32, (0,), factors=(3, 4))
    for order, taps, stride, tap in product(
        [(0, 1, 2), (2, 0, 1), (0, 2, 1)], [(3, 3), (2, 5), (1, 3)], [1, 2, 4], [1, 2]
    ):
        x = rng.integers(-9, 9, (17, 30, 33)).astype(np.float32).transpose(order)
        x[1, 2, 2] = np.nan
        x = x if stride > 1 else np.broadcast_to(x[:1], x.shape)[::-1]
        windows = sliding_window_view(x, taps, (1, 2))[:, ::stride, ::stride, ::tap, ::tap]
        got = evaluate(body, [windows], Frame.whole(windows.shape))
        np.testing.assert_array_equal(got, plainly(windows, (3, 4), keepdims=True), strict=True)
