"""What is too large is refused before it is built, and real use is far below that."""

import tracemalloc

import numpy as np
import onnx
import pytest

import dojoc
from dojoc.frontend.onnx import expansion, import_onnx, static
from dojoc.ir import limits
from dojoc.ir.builder import Builder
from dojort.dtypes import DType
from dojort.errors import DojocError, ModelError
from dojort.machine.fields import MAX_DIE_SIDE
from dojort.machine.model import MAX_CORES
from tests.frontend.onnx.models import parse
from tests.paths import ROOT

HEADER = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def chain(levels, calls):
    """Each function calls the one before it so many times."""
    text = f"g (float[2] x) => (y) {{ y = local.F{levels}(x) }} {HEADER} F0 (v0) => (v1) {{ v1 = Neg(v0) }}"
    for level in range(1, levels + 1):
        body = " ".join(f"v{at + 1} = local.F{level - 1}(v{at})" for at in range(calls))
        text += f" {HEADER} F{level} (v0) => (v{calls}) {{ {body} }}"
    return parse(text)


def nested_loops(levels, count, condition):
    body = f"w{levels} = Neg(v{levels})"
    for at in reversed(range(levels)):
        signature = f"b{at} (i{at}, c{at}, v{at + 1}) => (d{at}, w{at + 1})"
        body = f"w{at} = Loop(n, {condition}, v{at}) <body = {signature} {{ d{at} = Identity(c{at}) {body} }}>"
    return parse(f"g (float[2] v0) => (w0) {{ {body} }}", n=np.array(count), yes=np.array(True))


def one(body, x="2", **initializers):
    return parse(f"g (float[{x}] x) => (y) {{ {body} }}", **{k: np.array(v) for k, v in initializers.items()})


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (chain(40, 2), "with functions expanded"),
        (chain(2000, 1), "levels of functions"),
        (nested_loops(3, 1000, '""'), "nodes after unrolling"),
        (nested_loops(3, 1000, "yes"), "nodes after unrolling"),
        (nested_loops(1, 10**9, "yes"), "steps to unroll"),
        (one("y = Neg(x)", "1000000, 1000000, 1000000"), "input 'x'.*elements in one tensor"),
        (one("y = Neg(x)", ", ".join("1" * 33)), "33 dimensions"),
        (one("y = Tile(x, times)", times=[10**18]), "elements in one tensor"),
        (one("y = Pad(x, pads)", "0", pads=[0, 10**15]), "elements in one tensor"),
        (one("y = Expand(x, to)", "0", to=[10**18, 10**18, 1]), "elements in one tensor"),
        (one('y = Pad <mode = "edge"> (x, pads)', pads=[0, 10**10]), "to compute while compiling"),
        (one('y = Resize(x, "", "", to)', to=[10**10]), "to compute while compiling"),
        (one("y = AveragePool <kernel_shape = [9]> (x)", "1, 1, 10000000000"), "to compute while compiling"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refused_before_anything_is_allocated(model, words):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=f"{words}.* beyond the limit"):
            import_onnx(model)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_what_is_within_the_limits_is_expanded():
    assert len(import_onnx(chain(5, 2)).ops) == 32 and len(import_onnx(chain(60, 1)).ops) == 1
    assert len(import_onnx(nested_loops(3, 4, "yes")).ops) == 64


def test_a_loop_that_never_ends():
    with pytest.raises(ModelError, match="never ends"):
        import_onnx(one('y = Loop("", yes, x) <body = b (i, c, v) => (c, w) { w = Neg(v) }>', yes=True))


def test_every_frontend_has_the_same_limits():
    with pytest.raises(ModelError, match="elements in one tensor"):
        Builder().input("x", (2**25, 2**25), DType.F32)


def test_a_constant_too_large_to_fold_can_still_be_timed():
    model = one("r = Range(a, n, a) s = ReduceSum(r) c = Cast <to = 1> (s) y = Add(x, c)", a=1, n=2**44)
    with pytest.raises(DojocError, match="folding the constants would take"):
        dojoc.compile(model)
    assert dojoc.compile(model, weights=False).summary()["step_seconds"] > 0


def test_real_sizes_are_accepted():
    """A level of a U-Net on a whole slide, a table of 4 TB, and the scores of a million tokens."""
    level = """a = Conv <pads = [1, 1, 1, 1]> (x, w)  b = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (a)
        c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)  d = Resize <mode = "linear"> (c, "", scales)
        y = Concat <axis = 1> (a, d)"""
    unet = one(level, "1, 64, 50000, 50000", w=np.ones((64, 64, 3, 3), np.float32), scales=np.float32([1, 1, 2, 2]))
    assert import_onnx(unet).outputs["y"].shape == (1, 128, 50000, 50000)
    lookup = parse("g (int64[8] ids) => (y) { y = Gather(table, ids) }")
    lookup.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[8 * 10**9, 128])
    assert import_onnx(lookup).constants[0].value.bytes > 4e12
    scores = one("t = Transpose <perm = [0, 2, 1]> (x)  y = MatMul(x, t)", "128, 1048576, 128")
    assert import_onnx(scores).outputs["y"].size == 2**47


def test_the_manual_gives_each_limit():
    page = (ROOT / "docs/limits.md").read_text()
    sizes = [limits.MAX_OPERATIONS, limits.MAX_RANK, limits.MAX_ELEMENTS, limits.MAX_EVALUATED_ELEMENTS]
    for limit in [*sizes, static.MAX_STEPS, expansion.MAX_NESTING, MAX_CORES, MAX_DIE_SIDE]:
        assert f"| {limit:,} |" in page
