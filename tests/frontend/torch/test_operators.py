import pytest
import torch

from dojoc.frontend.torch import import_torch
from dojoc.frontend.torch.registry import RULES
from dojoc.frontend.torch.tensors import to_numpy
from dojoc.ir.interpret import interpret
from tests.frontend.torch.cases import CASES
from tests.frontend.torch.support import Function, arguments, assert_close, check_import, tensors_in


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_eager(name):
    function, *specs = CASES[name]
    check_import(Function(function), arguments(specs))


@pytest.mark.parametrize("name", ["ties", "max_pool", "max_pool3d", "adaptive_max"])
def test_the_cheaper_spellings_for_inference_match_eager(name):
    function, *specs = CASES[name]
    (x,) = arguments(specs)
    outputs = interpret(import_torch(Function(function), (x,)), {"args_0": to_numpy(x)})
    assert_close(list(outputs.values()), tensors_in(function(x)))


def test_every_rule_names_a_real_operator():
    defined_on_demand = {"dojoc.einsum", "prims.fma"}
    defined_on_demand |= {name for name in RULES if name.startswith(("transformers.", "dojoc_ir."))}
    for name in {name.removeprefix("complex:") for name in RULES} - defined_on_demand:
        namespace = torch.ops.prims if name.startswith("prims.") else torch.ops.aten
        packet, _, overload = name.removeprefix("prims.").partition(".")
        assert (overload or "default") in [*getattr(namespace, packet).overloads(), "*"], name


def test_resizing_keeps_the_leading_elements():
    check_import(Function(lambda x: (x * 2).resize_(2, 2)), (torch.arange(6.0),))
