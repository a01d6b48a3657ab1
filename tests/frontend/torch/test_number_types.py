"""Division, remainders, signs and casts at the edges of each type, against PyTorch."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import dojoc
from dojoc.frontend.torch import import_torch
from dojoc.frontend.torch.eager import Eager
from dojoc.frontend.torch.tensors import from_numpy, to_numpy
from dojoc.ir.interpret import interpret
from dojort.errors import ModelError
from tests.frontend.torch.support import Function, assert_close

SMALL = {"die.columns": 2, "die.rows": 2, "die.dead": []}
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def edges(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0, info.tiny, 0.1, 0.3, 0.5, 1, 1.5, 3, 7, 127.5, 1000, info.max, math.inf]
        return torch.tensor([*sizes, *(-float(size) for size in sizes), math.nan], dtype=torch.float64).to(dtype)
    info = torch.iinfo(dtype)
    if info.bits == 8:
        return torch.arange(info.min, info.max + 1).to(dtype)
    return torch.tensor([info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 7, info.max - 1, info.max], dtype=dtype)


def arithmetic(a, b):
    results = {"floor": a // b, "trunc": a.div(b, rounding_mode="trunc"), "true": a / b, "by 3": a // 3, "of 7": 7 // b}
    results |= {"sign": a.sign(), "signbit": a.signbit(), "abs": a.abs(), "clamp": a.clamp(min=b), "power": a**b}
    return results | {str(dtype): a.to(dtype) for dtype in (*FLOATS, torch.bool)}


def remainders(a, b):
    return {"remainder": a % b, "fmod": a.fmod(b), "by a number": a % (2.1 if a.is_floating_point() else 3)}


def casts(a):
    return {str(dtype): a.to(dtype) for dtype in INTEGERS}


def assert_same(function, *inputs):
    feeds = {f"args_{at}": to_numpy(x) for at, x in enumerate(inputs)}
    found = interpret(import_torch(Function(function), inputs), feeds)
    for name, expected in function(*inputs).items():
        # For bfloat16 quotients above 256, PyTorch's vector code is a rounding away from its scalar code.
        is_rounded = name in ("true", "power") or (name, expected.dtype) == ("floor", torch.bfloat16)
        rounding = torch.finfo(expected.dtype).eps if is_rounded and expected.is_floating_point() else 0
        torch.testing.assert_close(from_numpy(found[name]), expected, rtol=rounding, atol=0, equal_nan=True, msg=name)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_agree_on_every_pair(dtype):
    a, b = torch.cartesian_prod(edges(dtype), edges(dtype)).T
    # PyTorch raises an error for a divisor of zero, and the processor one for the wide quotient that does not fit.
    kept = (b != 0) & ~((a == torch.iinfo(dtype).min) & (b == -1) & (dtype.itemsize >= 4))
    assert_same(lambda a, b: arithmetic(a, b) | remainders(a, b) | casts(a), a[kept], b[kept])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_agree_at_their_extremes(dtype):
    a, b = torch.cartesian_prod(edges(dtype), edges(dtype)).T.contiguous()
    assert_same(arithmetic, a, b)
    fits = ~(a / b).isinf()  # Beyond, PyTorch's vector code gives NaN and its scalar code the remainder.
    assert_same(remainders, a[fits], b[fits])
    assert_same(casts, torch.tensor([0.0, -0.9, 0.9, 1.5, 2.5, 126.9], dtype=dtype))


def test_casts_to_8_bit_floats_agree_beyond_their_range():
    types = [getattr(torch, f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
    assert_same(lambda a: {str(dtype): a.to(dtype).float() for dtype in types}, edges(torch.float32))


def test_booleans_have_a_sign():
    assert_same(lambda a: {"sign": a.sign()}, torch.tensor([False, True]))


@pytest.mark.parametrize("options", [{"overrides": SMALL}, {"target": "sn10"}], ids=["mesh", "rdu"])
@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "bf16"), (torch.float64, "fp32")])
def test_a_finite_mask_stays_finite_in_a_narrower_type(dtype, precision, options):
    mask = torch.tensor([[0, 1, 1], [1, 1, 1]], dtype=dtype) * torch.finfo(dtype).min
    mask[0, 2] = -math.inf
    module = Function(lambda mask: (mask.softmax(-1), mask.isinf()))
    found = dojoc.compile(module, (mask,), precision=precision, **options).run({"args_0": mask.numpy()})
    assert_close(list(found.values()), module(mask), 1e-2)


def test_a_finite_mask_in_a_trained_weight_stays_finite():
    module = Function(lambda x: (x + module.mask).softmax(-1) @ x.T)
    module.mask = nn.Parameter(torch.full((2, 3), torch.finfo(torch.float32).min))
    step = dojoc.compile(module, (x := torch.ones(2, 3),), train="sgd", loss="mse", precision="bf16", overrides=SMALL)
    assert step.run({"args_0": x.numpy(), "labels": np.zeros((2, 2))})["loss"] == pytest.approx(1, 1e-2)
    assert np.isfinite(step.state_dict()["mask"]).all()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_tensors_may_be_inputs_weights_and_outputs(dtype):
    module = Function(lambda x: (x.float() @ module.table.float()).to(dtype))
    module.table = nn.Buffer(torch.tensor([[1.5, -2], [0.25, 3]]).to(dtype))
    x = torch.tensor([[1.0, 3], [-0.5, 7]]).to(dtype)
    feeds = {"args_0": to_numpy(x)}
    for found in (dojoc.compile(module, (x,), overrides=SMALL).run(feeds), Eager(module, (x,)).outputs(feeds)):
        np.testing.assert_array_equal(found["output"].astype(np.float32), module(x).float())


def test_a_type_that_has_no_counterpart_is_refused_by_name():
    module = Function(lambda x: x + 1)
    module.packed = nn.Buffer(torch.empty(2, dtype=torch.float4_e2m1fn_x2))
    with pytest.raises(ModelError, match="float4_e2m1fn_x2"):
        import_torch(module, (torch.ones(2),))


@pytest.mark.parametrize("target", [{"overrides": SMALL}, {"target": "sn10"}], ids=["mesh", "rdu"])
@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder])
def test_an_integer_divisor_of_zero_is_refused_as_in_eager(divide, target):
    a, b = torch.arange(-7, 8).reshape(3, 5), torch.tensor([1, -2, 3, -4, 5])
    program = dojoc.compile(Function(divide), (a, b), **target)
    (found,) = program.run({"args_0": a.numpy(), "args_1": b.numpy()}).values()
    assert found.tolist() == divide(a, b).tolist()
    with pytest.raises(dojoc.DojocError, match="divided by zero"):
        program.run({"args_0": a.numpy(), "args_1": b.numpy() - 5})
