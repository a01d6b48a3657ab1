"""What ONNX's node suite leaves out, against onnxruntime: old opsets, awkward attributes and fused operators."""

from itertools import product

import numpy as np
import pytest

from dojoc.frontend.onnx import import_onnx
from dojoc.ir.interpret import interpret
from tests.frontend.onnx.models import assert_matches_onnxruntime, normal, run, single

IMAGE = normal(2, 4, 7, 10)
TOKENS = normal(2, 5, 32)
INT64_MAX = 2**63 - 1


def check(*args, tolerance=2e-5, **attributes):
    assert_matches_onnxruntime(*single(*args, **attributes), tolerance)


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def case(op, opset, *inputs, **attributes):
    return pytest.param(op, opset, inputs, attributes, id=f"{op}-{opset}")


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "attributes"),
    [
        *(case(op, 11, IMAGE) for op in ("Softmax", "LogSoftmax", "Hardmax")),
        case("Softmax", 11, IMAGE, axis=-2),
        case("LogSoftmax", 13, f32([1, 1, 0], [2, 2, 2])),
        case("Clip", 7, IMAGE, min=-0.5),
        case("Pad", 7, IMAGE, pads=[0, 0, 1, -2, 0, 0, 3, 1], value=2.0),
        *(case("Pad", 19, IMAGE, [0, 0, 3, -2, 0, 0, 1, 4], mode=mode) for mode in ("reflect", "edge")),
        case("Pad", 19, IMAGE, [0, 0, 3, 2, 0, 0, 1, 4], mode="wrap"),
        case("Slice", 9, IMAGE, starts=[1, -3], ends=[INT64_MAX, -1], axes=[3, 2]),
        case("Slice", 13, IMAGE, [-1, -100], [-INT64_MAX, -100], [3, 2], [-3, -1]),
        case("Split", 11, IMAGE, split=[3, 7], axis=-1, outputs=2),
        case("Squeeze", 11, normal(1, 3, 1), axes=[-1]),
        case("Unsqueeze", 11, IMAGE, axes=[-1, 1]),
        case("ReduceMean", 11, IMAGE, axes=[-1, 1], keepdims=0),
        case("TopK", 9, IMAGE.round(), k=3, axis=2, outputs=2),
        case("Tile", 13, IMAGE, [2, 1, 3, 1]),
        case("Gather", 13, IMAGE, [[-1, 0], [2, 2]], axis=2),
        case("Gather", 13, IMAGE, [1, 1, 3, 3, 5, 5], axis=3),
        case("Gather", 13, IMAGE, i32(-1, 3), axis=2, fed=2),
        case("GatherND", 13, IMAGE, [[[-1, 2]], [[0, -7]]], batch_dims=1, fed=2),
        case("ScatterElements", 18, normal(4, 5), [[-1, 0], [1, 2]], normal(2, 2), fed=3),
        case("MatMul", 13, normal(4), normal(2, 4, 3)),
        case("MatMul", 13, normal(2, 1, 3, 4), normal(5, 4, 2)),
        case("Gemm", 9, normal(4, 3), normal(5, 4), normal(3, 1), transA=1, transB=1, alpha=0.5, beta=2.0),
        case("Einsum", 12, normal(2, 3, 4), normal(1, 4, 5), normal(5), equation="...ij,...jk,k"),
        case("Det", 11, normal(3, 5, 5)),
        case("Pow", 15, IMAGE, np.int64(3)),
        case("LRN", 13, IMAGE, size=3, alpha=0.5),
        case("BatchNormalization", 7, IMAGE, *[abs(normal(4, 7, 10))] * 4, spatial=0),
        case("Conv", 11, IMAGE, normal(6, 2, 3, 2), normal(6), group=2, strides=[2, 3], auto_pad="SAME_LOWER"),
        case("Conv", 11, IMAGE, normal(4, 1, 2, 3), group=4, dilations=[2, 1], pads=[0, 1, 2, 0]),
        case(
            "ConvTranspose",
            11,
            IMAGE,
            normal(4, 3, 3, 2),
            group=2,
            strides=[2, 3],
            pads=[1, 0, 0, 1],
            output_padding=[1, 2],
        ),
        *(
            case("ConvTranspose", 11, IMAGE, normal(4, 3, 3, 4), strides=[2, 3], auto_pad=p)
            for p in ("SAME_UPPER", "SAME_LOWER")
        ),
        case("ConvTranspose", 11, IMAGE, normal(4, 3, 3, 4), strides=[2, 3], output_shape=[14, 28]),
        case("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5]),
        case("Upsample", 9, IMAGE, f32(1, 1, 2, 3), mode="linear"),
        case("Resize", 10, IMAGE, f32(1, 1, 0.6, 1.5)),
        case("Resize", 13, IMAGE, None, f32(1, 1, 1, 0.7)),
        case("Resize", 18, IMAGE, None, None, [2, 4, 3, 5], mode="cubic", antialias=1, exclude_outside=1),
        case("Scatter", 9, normal(2, 5), [[1, 3]], normal(1, 2), axis=1),
        case("STFT", 17, normal(2, 40, 1), np.int64(7), normal(12)),
        case("MatMulInteger", 10, codes(3, 8), codes(8, 4), np.uint8(7), codes(4)),
        case("SimplifiedLayerNormalization", 17, TOKENS, normal(32)),
        case("com.microsoft.Gelu", 17, TOKENS),
        case("com.microsoft.QuickGelu", 17, TOKENS),
        *(case(f"com.microsoft.{op}", 17, TOKENS, normal(32)) for op in ("BiasGelu", "FastGelu")),
        case(
            "com.microsoft.FusedMatMul",
            17,
            normal(3, 2, 4),
            normal(2, 5, 3),
            transA=1,
            transB=1,
            transBatchA=1,
            alpha=0.5,
        ),
        case(
            "com.microsoft.FusedConv",
            17,
            IMAGE,
            normal(3, 4, 2, 2),
            normal(3),
            activation="Clip",
            activation_params=[0.0, 2.0],
        ),
        case("com.microsoft.FusedGemm", 17, normal(3, 4), normal(4, 5), activation="LeakyRelu", activation_alpha=0.2),
        case(
            "com.microsoft.SkipLayerNormalization", 17, TOKENS, TOKENS**2, *normal(3, 32), outputs=["y", "", "", "sum"]
        ),
        case(
            "com.microsoft.SkipSimplifiedLayerNormalization",
            17,
            TOKENS,
            TOKENS**2,
            normal(32),
            outputs=["y", "", "", "sum"],
        ),
        case(
            "com.microsoft.EmbedLayerNormalization",
            17,
            i32([1, 4, 2]),
            i32([0, 1, 1]),
            normal(5, 8),
            normal(6, 8),
            normal(2, 8),
            normal(8),
            -normal(8),
            i32([1, 1, 0]),
            outputs=2,
        ),
        case("com.microsoft.DynamicQuantizeMatMul", 17, TOKENS, codes(32, 4), abs(normal(4)) / 99, codes(4), normal(4)),
        case("com.microsoft.MatMulNBits", 17, TOKENS, codes(3, 2, 8), normal(6), K=32, N=3, bits=4, block_size=16),
        case(
            "com.microsoft.MatMulNBits",
            17,
            normal(2, 40),
            codes(3, 3, 8),
            normal(9),
            codes(6),
            K=40,
            N=3,
            bits=4,
            block_size=16,
        ),
        case("com.microsoft.Attention", 17, TOKENS, normal(32, 24) / 4, normal(24), i32(3, 5), num_heads=2),
        case(
            "com.microsoft.Attention",
            17,
            TOKENS,
            normal(32, 24) / 4,
            normal(24),
            None,
            normal(2, 2, 2, 3, 4),
            num_heads=2,
            unidirectional=1,
            outputs=2,
        ),
        case(
            "com.microsoft.MultiHeadAttention",
            17,
            TOKENS,
            *normal(2, 2, 3, 32),
            normal(96),
            i32([1, 0, 1], [1, 1, 0]),
            normal(1, 4, 5, 3),
            num_heads=4,
        ),
        case("com.microsoft.RotaryEmbedding", 17, TOKENS, [2], *normal(2, 9, 4)),
        case(
            "com.microsoft.RotaryEmbedding",
            17,
            TOKENS,
            np.arange(10).reshape(2, 5),
            *normal(2, 10, 2),
            interleaved=1,
            num_heads=4,
            rotary_embedding_dim=4,
        ),
    ],
)
def test_operator(op, opset, inputs, attributes):
    check(op, opset, inputs, **attributes)


