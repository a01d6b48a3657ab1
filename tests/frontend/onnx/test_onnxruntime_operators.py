"""The `com.microsoft` operators, against onnxruntime's schemas, its kernels and what its optimiser writes."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from dojoc.frontend.onnx import import_onnx
from dojoc.frontend.onnx.registry import OPERATORS
from dojort.errors import ModelError
from tests.frontend.onnx.models import assert_matches_onnxruntime, normal, parse, run, run_onnxruntime, single

SCHEMAS = {each.name: each for each in get_all_operator_schema() if each.domain == "com.microsoft"}
IMAGE, TOKENS = normal(2, 4, 6, 5), normal(2, 3, 16)
SCALE, ZERO = np.float32(0.05), np.uint8(120)


def codes(*shape, below=128, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, below, shape).astype(dtype)


def i32(values):
    return np.array(values, np.int32)


def node(op, inputs, outputs=1, **attributes):
    """`inputs` are keyed by the schema's names, and all the others are blank."""
    assert {*inputs} <= {each.name for each in SCHEMAS[op].inputs}
    given = [inputs.get(each.name) for each in SCHEMAS[op].inputs]
    return single(f"com.microsoft.{op}", 21, given, outputs, **attributes)


def with_defaults(model):
    """As tools that write out every attribute do."""
    subject = model.graph.node[0]
    unstated = {"is_packed_batching": 0, "do_rotary": 0, "past_present_share_buffer": 0, "kv_cache_bit_width": 0}
    unstated |= {"rotary_embedding_dim": 0, "rotary_interleaved": 0, "interleaved": 0, "softcap": 0.0}
    present = {each.name for each in subject.attribute}
    for name, attribute in SCHEMAS[subject.op_type].attributes.items():
        default = onnx.AttributeProto.FromString(attribute._default_value)
        if name not in present and (default.type or name in unstated):
            subject.attribute.append(default if default.type else helper.make_attribute(name, unstated[name]))
    return model


def check(op, inputs, outputs=1, tolerance=2e-5, **attributes):
    model, feeds = node(op, inputs, outputs, **attributes)
    assert_matches_onnxruntime(model, feeds, tolerance)
    assert_matches_onnxruntime(with_defaults(model), feeds, tolerance)


def test_every_attribute_of_a_supported_operator_is_known():
    supported = {name: OPERATORS.get(f"com.microsoft.{name}") for name in SCHEMAS}
    pairs = [(name, each) for name, operator in supported.items() if operator for each in SCHEMAS[name].attributes]
    assert len(pairs) > 80
    assert [(name, each) for name, each in pairs if not supported[name].takes_attribute(each)] == []


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(("queries", "keys", "past"), [(2, 5, 0), (5, 2, 0), (1, 5, 0), (3, 3, 4), (1, 1, 4)])
@pytest.mark.parametrize("mask", [None, "lengths", "keys", "pairs"])
def test_multi_head_attention(queries, keys, past, mask, unidirectional):
    inputs = {"query": normal(2, queries, 8), "key": normal(2, keys, 8) / 2, "value": normal(2, keys, 12)}
    total = past + keys
    if past:
        inputs |= {"value": normal(2, keys, 8), "past_key": normal(2, 2, past, 4), "past_value": normal(2, 2, past, 4)}
    if mask:
        flags = codes(*((2, total) if mask == "keys" else (2, queries, total)), below=2) | (np.arange(total) == 0)
        inputs["key_padding_mask"] = i32([total, total - 1] if mask == "lengths" else flags)
        inputs |= {"attention_bias": normal(1, 2, queries, total), "bias": normal(16 + inputs["value"].shape[2])}
    check("MultiHeadAttention", inputs, 3 if past else 1, num_heads=2, unidirectional=unidirectional)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_cross_attention_to_keys_in_heads(unidirectional):
    inputs = {"query": normal(2, 3, 8), "key": normal(2, 2, 5, 4), "value": -normal(2, 2, 5, 4), "bias": normal(24)}
    check("MultiHeadAttention", inputs, num_heads=2, unidirectional=unidirectional, scale=0.3)


def test_attention_scores_as_an_output():
    inputs = {"query": normal(2, 3, 8), "key": normal(2, 5, 8), "value": normal(2, 5, 8)}
    inputs |= {"attention_bias": normal(2, 2, 3, 5), "key_padding_mask": i32([5, 3])}
    model, feeds = node("MultiHeadAttention", inputs, 4, num_heads=2)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_matches_onnxruntime(model, feeds)


