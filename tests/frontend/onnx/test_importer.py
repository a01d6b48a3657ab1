"""Dimensions, constants, structure, training and refusals."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from dojoc.frontend.onnx import import_onnx
from dojoc.frontend.onnx.files import open_model
from dojoc.frontend.onnx.importer import import_bound
from dojoc.frontend.onnx.inputs import Bindings
from dojoc.frontend.onnx.manual import operators_page
from dojoc.frontend.onnx.static import ValuesNeededError
from dojoc.ir.interpret import interpret
from dojort.errors import DojocError, InputError, ModelError, OptionError
from tests.frontend.onnx.models import assert_matches_onnxruntime, normal, parse, run, single
from tests.paths import ROOT

SYMBOLIC = "g (float[batch, length] x, float[batch, ?] z) => (y) { y = Concat <axis = 1> (x, z) }"
LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def test_unbound_dimensions_are_all_listed_with_their_flags():
    with pytest.raises(ModelError, match=r"(?s)--dim batch=N  \(for x, z\).*--dim length=N.*--shape z=NxN"):
        import_onnx(parse(SYMBOLIC))


def test_a_shape_binds_the_dimensions_in_it():
    assert import_onnx(parse(SYMBOLIC), dims={"length": 3}, shapes={"z": (2, 4)}).outputs["y"].shape == (2, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"lenght": 3}}, "did you mean 'length'"),
        ({"dims": {"batch": -1}}, "cannot be -1"),
        ({"shapes": {"zz": (1, 2)}}, "did you mean 'z'"),
        ({"shapes": {"z": (1,)}}, r"declares batchx\?"),
        ({"shapes": {"z": (1, 2)}, "dims": {"batch": 4}}, "'batch' is already 4"),
    ],
)
def test_wrong_bindings(options, message):
    with pytest.raises(OptionError, match=message):
        import_onnx(parse(SYMBOLIC), **options)


def test_inputs_that_a_shape_needs_are_named_and_can_be_specialised():
    model = parse("g (float[6] x, int64[2] a, int64[2] b) => (y) { s = Add(a, b) [view] y = Reshape(x, s) }")
    with pytest.raises(ValuesNeededError, match=r"node 'view' \(Reshape\)") as refusal:
        import_onnx(model)
    assert refusal.value.inputs == ("a", "b")
    graph, _ = import_bound(open_model(model), Bindings(values={"a": np.array([1, 1]), "b": np.array([1, 2])}))
    assert [value.name for value in graph.inputs] == ["x"]
    assert graph.outputs["y"].shape == (2, 3)
    assert [op.layers for op in graph.ops] == [("view",)]


def test_unsupported_operators_are_all_listed_with_their_nodes():
    model = parse("g (float[2] x) => (y) { [one] a = Foo(x) [two] b = Foo(a) [three] y = other.Bar(b) }")
    with pytest.raises(ModelError, match=r"Foo: one, two\n  other.Bar: three"):
        import_onnx(model)


def test_unsorted_nodes_run_and_outputs_keep_their_order():
    model = parse("g (float[2] x) => (z, y) { z = Neg(y) y = Abs(x) }")
    outputs = interpret(import_onnx(model), {"x": np.array([-1, 2])})
    assert [(name, array.tolist()) for name, array in outputs.items()] == [("z", [-1, -2]), ("y", [1, 2])]


def test_local_functions_take_attributes_and_defaults():
    model = parse("""
        g (float[3] x) => (float[3] y) { [first] a = local.Leak <slope = 0.5> (x) [second] y = local.Leak(a) }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope: float = 0.25> (x) => (y) { [inner] y = LeakyRelu <alpha: float = @slope> (x) }""")
    assert run(model, {"x": np.array([-8, 0, 8])})[0].tolist() == [-1, 0, 8]
    assert {op.label for op in import_onnx(model).ops} == {"first/inner", "second/inner"}


def test_a_while_loop_builds_a_sequence_from_outer_values():
    model = parse("""
        g (float[2, 3] x) => (float[?, ?] y, float[?, ?] last)
        <int64 forever = {9223372036854775807}, bool yes = {1}, int64 two = {2}> {
            parts = SplitToSequence <axis = 1, keepdims = 0> (x)
            none = SequenceEmpty()
            all, last = Loop(forever, yes, none) <body = b (int64 i, bool c, seq(float[2]) s)
            => (bool go, seq(float[2]) t, float[2] p) {
                go = Less(i, two)
                p = SequenceAt(parts, i)
                q = If(go) <then_branch = t () => (float[2] r) { r = Neg(p) },
                            else_branch = e () => (float[2] r) { r = Abs(p) }>
                t = SequenceInsert(s, q)
            }>
            y = ConcatFromSequence <axis = 0, new_axis = 1> (all)
        }""")
    assert_matches_onnxruntime(model, {"x": normal(2, 3)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[p] a = Neg(y) [q] y = Neg(a)", "cycle through the nodes (p, q|q, p)"),
        ("y = Add(x, ghost)", "nothing produces the value 'ghost'"),
        ("y = Neg(x) y = Abs(x)", "both produce 'y'"),
        ("[n] y = Relu <novel = 1> (x)", r"node 'n' \(Relu\).*novel"),
        ("[n] y = Swish <novel = 1> (x)", r"node 'n' \(Swish\).*novel"),
        ("[n] y = Add(x)", r"node 'n' \(Add\).*missing"),
        ("[n] y = DepthToSpace <blocksize = 2> (x)", r"node 'n' \(DepthToSpace\).*float32\[2\]"),
        ("a = Unsqueeze(x, one) y = LRN <size = -3> (a)", "cannot pool over windows"),
        ("y = Gather(x, big)", "index 1099511627776 is out of range"),
        ("y = Cast <to = 8> (x)", "string is not supported"),
        ("s = Constant <value_ints = [1000000000, 1000000000]> () y = ConstantOfShape(s)", "beyond the limit"),
        ("s = Constant <value_ints = [-1]> () y = ConstantOfShape(s)", "negative length"),
        ("r = Range(one, big, one) y = NonZero(r)", "beyond the limit"),
        ("r = RandomUniformLike(x) y = NonZero(r)", "depends on random numbers"),
        ('y = Loop(big, "", x) <body = b (i, c, v) => (c, w) { w = Neg(v) }>', "steps to unroll are beyond the limit"),
        (
            'y = local.Again(x) } <domain: "local", opset_import: ["local": 1]> Again (x) => (y) { y = local.Again(x)',
            "calls itself",
        ),
    ],
)
def test_malformed_models_are_refused(body, message):
    model = parse(f"g (float[2] x) => (y) {{ {body} }}", 24, big=np.array(2**40), one=np.array(1))
    with pytest.raises(ModelError, match=message):
        import_onnx(model)


def test_a_newer_opset_is_refused():
    with pytest.raises(ModelError, match="opset 999"):
        import_onnx(parse("g (float[2] x) => (y) { y = Neg(x) }", 999))


@pytest.mark.parametrize(
    ("op", "others"),
    [
        ("Gather", [[-4]]),
        ("GatherND", [[[0, 3]]]),
        ("GatherND", [[[2**64 // 3 + 1, 0]]]),
        ("ScatterND", [[[3]], normal(1, 3)]),
        ("ScatterElements", [[[3]], normal(1, 1)]),
    ],
)
def test_indices_out_of_range_are_an_error_when_run(op, others):
    with pytest.raises(InputError, match="out of range"):
        run(*single(op, 18, [normal(3, 3), *others], fed=3))


def test_only_parameters_are_trainable():
    model = parse(
        """g (float[3, 3] x, float[3, 3] w) => (y) {
            norm = ReduceL2(w)  unit = Div(w, norm)
            a = MatMul(x, unit)  b = BatchNormalization(a, gain, bias, mean, var)  c = Mul(b, factor)
            d = Clip(c, low)  e = Add(d, mask)  y = Softmax(e)
        }""",
        **dict.fromkeys(["w", "mask"], normal(3, 3)),
        **dict.fromkeys(["gain", "bias", "mean", "var"], abs(normal(3))),
        **dict.fromkeys(["factor", "low"], normal(1)),
    )
    graph = import_onnx(model)
    assert [value.name for value in graph.inputs] == ["x"]
    assert {constant.value.name for constant in graph.constants if constant.trainable} == {"w", "gain", "bias"}
    assert graph.state_dict.keys() == {tensor.name for tensor in model.graph.initializer}


def test_training_uses_batch_statistics_and_unties_equal_parameters():
    model = parse(
        """g (float[8, 3] x) => (y) {
            bias = Identity(mean)  var = Identity(gain)
            y = BatchNormalization <momentum = 0.75> (x, gain, bias, mean, var)
        }""",
        gain=np.ones(3, np.float32),
        mean=np.zeros(3, np.float32),
    )
    graph, state, x = import_onnx(model, training=True), {}, normal(8, 3)
    np.testing.assert_allclose(interpret(graph, {"x": x}, state)["y"], (x - x.mean(0)) / x.std(0), atol=1e-4)
    np.testing.assert_allclose(state[graph.state_dict["mean"].name], x.mean(0) / 4, 1e-5)
    np.testing.assert_allclose(state[graph.state_dict["var"].name], 0.75 + x.var(0) / 4, 1e-5)
    assert {constant.value.name for constant in graph.constants if constant.trainable} == {"gain", "bias"}


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_light_models_import_with_their_declared_shapes(path):
    graph = import_onnx(path)
    declared = {o.name: tuple(d.dim_value for d in o.type.tensor_type.shape.dim) for o in onnx.load(path).graph.output}
    assert {name: value.shape for name, value in graph.outputs.items()} == declared
    assert len(graph.inputs) == 1


def test_damaged_bytes_never_escape_as_another_error(tmp_path):
    data = single("Conv", 18, [normal(1, 1, 4, 4), normal(1, 1, 2, 2)], pads=[1] * 4, auto_pad="NOTSET")[
        0
    ].SerializeToString()
    refused = 0
    for position in range(len(data)):
        for byte in (0, 0x7F, 0xFF):
            (tmp_path / "m.onnx").write_bytes(data[:position] + bytes([byte]) + data[position + 1 :])
            try:
                for constant in import_onnx(tmp_path / "m.onnx").constants:
                    constant.read()
            except DojocError:
                refused += 1
    assert refused > len(data)


def test_torch_is_not_imported():
    subprocess.run(
        [sys.executable, "-c", "import sys, dojoc.frontend.onnx; sys.exit('torch' in sys.modules)"], check=True
    )


def test_the_operators_page_is_current():
    assert (ROOT / "docs/operators.md").read_text() == operators_page()