@pytest.mark.parametrize(("past", "new", "window", "rotary"), [(0, 5, -1, 1), (3, 1, -1, 1), (4, 3, 3, 0)])
def test_group_query_attention(past, new, window, rotary):
    inputs = [
        normal(1, new, 64),
        *normal(2, 1, new, 32),
        *normal(2, 1, 2, past, 16),
        i32(past + new - 1),
        np.int32(past + new),
    ]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": window, "do_rotary": rotary}
    check("com.microsoft.GroupQueryAttention", 17, [*inputs, *(normal(2, 9, 8) if rotary else ())], 3, 6, **attributes)


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    "padding",
    [
        {"pads": [0, 0, 0, 0]},
        {"pads": [1, 0, 2, 1]},
        {"pads": [2, 1, 0, 1]},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID"},
    ],
)
def test_pooling(ceil_mode, padding):
    window = {"kernel_shape": [3, 2], "strides": [3, 3], "ceil_mode": ceil_mode, **padding}
    for flag in (0, 1):
        check("AveragePool", 19, [IMAGE], count_include_pad=flag, **window)
        check("MaxPool", 12, [IMAGE.round()], outputs=2, storage_order=flag, **window)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize(mode, coordinates):
    for sizes in ([14, 30], [4, 5], [17, 13], [1, 10]):
        check("Resize", 13, [IMAGE, None, None, [2, 4, *sizes]], mode=mode, coordinate_transformation_mode=coordinates)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_doubling_needs_no_gather(mode):
    graph = import_onnx(single("Resize", 13, [IMAGE, None, f32(1, 1, 2, 2)], mode=mode)[0])
    assert not any(operand.access.lookups for op in graph.ops for operand in op.operands)
    assert graph.flops == 0


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    list(product(["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [0, 1])),
)
def test_grid_sample(mode, padding, corners):
    check("GridSample", 20, [IMAGE, normal(2, 5, 6, 2)], fed=2, mode=mode, padding_mode=padding, align_corners=corners)


@pytest.mark.parametrize(("mode", "ratio", "opset"), list(product(["avg", "max"], [0, 2], [10, 16])))
def test_roi_align(mode, ratio, opset):
    inputs = [IMAGE, f32([0, 1, 9, 6], [2.5, 2, 3, 4], [-3, -2, 14, 5]), [1, 0, 1]]
    check("RoiAlign", opset, inputs, mode=mode, sampling_ratio=ratio, output_height=2, output_width=3)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, {}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"clip": 0.7}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent(op, gates, attributes, direction):
    ways = 1 + (direction == "bidirectional")
    inputs = [
        normal(5, 2, 3),
        normal(ways, gates * 4, 3),
        normal(ways, gates * 4, 4),
        normal(ways, gates * 8),
        i32(5, 2),
    ]
    inputs += [*normal(2, ways, 2, 4), normal(ways, 12)] if op == "LSTM" else [normal(ways, 2, 4)]
    check(op, 14, inputs, outputs=2 + (op == "LSTM"), fed=5, hidden_size=4, direction=direction, **attributes)


def test_legacy_broadcasting_aligns_at_the_axis():
    (y,) = run(*single("Add", 6, [IMAGE, normal(4)], broadcast=1, axis=1))
    np.testing.assert_array_equal(y, IMAGE + normal(4)[:, None, None])


def test_half_precision_norms_accumulate_wide():
    x = (normal(2, 512) * 300).astype(np.float16)
    check("LayerNormalization", 17, [x, np.ones(512, np.float16)], tolerance=2e-3)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "mean", "deviation"),
    [
        ("RandomUniform", [], {"shape": [20000], "low": 1.0, "high": 3.0}, 2, 3**-0.5),
        ("RandomNormalLike", [normal(20000)], {"mean": 1.0, "scale": 0.5}, 1, 0.5),
        ("Bernoulli", [np.full(20000, 0.2, np.float32)], {}, 0.2, 0.4),
        ("Multinomial", [np.log(f32([1, 2, 1]))], {"sample_size": 20000}, 1, 0.5**0.5),
        ("Dropout", [np.ones(20000, np.float32), np.float32(0.2), True], {}, 1, 0.5),
    ],
)
def test_random_numbers_follow_their_distribution_and_change_with_each_run(op, inputs, attributes, mean, deviation):
    model, feeds = single(op, 18, inputs, **attributes)
    graph, state = import_onnx(model), {}
    first, second = (interpret(graph, feeds, state)["y0"] for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.02)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.03
