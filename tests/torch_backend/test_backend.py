import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from dojoc.capture import capture
from dojoc.torch_backend import HostFallbackWarning
from dojort.dtypes import DType
from dojort.errors import DojocError, OptionError
from tests.frontend.torch.architectures import build
from tests.frontend.torch.support import Function, arguments, assert_close, check_compile, gradients

pytestmark = pytest.mark.usefixtures("interpreted")


def compiled(function, **settings):
    return torch.compile(function, backend="dojoc", **settings)


def test_programs_are_cached_by_shape_and_captured_once():
    module = nn.Sequential(nn.Linear(4, 3), Function(lambda x: x.flatten(0, 1) / x.shape[0]))
    with capture() as programs:
        for batch in (2, 3, 5, 3, 5):
            check_compile(module, arguments([(batch, 2, 4)]))
    assert len(programs) == 6
    with capture() as again:
        check_compile(module, arguments([(5, 2, 4)]))
    assert all(a is b for a, b in zip(again, programs[4:], strict=True))
    assert len(programs) == 6


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4)])
def test_weights_are_marked_and_layers_named_in_both_directions(shape):
    with capture() as programs:
        check_compile(nn.Sequential(nn.Tanh(), nn.Linear(4, 3, bias=False)), arguments([shape]))
    for program in programs:
        assert [value.size for value in program.graph.weight_inputs] == [12]
        products = [op for op in program.graph.ops if op.has_dot]
        assert {(op.label, len(op.sizes)) for op in products} == {("1", len(shape) + 1)}


def test_training_follows_eager_with_running_statistics_and_a_frozen_layer():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(2, 3, 3).requires_grad_(False), nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3))
    theirs, batches = copy.deepcopy(ours), torch.randn(3, 4, 2, 5, 5)
    for module, call in ((ours, compiled(ours)), (theirs, theirs)):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for x in batches:
            optimizer.zero_grad()
            call(x).relu().mean().backward()
            optimizer.step()
    assert ours[0].weight.grad is None
    assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()))


def test_outputs_have_eager_strides_across_a_graph_break():
    def function(x):
        y, wide = (x * 2).t(), (x[0] + 1).expand(5, 4)
        torch._dynamo.graph_break()
        return y.t().view(-1), wide + 1, y[1:], x[1]

    with capture() as programs:
        check_compile(Function(function), arguments([(3, 4)]))
    assert len(programs) == 3  # The backward pass of the second half is nothing but views.


def test_an_input_is_mutated_and_a_copy_is_not_an_alias():
    x = torch.ones(3)
    before, empty = compiled(lambda x: (x.clone(), x.add_(1)[:0] * 2))(x)
    assert (x.tolist(), before.tolist(), empty.shape) == ([2] * 3, [1] * 3, (0,))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_repeats_with_the_seed_and_keeps_its_mask_for_backward(checkpointed):
    def drop(x):
        return F.dropout(x, 0.5) * x.detach()

    function = compiled((lambda x: checkpoint(drop, x, use_reentrant=False)) if checkpointed else drop)
    x = torch.ones(1000, requires_grad=True)
    torch.manual_seed(1)
    first, second = function(x), function(x)
    torch.manual_seed(1)
    assert torch.equal(function(x), first) and not torch.equal(first, second)
    assert 400 < first.count_nonzero() < 600
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_changing_floats_and_integers():
    function, x = compiled(lambda x, scale, count: F.leaky_relu(x * scale, scale)[:count] + count), torch.randn(9)
    for scale, count in ((0.5, 2), (0.25, 3), (0.125, 4)):
        assert_close([function(x, scale, count)], [F.leaky_relu(x * scale, scale)[:count] + count])


def test_a_changing_factor_needs_no_new_program():
    function = compiled(lambda x, scale: x * scale)
    with capture() as programs:
        assert [function(torch.ones(2), scale)[0].item() for scale in (0.5, 1.5, 2.5, 3.5)] == [0.5, 1.5, 2.5, 3.5]
    assert len(programs) == 2


def test_autocast():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), Function(lambda x: x @ x.mT))
    x, results = torch.randn(2, 3, 8), []
    with capture() as programs:
        for call in (compiled(module), module):
            with torch.autocast("cpu"):
                y = call(x)
            assert y.dtype == torch.bfloat16
            results.append([z.float() / 8 for z in (y, *gradients([y], list(module.parameters())))])
    assert {op.result.dtype for program in programs for op in program.graph.ops if op.has_dot} == {DType.BF16}
    assert_close(*results, tolerance=0.05)


def test_a_custom_backward_is_compiled():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    check_compile(Function(lambda x: Reverse.apply(x)), arguments([(3,)]), fullgraph=True)


def test_unsupported_operators_are_named():
    with pytest.raises(DojocError, match=r"(?s)aten.lgamma.*aten.i0.*host_fallback"):
        compiled(lambda x: x.lgamma() + x.i0())(torch.ones(3))


def test_host_fallback_runs_only_the_unsupported_operators_and_says_so():
    module = Function(lambda x: (x.exp().lgamma() * x).cummax(0)[0].sin())
    with capture() as programs, pytest.warns(HostFallbackWarning) as warned:
        for length in (3, 4, 5):
            check_compile(module, arguments([(length, 2)]), options={"host_fallback": True})
    assert str(warned[0].message).endswith(": aten.lgamma, aten.cummax")
    assert str(warned[1].message).endswith("aten.digamma")
    assert len(programs) == 3 * (3 + 3)


def test_shapes_that_depend_on_values_are_refused_or_hosted():
    def function(x):
        return (x * 2)[x > 0].sum() + 1

    x = torch.tensor([1.0, -1.0, 2.0])
    with pytest.raises(DojocError, match=r"aten\.index.*contents"):
        compiled(function, fullgraph=True)(x)
    with pytest.warns(HostFallbackWarning, match="aten.index"):
        hosted = compiled(function, fullgraph=True, options={"host_fallback": True})
        assert [hosted(x), hosted(-x)] == [7, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"targt": "dojo-d1"}}, "targt"),
        ({"options": {"train": "sgd"}}, "applies to dojoc.compile"),
        ({"options": {"lr": 1.0}}, "applies to dojoc.compile"),
        ({"options": {"weights": False}}, "applies to dojoc.compile"),
        ({"options": {"host_fallback": "no"}}, "True or False"),
        ({"mode": "max-autotune"}, "no modes"),
    ],
)
def test_bad_options_are_refused(settings, message):
    with pytest.raises(OptionError, match=message):
        compiled(torch.sin, **settings)(torch.ones(1))


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_recurrent_layers_are_compiled(name):
    with capture() as programs:
        check_compile(*build(name))
    assert len(programs) == 2


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_the_fused_encoder_layer_of_inference(norm_first, activation):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation=activation, batch_first=True, norm_first=norm_first).eval()
    x, padding, causal = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool(), torch.ones(3, 3).triu(1) > 0
    with torch.no_grad():
        check_compile(Function(lambda x: [layer(x), layer(x, causal), layer(x, None, padding)]), (x,), fullgraph=True)


def test_a_compiled_optimizer_step():
    ours, theirs = (nn.Parameter(torch.ones(3)) for _ in range(2))
    ours.grad = theirs.grad = torch.tensor([1.0, -2.0, 0.0])
    with capture() as programs:
        compiled(torch.optim.AdamW([ours], 0.1).step)()
    torch.optim.AdamW([theirs], 0.1).step()
    assert programs
    assert_close([ours], [theirs])
