"""Inputs and outputs of `torch.compile` that are views of each other, or that change after the call."""

import pytest
import torch
import torch.nn.functional as F

import dojoc
from dojoc.capture import capture
from dojort.errors import ModelError
from tests.frontend.torch.support import assert_close

pytestmark = pytest.mark.usefixtures("interpreted")


def check(function, scenario=lambda function: function(numbers())):
    """`scenario` calls the function and gives tensors, which must be the same whether it is compiled or not."""
    assert_close(list(scenario(torch.compile(function, backend="dojoc"))), list(scenario(function)))


def numbers():
    return torch.arange(-5.0, 7.0).view(3, 4)


def with_gradient(function):
    y = function(x := numbers().requires_grad_())
    return y, *torch.autograd.grad((y * numbers()).sum(), x)


def test_outputs_share_memory_and_are_computed_once():
    def scenario(function):
        whole, row, left, right = function(numbers())
        row += 10
        left *= 3
        return whole, row, left, right

    with capture() as programs:
        check(lambda x: ((y := x * 2), y[1], (z := x + 1)[:, :3], z[:, 1:]), scenario)
    assert len(programs[0].graph.outputs) == 3


@pytest.mark.parametrize("start", [torch.zeros_like, lambda x: x * 2])
def test_a_write_after_a_graph_break_brings_its_gradient_to_the_base(start):
    def function(x):
        y = start(x)
        part = y[:, 1:3]
        torch._dynamo.graph_break()
        part += x[:, :2].square()
        return y

    check(function, with_gradient)


def test_the_caller_may_change_outputs_and_inputs_before_the_backward_pass():
    def scenario(function):
        weight = numbers().requires_grad_()
        y = function(x := weight * 1)
        y += 1
        x *= 5
        return y, *torch.autograd.grad(y.square().sum(), weight)

    check(lambda x: (x + 1).sin().cos() * 2, scenario)


def test_dropout_that_is_off_returns_its_argument():
    check(lambda x: ((y := x + 1), F.dropout(y, 0.5, training=False).relu_()))


def test_inputs_may_overlap_differently_in_each_call():
    def scenario(function):
        memory = numbers().view(-1)
        pairs = [(memory[:4], memory[4:8]), (memory[2:6], memory[3:7]), (memory[5:9], memory[3:7].detach())]
        return *(function(a, b) for a, b in pairs), memory

    check(lambda a, b: a.mul_(2) + b, scenario)


@pytest.mark.parametrize("function", [lambda x: x.as_strided((2, 2), (3, 1), 4) + 1, lambda x: x.add_(1)[1:]])
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_may_start_elsewhere_in_each_call(function, dynamic):
    memories = [numbers().view(-1) for _ in range(2)]
    ours = torch.compile(function, backend="dojoc", dynamic=dynamic)
    for start in (3, 1, 2, 3):
        assert_close([ours(memories[0][start : start + 8])], [function(memories[1][start : start + 8])])
    assert_close(memories[:1], memories[1:])


def test_slices_of_a_data_set_share_one_program():
    with capture() as programs:
        check(lambda x: x.mul_(2).sum(), lambda function: [function(row) for row in numbers()])
    assert len(programs) == 1


def test_a_write_through_windows_or_addresses_keeps_the_other_elements():
    def function(x):
        y = (x * 2).t()
        y.cumsum_(1).unfold(0, 1, 3).neg_()
        y[1:].as_strided((2,), (5,)).add_(100)
        return [y]

    check(function)


def test_an_input_with_gaps_is_written_by_address():
    def scenario(function):
        memory = numbers()
        return function(memory[1:, 1:]), function(memory[:2, :3]), memory

    check(lambda x: x.mul_(2).unfold(1, 1, 2).add_(1) * 1, scenario)


def test_a_broadcast_input_may_be_filled():
    check(lambda x: x.fill_(3) + 1, lambda function: (function((memory := numbers())[1].expand(2, 4)), memory))


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.expand(2, 3, 4),
        lambda y: y[:1].expand(5, 4)[1:],
        lambda y: torch.broadcast_tensors(y[1], y)[0],
        lambda y: y.unsafe_split(2, 1)[1],
        lambda y: torch.unsafe_chunk(y, 2)[0],
    ],
)
def test_a_write_through_a_view_that_tracing_mistakes(view):
    def function(x):
        view(y := x * 2).zero_()
        view(x).fill_(3)
        view(y)[1] = 0.1
        return y + 1, x

    check(function)


@pytest.mark.parametrize(
    "index",
    [
        (1, [0, 2]),
        (1, numbers() < 0),
        (1, slice(1, None), numbers()[1] < 1),
        (1, None, ..., torch.tensor([1, 3])),
        (1, True, 2),
    ],
)
def test_picking_from_one_copy_of_a_broadcast_writes_in_one_graph(index):
    def function(x):
        (y := x * 2).expand(2, 3, 4)[index] = 0.1
        return y + 1, x

    with capture() as programs:
        check(function)
    assert len(programs) == 1


