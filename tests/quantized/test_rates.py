"""Each format has its own rate on the matrix unit."""

import numpy as np
import pytest
from onnx import helper

import dojoc
from dojoc.options import Options
from dojort.checked import run_checked
from dojort.dtypes import DType
from tests.machines import small
from tests.quantized.test_files import codes, expected, floats, integers, model_of

ARRAYS = {"matrix.rows": 1, "matrix.columns": 16, "matrix.depth": 16, "matrix.weight_load_cycles": 16}
ONE_CORE = small(1, 1, core__vector_lanes=32, core__load_width=1024)
MACHINES = {
    "blocks": ("dojo-d1", "matrix", ONE_CORE),
    "arrays": ("dojo-d1", "matrix", ONE_CORE | ARRAYS),
    "rdu": ("sn10", "pcu", {"core.clock": "10MHz"}),
}


def summary(model, machine, precision=None, **fields):
    target, unit, overrides = MACHINES[machine]
    overrides = overrides | {f"{unit}.{name}": value for name, value in fields.items()}
    return dojoc.compile(model, target=target, overrides=overrides, precision=precision, weights=False).summary()


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("machine", MACHINES)
def test_integer_products_use_a_matrix_unit_that_takes_int8(machine, zeros):
    size = 4096 if machine == "rdu" else 512
    model, _ = integers("MatMulInteger", codes(np.uint8, size, size), codes(np.int8, size, size), zeros)
    without, plain, fast = (
        summary(model, machine, formats=formats, int8_rate=rate)
        for formats, rate in [(["bfloat16"], 1), (["bfloat16", "int8"], 1), (["bfloat16", "int8"], 2)]
    )
    assert fast["peak_flops"] == 2 * plain["peak_flops"] >= 4 * without["peak_flops"]
    assert 0.5 < plain["utilization"] <= 1
    assert 0.5 < fast["utilization"] <= 1


def test_fp8_is_widened_unless_the_unit_takes_it():
    model, _ = model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], floats(512, 512), w=floats(512, 512))
    wide, widened = (summary(model, "blocks", precision) for precision in ("bf16", "fp8"))
    native = summary(model, "blocks", "fp8", formats=["bfloat16", "float8_e4m3fn"], fp8_rate=2)
    assert widened["step_seconds"] == pytest.approx(wide["step_seconds"], rel=0.1)
    assert native["step_seconds"] == pytest.approx(wide["step_seconds"] / 2, rel=0.15)
    assert "do not take fp16" in " ".join(summary(model, "blocks", "fp16")["notes"])


def test_checked_mode_agrees_on_an_integer_product():
    model, x = integers("MatMulInteger", codes(np.uint8, 16, 64), codes(np.uint8, 64, 16))
    fields = {"matrix.formats": ["int8"], "matrix.int8_rate": 2}
    program = dojoc.compile(model, overrides=small(2, 1) | fields)
    checked = run_checked(program.code, program._array, [{"x": x}])
    np.testing.assert_array_equal(checked.outputs[0]["y"], expected(model, x))
    assert checked.summary["step_seconds"] == pytest.approx(program.summary()["step_seconds"], rel=0.1)


@pytest.mark.parametrize(
    ("target", "dtype", "tera_ops"),
    [
        ("dgx-a100", DType.I8, 624),
        ("dgx-h100", DType.I8, 1979),
        ("dgx-h100", DType.F8_E4M3, 1979),
        ("tpu-v4", DType.I8, 275),
        ("tpu-v5e", DType.I8, 394),
        ("tpu-v5p", DType.I8, 918),
        ("tpu-v5p", DType.F8_E4M3, 459),
        ("groq-lpu", DType.I8, 737),
    ],
)
def test_published_peaks_of_one_chip(target, dtype, tera_ops):
    machine = Options(target=target, devices=1).machine()
    assert machine.peak_flops(dtype) == pytest.approx(tera_ops * 1e12, rel=0.01)