def test_packed_queries_keys_and_values():
    """onnxruntime takes them only on a GPU."""
    packed = normal(2, 3, 2, 3, 4)
    q, k, v = (packed[:, :, :, at].reshape(2, 3, 8) for at in range(3))
    (want,) = run_onnxruntime(*node("MultiHeadAttention", {"query": q, "key": k, "value": v}, num_heads=2))
    for inputs in ({"query": packed}, {"query": q, "key": packed[:, :, :, 1:]}):
        np.testing.assert_allclose(run(*node("MultiHeadAttention", inputs, num_heads=2))[0], want, 1e-5, 1e-5)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", [[5, 4], [5, 4, 1, 2], [[1], [0]], [[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]]])
def test_attention(mask, unidirectional):
    inputs = {"mask_index": i32(mask), "past": normal(2, 2, 2, 2, 4), "bias": normal(24)}
    settings = {"num_heads": 2, "unidirectional": unidirectional}
    check("Attention", {"input": TOKENS, "weights": normal(16, 24) / 4, **inputs}, 2, **settings)
    inputs |= {"input": codes(2, 3, 16), "input_scale": SCALE / 4, "input_zero_point": np.uint8(60)}
    inputs |= {"weight": codes(16, 24), "weight_scale": abs(normal(24)) / 200, "weight_zero_point": codes(24)}
    check("QAttention", inputs, 2, **settings)


def grouped(new, lengths, room):
    inputs = {"query": normal(len(lengths), new, 64), "key": normal(len(lengths), new, 32)}
    inputs |= {"value": inputs["key"] ** 2, "seqlens_k": i32(lengths) - 1, "total_sequence_length": i32(max(lengths))}
    past = normal(2, len(lengths), 2, room, 16)
    inputs |= {"cos_cache": normal(24, 8), "sin_cache": normal(24, 8)[::-1]}
    return inputs | ({"past_key": past[0], "past_value": past[1]} if room else {})


@pytest.mark.parametrize(
    ("new", "lengths", "room"),
    [(4, [4, 4], 0), (4, [4, 2], 0), (4, [4], 9), (1, [6, 3], 5), (1, [6, 3], 9), (3, [7], 4)],
)
@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        ("", {"causal": 0}),
        ("position_ids", {}),
        ("attention_bias", {"softcap": 2.0}),
        ("head_sink", {"local_window_size": 2, "rotary_interleaved": 1}),
        ("", {"smooth_softmax": 1, "scale": 0.1}),
        ("attention_bias", {"qk_output": 1}),
        ("", {"qk_output": 2}),
    ],
)
def test_group_query_attention(new, lengths, room, extra, attributes):
    extras = {"position_ids": codes(len(lengths), new, below=12, dtype=np.int64), "head_sink": normal(4)}
    extras["attention_bias"] = normal(1, 4, new, max(lengths))
    inputs = grouped(new, lengths, room) | ({extra: extras[extra]} if extra else {})
    outputs = 3 + ("qk_output" in attributes)
    model, feeds = node("GroupQueryAttention", inputs, outputs, num_heads=4, kv_num_heads=2, do_rotary=1, **attributes)
    assert_rows_match(with_defaults(model), feeds, [min(new, length) for length in lengths], lengths)


def assert_rows_match(model, feeds, queries, lengths):
    """Those of padding, and those of the cache beyond its length, are not specified."""
    for number, (got, want) in enumerate(zip(run(model, feeds), run_onnxruntime(model, feeds), strict=True)):
        assert got.shape == want.shape
        for sample, rows in enumerate(lengths if number in (1, 2) else queries):
            np.testing.assert_allclose(got[sample, ..., :rows, :], want[sample, ..., :rows, :], 1e-4, 1e-4)


