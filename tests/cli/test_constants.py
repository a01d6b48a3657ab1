"""`--constant`."""

import numpy as np
import pytest
import torch

import dojoc
from tests.cli.support import SMALL, fields, model, refusal, saved
from tests.machines import small

# Like Optimum's merged decoders, it chooses between a graph with a past and one without.
MERGED = """g (float[2, 4] x, float[n, 4] past, bool[1] use_cache_branch) => (float[m, 4] present) {
    present = If(use_cache_branch) <
        then_branch = with_past () => (float[m, 4] a) { p = MatMul(x, w)  a = Concat<axis = 0>(past, p) },
        else_branch = without () => (float[m, 4] b) { b = MatMul(x, w) }
    >
}"""


@pytest.fixture
def merged():
    return saved(model(MERGED, w=(4, 4)))


@pytest.mark.parametrize(("value", "past"), [("true", 3), ("False", 0), ("[1]", 1)])
def test_it_chooses_a_branch(merged, value, past):
    assert fields("check", merged, *SMALL, "--dim", f"n={past}", "--constant", f"use_cache_branch={value}")["passed"]


def test_a_fixed_input_is_not_fed(merged):
    past = np.arange(8).reshape(2, 4)
    program = dojoc.compile(merged, constants={"use_cache_branch": True, "past": past}, overrides=small(1, 1))
    np.testing.assert_array_equal(program.run({"x": np.zeros((2, 4))})["present"], [*past, *np.zeros((2, 4))])


def test_in_a_module():
    class Scaled(torch.nn.Module):
        def forward(self, x, scale, shift):
            return x * scale + shift

    examples = (torch.ones(2, 3), torch.ones(2, 3), torch.ones(2, 3))
    program = dojoc.compile(Scaled(), examples, constants={"scale": 2, "shift": [1, 2, 3]}, overrides=small(1, 1))
    np.testing.assert_array_equal(program.run({"x": np.ones((2, 3))})["output"], [[3, 4, 5]] * 2)


@pytest.mark.parametrize(
    ("constant", "status", "words"),
    [
        ("x=1", 1, "Fix that input with --constant"),
        ("use_cache=true", 1, "did you mean 'use_cache_branch'"),
        ("use_cache_branch=2", 1, "cannot hold 2"),
        ("use_cache_branch=[1,0]", 1, "the model declares 1"),
        ("use_cache_branch=yes", 2, "is not a number, true, false"),
    ],
)
def test_refusals(merged, constant, status, words):
    assert words in refusal("compile", merged, "--dim", "n=1", "--constant", constant, status=status)
