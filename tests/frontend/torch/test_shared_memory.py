"""Whole models whose tensors are views of each other."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dojoc
from dojoc.frontend.torch import import_torch
from dojoc.frontend.torch.eager import Eager
from dojoc.frontend.torch.tensors import to_numpy
from dojoc.ir.interpret import interpret
from dojort.errors import ModelError
from tests.frontend.torch.support import Function, assert_close, check_import
from tests.machines import small

X = torch.arange(-5.0, 7.0).view(3, 4)


class Holding(nn.Module):
    def __init__(self, function, **tensors):
        super().__init__()
        self.function = function
        for name, tensor in tensors.items():
            setattr(self, name, tensor)

    def forward(self, x):
        return self.function(self, x)


def check_runs(module, x=X, source=None):
    """Three runs give eager's outputs, and leave its buffers."""
    graph, state = import_torch(source or module, (x,)), {}
    for _ in range(3):
        found = interpret(graph, {"x": to_numpy(x)}, state)
        assert_close([found["output"]], [module(x)])
    changed = {key: state[value.name] for key, value in graph.state_dict.items() if value.name in state}
    assert_close(list(changed.values()), [module.state_dict()[key] for key in changed])
    return graph


VIEWS = {
    "dropout": lambda y: F.dropout(y, 0.3, training=False),
    "dropout of nothing": lambda y: F.dropout(y, 0.0),
    "alpha dropout": lambda y: F.alpha_dropout(y, 0.3),
    "einsum": lambda y: torch.einsum("ij->ji", y)[1],
    "einsum's diagonal": lambda y: torch.einsum("ii->i", y[:, 1:]),
    "sum_to_size": lambda y: y.sum_to_size(3, 4),
    "meshgrid": lambda y: torch.meshgrid(y[0], y[1], indexing="ij")[1][2],
    "unfold": lambda y: y.unfold(1, 1, 3),
    "as_strided": lambda y: y[1].as_strided((2, 2), (5, 2), 1),
    "interleaved": lambda y: y.as_strided((3, 2), (2, 3)),
    "complex": lambda y: torch.view_as_complex(y.view(3, 2, 2)).conj().imag,
    "a copy": lambda y: y.t().reshape(-1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_reaches_the_base_and_its_gradient(view):
    def function(x):
        y = x * 2
        earlier = y[1:]
        view(y).mul_(3).add_(x[0, 1])
        return y, earlier

    check_import(Function(function), (X.clone().requires_grad_(),))


@pytest.mark.parametrize("region", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_a_write_within_a_region_is_seen_outside(region):
    def forward(self, x):
        row = self.total[0]
        with region():
            F.dropout(self.total, training=False).add_(x)
        return row * 1

    check_runs(Holding(forward, total=nn.Buffer(torch.ones(3, 4))))


def test_what_is_stored_without_gradients_has_none():
    def forward(self, x):
        y, kept = x * self.weight, torch.zeros(3, 4)
        with torch.no_grad():
            kept[1:] = y[1:]
        return kept * y

    check_import(Holding(forward, weight=nn.Parameter(X.clone())), (X,))


@pytest.mark.parametrize(
    "parts",
    [
        lambda base: (base, base[1]),
        lambda base: (base[:, 1], base.t()),
        lambda base: (base[:2], base[1:]),
        lambda base: (base[:, ::2], base[:, 1::2]),
        lambda base: (base[0], base[0].expand(2, 4)),
        lambda base: (base, base.view(torch.int16)[:, 1::2]),
        lambda base: (base, torch.from_numpy(base.numpy()[1])),
    ],
)
@pytest.mark.parametrize("exported", [False, True])
def test_buffers_in_the_same_memory_change_together(parts, exported):
    first, second = parts(X.clone())
    module = Holding(lambda self, x: self.first.add_(x.sum()).sum() + self.second * 1.0)
    module.register_buffer("first", first)
    module.register_buffer("second", second)
    graph = check_runs(module, source=torch.export.export(module, (X,)) if exported else None)
    assert list(graph.state_dict) == ["first", "second"]


def test_a_plain_attribute_follows_the_buffer_that_it_views():
    module = Holding(lambda self, x: self.cache.add_(x)[0] * self.last, cache=nn.Buffer(X.clone()))
    module.last = module.cache[-1]
    assert len(check_runs(module).state) == 1
    reference = Eager(module, (X,))
    assert_close([reference.outputs({"x": X.numpy()})["output"]], [module(X)])


@pytest.mark.parametrize("place", ["outermost", "inner", "exported"])
def test_a_buffer_that_is_replaced_leaves_its_old_tensor_alone(place):
    def forward(self, x):
        old, self.last = self.last, self.last + x
        return old[1:]

    module = Holding(forward, last=nn.Buffer(X.clone()))
    module = Holding(lambda self, x: self.inner(x), inner=module) if place == "inner" else module
    check_runs(module, source=torch.export.export(module, (X,)) if place == "exported" else None)


@pytest.mark.parametrize(
    ("new", "message"),
    [(lambda self: self.first.repeat(2, 1), "another shape"), (lambda self: self.first.add_(1), "share memory")],
)
def test_a_replacement_that_a_write_cannot_stand_for_is_refused(new, message):
    buffers = {"first": nn.Buffer(X.clone()), "second": nn.Buffer(X.clone())}
    with pytest.raises(ModelError, match=message):
        import_torch(Holding(lambda self, x: setattr(self, "second", new(self)) or x, **buffers), (X,))


def test_buffers_may_be_swapped():
    def forward(self, x):
        self.front, self.back = self.back.add_(x), self.front
        return self.front - self.back * 2

    check_runs(Holding(forward, front=nn.Buffer(X.clone()), back=nn.Buffer(X * 3)))


def test_a_program_that_is_functional_already_keeps_its_writes():
    module = Holding(lambda self, x: self.total.add_(x) * 2, total=nn.Buffer(X.clone()))
    check_runs(module, source=torch.export.export(module, (X,)).run_decompositions({}))


@pytest.mark.parametrize("view", [lambda w: w.detach().t(), lambda w: w.detach()])
def test_a_view_of_a_trained_weight_follows_it(view):
    module = Holding(lambda self, x: (x @ self.weight @ self.view).square().mean(), weight=nn.Parameter(X.t() @ X / 99))
    module.view = view(module.weight)
    step = dojoc.compile(module, (X / 9,), train="sgd", lr=0.5, overrides=small(1, 1))
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := module(X / 9)).backward()
        optimizer.step()
        assert_close([step.run({"x": X.numpy() / 9})["loss"]], [loss])


@pytest.mark.parametrize("view", [torch.t, torch.detach, lambda w: w[1:]])
def test_parameters_in_the_same_memory_are_not_trained_apart(view):
    module = Holding(lambda self, x: self.first.sum() * self.second.sum() * x, first=nn.Parameter(X.clone()))
    module.second = nn.Parameter(view(module.first))
    check_runs(module)
    with pytest.raises(ModelError, match="second and first are different tensors in the same memory"):
        import_torch(module, (X,), for_training=True)


def test_parameters_side_by_side_in_one_storage_are_trained():
    flat = X.clone()
    parts = {"even": nn.Parameter(flat[:, ::2]), "odd": nn.Parameter(flat[:, 1::2])}
    check_import(Holding(lambda self, x: self.even * self.odd * x[:, :2], **parts), (X,))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.scale = nn.Linear(4, 4, bias=False), nn.Parameter(torch.ones(()))

    def forward(self, x, cache):
        cache[2:5] = self.keys(x).detach()
        return (x * self.scale).square().mean()


@pytest.mark.parametrize("train", [None, "sgd"])
def test_a_written_input_is_costed_and_handed_back(train):
    module, cache = Attending(), torch.ones(6, 4)
    program = dojoc.compile(module, (X, cache), train=train, overrides=small(2, 1))
    feeds = {"x": X.numpy(), "cache": np.ones((6, 4), np.float32)}
    found = program.run(feeds)
    assert list(found) == ["loss" if train else "output", "cache_updated"]
    assert program.summary()["flops"] >= 2 * 3 * 4 * 4
    assert cache.min() == feeds["cache"].min() == 1
    assert_close(list(found.values()), [module(X, cache), cache])
    assert_close([Eager(module, (X, cache)).outputs(feeds)["cache_updated"]], [cache])


def test_a_model_may_do_nothing_but_write_into_an_input():
    graph = import_torch(Function(lambda x: x.t_()[1].zero_() is None or None), (X,))
    assert_close([interpret(graph, {"args_0": X.numpy()})["args_0_updated"]], [X * torch.tensor([1, 0, 1, 1])])


def test_the_strides_of_an_example_decide_what_is_a_copy():
    def function(x):
        return x.contiguous().add_(1) + x.as_strided((2,), (4,), 2).sum()

    graph = import_torch(Function(function), (X[:, 1:],))
    assert_close(list(interpret(graph, {"args_0": X[:, 1:].numpy()}).values()), [function(X[:, 1:])])


def test_inputs_in_the_same_memory_may_be_read_but_not_written():
    import_torch(Function(lambda a, b: a + b), (X, X[0]))
    with pytest.raises(ModelError, match="writes into args_1, and in the example the input args_0 shares memory"):
        import_torch(Function(lambda a, b: b.add_(1) + a), (X, X[0]))


def test_a_write_at_places_that_depend_on_values_is_refused():
    def function(x):
        y = x * 1
        y[y > 0] += 1
        return y

    with pytest.raises(ModelError, match="contents of a tensor"):
        import_torch(Function(function), (X,))


def test_bits_are_read_as_any_other_type():
    types = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    types += [torch.bfloat16, torch.float16, torch.float32, torch.float64]
    noise = torch.randint(256, (2, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)) & 0b10111111
    inputs = tuple(noise.view(dtype) for dtype in types)
    module = Function(lambda *inputs: [x.view(dtype) for x in inputs for dtype in types])
    graph = import_torch(module, inputs)
    found = interpret(graph, {value.name: to_numpy(x) for value, x in zip(graph.inputs, inputs)})
    assert [(y.dtype, y.shape, y.tobytes()) for y in found.values()] == [
        (y.dtype, y.shape, y.tobytes()) for y in map(to_numpy, module(*inputs))
    ]


@pytest.mark.parametrize("precision", [None, "fp32", "bf16"])
def test_bits_are_written_through_another_type(precision):
    def function(x):
        y = x * 2
        y.view(torch.uint8)[:, 3::4] ^= 128
        return y, x.half().view(torch.int16), x.double().view(torch.int32).view(torch.float64).float()

    found = dojoc.compile(Function(function), (X,), precision=precision, overrides=small(2, 2)).run(
        {"args_0": X.numpy()}
    )
    assert_close(list(found.values()), function(X), 0)