def test_padded_chunks_of_a_prompt():
    inputs = grouped(3, [7, 2], 9) | {"query_seqlens": i32([3, 1])}
    model, feeds = node("GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, do_rotary=1)
    assert_rows_match(model, feeds, [3, 1], [7, 2])


def test_normalised_queries_and_keys():
    """onnxruntime does that only on a GPU."""
    inputs, settings = grouped(3, [7], 4), {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    gains = {"q_norm_weight": normal(16), "k_norm_weight": normal(16) ** 2}
    got = run(*node("GroupQueryAttention", inputs | gains, qk_norm_epsilon=0.5, **settings))[0]
    for name, gain in zip(("query", "key"), gains.values()):
        x = inputs[name].reshape(1, 3, -1, 16)
        inputs[name] = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * gain).reshape(1, 3, -1)
    np.testing.assert_allclose(got, run_onnxruntime(*node("GroupQueryAttention", inputs, 3, **settings))[0], 1e-4, 1e-4)


QUANTIZED = {"x_scale": SCALE, "x_zero_point": ZERO, "y_scale": SCALE * 2, "y_zero_point": ZERO}
NORMED = {"input": TOKENS, "skip": normal(3, 16), "gamma": normal(16), "bias": normal(16) ** 2}
TABLES = {
    "word_embedding": (9, 8),
    "position_embedding": (5, 8),
    "segment_embedding": (2, 8),
    "gamma": (8,),
    "beta": (8,),
}
IDS = {"input_ids": i32(codes(2, 3, below=9)), "segment_ids": i32(codes(2, 3, below=2)), "mask": i32([[1, 1, 0]] * 2)}
FOUR_BITS = {"A": normal(3, 40), "B": codes(4, 3, 8, below=256), "scales": normal(4, 3)}
ROWS = {"indices": np.array([[4, -1], [0, 2]]), "scales": normal(5, 2)}


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attributes"),
    [
        ("FusedConv", {"X": IMAGE, "W": normal(3, 4, 3, 3)}, 1, {}),
        ("FusedConv", {"X": IMAGE, "W": normal(4, 4, 1, 1), "Z": IMAGE}, 1, {"activation": "Relu"}),
        ("TransposeMatMul", {"A": TOKENS, "B": TOKENS}, 1, {"transB": 1, "alpha": 0.5}),
        ("SkipLayerNormalization", NORMED, 4, {}),
        ("SkipSimplifiedLayerNormalization", NORMED, 4, {}),
        *(
            (
                "RotaryEmbedding",
                {"input": TOKENS, "position_ids": positions, "cos_cache": normal(9, 4), "sin_cache": normal(9, 4) ** 2},
                1,
                {"is_packed_batching": packed},
            )
            for positions, packed in [([[0, 1, 2], [5, 0, 1]], 0), ([[0, 1, 2], [5, 0, 1]], 1), ([4], 0)]
        ),
        ("EmbedLayerNormalization", IDS | {name: normal(*shape) for name, shape in TABLES.items()}, 3, {}),
        (
            "QEmbedLayerNormalization",
            IDS
            | {name + "_quant" * ("segment" not in name): codes(*shape) for name, shape in TABLES.items()}
            | {f"{name}_scale": SCALE * len(name) / 9 for name in TABLES}
            | {f"{name}_zero_point": np.uint8(50 + len(name)) for name in TABLES},
            2,
            {},
        ),
        ("MatMulNBits", FOUR_BITS | {"bias": normal(4)}, 1, {"K": 40, "N": 4, "block_size": 16}),
        (
            "MatMulNBits",
            FOUR_BITS | {"g_idx": i32(codes(40, below=3))},
            1,
            {"K": 40, "N": 4, "block_size": 16},
        ),
        ("GatherBlockQuantized", {"data": codes(5, 16, below=256), **ROWS}, 1, {"block_size": 16}),
        (
            "GatherBlockQuantized",
            {"data": codes(5, 32), "zero_points": codes(5, 2), **ROWS},
            1,
            {"block_size": 16, "bits": 8},
        ),
        (
            "GatherBlockQuantized",
            {"data": codes(5, 16), "zero_points": codes(5, 1), **ROWS},
            1,
            {"block_size": 16, "quantize_axis": -1},
        ),
        ("NhwcMaxPool", {"x": codes(2, 6, 5, 4)}, 1, {"kernel_shape": [2, 3], "strides": [2, 1]}),
    ],
)
def test_fused_layers(op, inputs, outputs, attributes):
    check(op, inputs, outputs, **attributes)


