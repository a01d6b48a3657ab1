"""Compares imported graphs with eager PyTorch."""

import numpy as np
import torch
from torch.utils import _pytree as pytree

from dojoc.frontend.torch import import_torch
from dojoc.frontend.torch.tensors import to_numpy
from dojoc.ir.autodiff import vjp
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.interpret import interpret


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def arguments(specs):
    torch.manual_seed(0)
    tensors = [torch.randn(spec) if isinstance(spec, tuple) else spec.clone() for spec in specs]
    return tuple(x.requires_grad_(x.is_floating_point()) for x in tensors)


def tensors_in(result):
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def cotangent(x):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(x.numel())).to(x.dtype)


def gradients(outputs, wrt):
    """Of the outputs against fixed random cotangents, with zeros where no gradient arrives."""
    outputs = [y for y in outputs if y.requires_grad]
    if not outputs:
        return [torch.zeros_like(x) for x in wrt]
    return torch.autograd.grad(outputs, wrt, [cotangent(y) for y in outputs], materialize_grads=True)


def assert_close(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected)
    for at, (got, wanted) in enumerate(zip(actual, expected)):
        got = to_numpy(got) if isinstance(got, torch.Tensor) else got
        np.testing.assert_allclose(got, to_numpy(wanted), tolerance, tolerance, err_msg=f"result {at}", strict=True)


def check_import(module, inputs, tolerance=1e-4):
    """The graph's outputs, and the IR's own gradients by its inputs and parameters, must be eager's."""
    graph = import_torch(module, inputs, for_training=True)
    fed = list(zip(graph.inputs, tensors_in(inputs), strict=True))
    wrt = [*fed, *((graph.state_dict[name], x) for name, x in module.named_parameters())]
    wrt = [(value, x) for value, x in wrt if x.requires_grad]
    builder = Builder.resume(graph)
    outputs = [Tensor(builder, value) for value in graph.outputs.values()]
    floats = [y for y in outputs if y.dtype.is_float]
    cotangents = [builder.constant(to_numpy(cotangent(torch.empty(y.shape))), y.dtype) for y in floats]
    found = vjp(floats, cotangents, [Tensor(builder, value) for value, _ in wrt])
    found = [g or builder.constant(np.zeros(value.shape), value.dtype) for g, (value, _) in zip(found, wrt)]
    whole = builder.finish({str(at): x for at, x in enumerate([*outputs, *found])})
    actual = list(interpret(whole, {value.name: to_numpy(x) for value, x in fed}).values())
    expected = tensors_in(module(*inputs))
    assert_close(actual, [*expected, *gradients(expected, [x for _, x in wrt])], tolerance)


def check_compile(module, inputs, tolerance=1e-4, **settings):
    """`torch.compile` must give eager's outputs and gradients."""
    wrt = [x for x in (*tensors_in(inputs), *module.parameters()) if x.requires_grad]
    actual = tensors_in(torch.compile(module, backend="dojoc", **settings)(*inputs))
    expected = tensors_in(module(*inputs))
    assert_close([*actual, *gradients(actual, wrt)], [*expected, *gradients(expected, wrt)], tolerance)
