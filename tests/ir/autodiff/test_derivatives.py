import numpy as np
import pytest
import torch

from dojoc.ir import ops
from dojoc.ir.autodiff.derivatives import DERIVATIVES, NOT_DIFFERENTIABLE
from dojort.dtypes import DType
from dojort.kernel.scalar import FUNCTIONS
from tests.ir.autodiff.gradients import assert_gradients, normal

TORCH_NAMES = {"mod": "remainder", "max": "maximum", "min": "minimum"}
DOMAINS = {
    **dict.fromkeys(["sqrt", "log", "log1p", "pow"], np.abs),
    **dict.fromkeys(["asin", "acos", "atanh"], np.tanh),
    "acosh": lambda x: 1 + np.abs(x),
}


def in_torch(fn):
    return getattr(torch, TORCH_NAMES.get(fn, fn))


def test_every_scalar_function_has_a_rule_or_is_marked():
    assert sorted([*DERIVATIVES, *NOT_DIFFERENTIABLE]) == sorted(FUNCTIONS)
    assert all(len(rules) == FUNCTIONS[fn].arity for fn, rules in DERIVATIVES.items())


@pytest.mark.parametrize("fn", sorted(set(DERIVATIVES) - {"where", "cast"}))
def test_derivative(fn):
    arrays = [DOMAINS.get(fn, np.asarray)(normal(3, 1, 4)), normal(5, 1)][: FUNCTIONS[fn].arity]
    assert_gradients(lambda *xs: ops.apply(fn, *xs), in_torch(fn), *arrays)


@pytest.mark.parametrize("fn", ["max", "min", "pow", "atan2", "abs"])
def test_ties_and_zeros(fn):
    arrays = [np.array([0.0, 0, 0, 2, 2]), np.array([0.0, 1, 2, 2, 0])][: FUNCTIONS[fn].arity]
    assert_gradients(lambda *xs: ops.apply(fn, *xs), in_torch(fn), *arrays)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, 0.5])
def test_constant_exponents(exponent):
    assert_gradients(lambda x: ops.apply("pow", x, exponent), lambda x: x**exponent, np.array([0.0, 0.5, 3]))


def test_where_hides_infinities_in_the_other_branch():
    x, y = np.array([1.0, np.inf, 2]), np.array([np.nan, 3, -np.inf])
    assert_gradients(ops.where, torch.where, np.array([True, False, True]), x, y)


def test_cast_rounds_the_gradient_and_integers_stop_it():
    assert_gradients(
        lambda x, y: ops.cast(ops.cast(x, DType.F32), DType.F64) + ops.cast(ops.cast(y, DType.I64), DType.F64),
        lambda x, y: x.float().double() + y.long().double(),
        normal(4),
        normal(4, seed=2),
    )