def test_blocks_named_by_feature_keep_their_zero_points():
    """Given both, onnxruntime disagrees with its own result for blocks in order."""
    inputs, settings = FOUR_BITS | {"zero_points": codes(4, 2)}, {"K": 40, "N": 4, "block_size": 16}
    (got,) = run(*node("MatMulNBits", inputs | {"g_idx": i32(np.arange(40) // 16)}, **settings))
    np.testing.assert_allclose(got, run_onnxruntime(*node("MatMulNBits", inputs, **settings))[0], 1e-5, 1e-5)


def test_a_table_of_four_bit_integers():
    inputs = {"data": codes(5, 20, below=16).astype(ml_dtypes.uint4), **ROWS}
    model, _ = node("GatherBlockQuantized", inputs, block_size=16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(inputs["data"], model.graph.input.pop().name))
    assert_matches_onnxruntime(model, {})


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("QLinearAveragePool", {"X": codes(2, 6, 5, 4), **QUANTIZED}, {"kernel_shape": [3, 3], "channels_last": 1}),
        ("QLinearGlobalAveragePool", {"X": codes(2, 3, 5, 4), **QUANTIZED}, {"channels_last": 1}),
        (
            "QLinearConv",
            {"x": codes(2, 6, 5, 4), "w": codes(3, 4, 2, 2), "w_scale": SCALE / 50, "w_zero_point": ZERO, **QUANTIZED},
            {"channels_last": 1},
        ),
        (
            "QLinearWhere",
            {"condition": normal(3, 4) > 0, "X": codes(3, 4), "Y": codes(4), **QUANTIZED}
            | {"z_scale": SCALE * 3, "z_zero_point": ZERO},
            {},
        ),
    ],
)
def test_quantised_layers(op, inputs, attributes):
    model, feeds = node(op, inputs, **attributes)
    (got,), (want,) = run(with_defaults(model), feeds), run_onnxruntime(model, feeds)
    assert got.dtype == want.dtype and len(np.unique(want)) > 3
    np.testing.assert_allclose(got.astype(int), want.astype(int), atol=1, strict=True)


def optimised(model, path, level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path)


@pytest.mark.parametrize(
    "activation",
    [
        *("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish", "Elu", "Selu", "Celu", "Gelu", "LeakyRelu"),
        *("Elu <alpha = 0.5>", "Selu <gamma = 2.0>", "HardSigmoid <beta = 0.1>", "ThresholdedRelu <alpha = 0.3>"),
    ],
)
def test_what_the_optimiser_fuses(activation, tmp_path):
    text = f"""g (float[3, 4] a, float[2, 4, 6, 5] x) => (float[3, 5] b, float[2, 3, 4, 3] y) {{
        p = Gemm(a, m) b = {activation}(p) q = Conv(x, w) y = {activation}(q) }}"""
    model, feeds = parse(text, 20, m=normal(4, 5), w=normal(3, 4, 3, 3) / 4), {"a": normal(3, 4), "x": IMAGE}
    for got, want in zip(run(optimised(model, tmp_path / "m.onnx"), feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, want, 2e-5, 2e-5)


def test_a_layout_for_one_cpu_is_refused_with_advice():
    model, _ = single("com.microsoft.nchwc.ReorderInput", 21, [IMAGE])
    with pytest.raises(ModelError, match="ORT_ENABLE_EXTENDED"):
        import_onnx(model)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("com.microsoft.FusedGemm", [IMAGE[0, 0], IMAGE[0, 0]], {"transb": 1}, "no attribute 'transb'.*'transB'"),
        ("com.microsoft.FusedConv", [IMAGE, IMAGE], {"activation": "Swirl"}, "activation='swirl' is not supported"),
        ("com.microsoft.Attention", [TOKENS, normal(16, 24)], {}, "the attribute 'num_heads' is missing"),
        ("com.microsoft.Attention", [TOKENS, normal(16, 24)], {"num_heads": 2, "do_rotary": 1}, "do_rotary=1 is not"),
        ("com.microsoft.QLinearAdd", [codes(3), SCALE], {}, "the input 'B' is missing"),
        ("com.microsoft.FusedConv", [IMAGE, None, normal(2)], {}, "the input 'W' is missing"),
        (
            "com.microsoft.MultiHeadAttention",
            [*[TOKENS] * 3, *[None] * 5, i32([0])],
            {"num_heads": 2},
            "the input 'past_sequence_length' is not supported",
        ),
        ("com.microsoft.MultiHeadAttention", [TOKENS], {"num_heads": 2}, r"its inputs \(float32\[2, 3, 16\]\) do not"),
        ("Conv", [IMAGE, IMAGE], {"stride": [1, 1]}, "no attribute 'stride'.*'strides'"),
        ("MaxPool", [IMAGE], {}, "the attribute 'kernel_shape' is missing"),
        ("Relu", [IMAGE, IMAGE], {}, "it has 2 inputs, but Relu takes at most 1"),
    ],
)
def test_refusals_speak_of_the_schema(op, inputs, attributes, message):
    with pytest.raises(ModelError, match=f"^node 'subject' .*{message}") as refusal:
        import_onnx(single(op, 21, inputs, **attributes)[0])
    assert "argument" not in str(refusal.value)
