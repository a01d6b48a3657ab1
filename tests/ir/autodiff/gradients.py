"""Compares gradients of the IR with PyTorch's, in float64."""

import numpy as np
import torch

from dojoc.ir.autodiff import vjp
from dojoc.ir.builder import Builder
from dojoc.ir.interpret import interpret
from dojoc.ir.verify import verify
from dojort.dtypes import DType


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def backward_graph(function, arrays):
    """Takes x0, x1... and the cotangent g, and gives y and the gradients d0, d1... that exist."""
    builder = Builder()
    inputs = [builder.input(f"x{at}", array.shape, DType.of(array.dtype)) for at, array in enumerate(arrays)]
    y = function(*inputs)
    gradients = vjp([y], [builder.input("g", y.shape, y.dtype)], inputs)
    graph = builder.finish({"y": y, **{f"d{at}": d for at, d in enumerate(gradients) if d is not None}})
    verify(graph)
    return graph


def assert_gradients(ours, theirs, *arrays):
    arrays = [np.asarray(array) for array in arrays]
    graph = backward_graph(ours, arrays)
    tensors = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    expected = theirs(*tensors)
    g = normal(*expected.shape, seed=1)
    expected.backward(torch.tensor(g))
    found = interpret(graph, {"g": g, **{f"x{at}": array for at, array in enumerate(arrays)}})
    np.testing.assert_allclose(found["y"], expected.detach(), rtol=1e-9, atol=1e-11)
    for at, tensor in enumerate(tensors):
        assert (f"d{at}" in found) == (tensor.grad is not None)
        if tensor.grad is not None:
            assert found[f"d{at}"].shape == tensor.shape
            np.testing.assert_allclose(found[f"d{at}"], tensor.grad, rtol=1e-9, atol=1e-11)
    return graph