@pytest.mark.parametrize(
    ("view", "scenario"),
    [
        (lambda y: y.chunk(2)[1], lambda function: [function(numbers())]),
        (lambda y: y.as_strided((2,), (3,)), with_gradient),
        (lambda y: y.unfold(0, 2, 3), with_gradient),
    ],
)
def test_a_write_into_a_reshape_that_copied(view, scenario):
    def function(x):
        view(y := x.t().reshape(-1)).mul_(3)
        return y.view(3, 4)

    check(function, scenario)


@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[1:, ::2]])
def test_a_write_through_dropout_that_is_off_reaches_its_argument(view):
    def function(x):
        same = F.dropout(view(y := x * 2), 0.5, False)
        return y, same.add_(1).t()

    check(function)


def test_a_copy_after_dropout_that_is_off_stays_a_copy():
    def function(x):
        flat = F.dropout((y := x * 2)[:, :2], 0.5, False).reshape(-1)
        flat.chunk(2)[1].add_(1)
        return y, flat

    check(function)


@pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded tensors")
@pytest.mark.parametrize("index", [[1], ([1], 2), (torch.tensor([1]), ..., [3])])
def test_a_write_into_a_later_copy_of_a_broadcast_reaches_them_all(index):
    class Writing(torch.nn.Module):
        def forward(self, x):
            (y := x * 2).expand(2, 3, 4)[index] = 0.1
            return y + 1

    check(Writing().forward)
    (whole,) = dojoc.compile(Writing(), (numbers(),)).run({"x": numbers().numpy()}).values()
    assert whole == pytest.approx(Writing()(numbers()).numpy())


def test_one_of_several_views_of_a_written_input_stays_a_view():
    def scenario(function):
        function(x := numbers().requires_grad_() * 1).detach().zero_()
        return (x,)

    check(lambda x: x.add_(5).unbind()[2], scenario)


def test_what_a_view_reaches_beyond_its_source_gets_no_gradient():
    check(lambda x: (x * 2).view(-1)[3:4].mul_(2).as_strided((3, 4), (1, 1)) * 1, with_gradient)


def test_a_view_stays_with_its_own_input_when_they_no_longer_overlap():
    def scenario(function):
        x = numbers()
        return *function(x, x[1:]), *function(numbers(), numbers()[1:] * 3)

    check(lambda x, y: (x.relu_() * 1, y.chunk(2)[1] + y.expand(2, 2, 4)), scenario)


def test_a_view_whose_gradient_tracing_would_lose_is_refused():
    def function(x):
        y = x * 2
        return y.detach().add_(y * 1)[0], y

    with pytest.raises(Exception, match="view of a detached tensor"):
        torch.compile(function, backend="dojoc")(numbers().requires_grad_())


def test_a_write_through_a_transpose_keeps_the_strides():
    def function(x):
        y, z = (x * 2).t(), x + 1
        y.masked_fill_(y > 0, 1)
        z.t().cumsum_(0)
        torch._dynamo.graph_break()
        return y.contiguous().add_(1), y, z.view(-1)

    check(function)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.int64])
def test_inputs_of_two_types_may_share_memory(dtype):
    check(
        lambda x, bits: [bits.bitwise_and_(-2) * 1, x * 1], lambda function: function(x := numbers() / 7, x.view(dtype))
    )


def test_inputs_with_their_own_storages_over_one_array_are_refused():
    array = numbers().numpy()
    with pytest.raises(ModelError, match="overlaps another"):
        torch.compile(lambda a, b: a.add_(1) + b, backend="dojoc")(torch.from_numpy(array), torch.from_numpy(array[0]))


@pytest.mark.parametrize("budget", [0.0, 0.1])
@pytest.mark.parametrize("dynamic", [False, True])
def test_random_numbers_are_saved_under_any_memory_budget(budget, dynamic):
    x = torch.ones(16, 16, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = torch.compile(lambda x: F.dropout(x, 0.5) * torch.rand_like(x), backend="dojoc", dynamic=dynamic)(x)
        assert_close(torch.autograd.grad(y.sum(), x), [y])


@pytest.mark.parametrize(
    "transform",
    [torch.func.jacrev, torch.func.jacfwd, torch.vmap, lambda f: torch.vmap(torch.func.grad(lambda x: f(x).sum()))],
)
def test_function_transforms_pass_through_batched_products(transform):
    weight = numbers()[:, :2] / 9
    transformed = transform(lambda x: F.linear(x @ x.mT @ x, weight).tanh())
    check(lambda x: [transformed(x)], lambda function: function(numbers().view(2, 1, 3, 2) / 9))
