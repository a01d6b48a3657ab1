import copy
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dojoc.frontend.torch import import_torch
from dojoc.frontend.torch.eager import Eager
from dojoc.frontend.torch.tensors import to_numpy
from dojoc.ir.autodiff import vjp
from dojoc.ir.builder import Builder, Tensor
from dojoc.ir.interpret import interpret
from dojort.dtypes import DType
from dojort.errors import InputError, ModelError
from tests.frontend.torch.support import Function, assert_close, check_import

X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
Pair = namedtuple("Pair", "low high")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(1, 1)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("scale", torch.full((3,), 2.0), persistent=False)

    def forward(self, X):
        return self.norm(self.second(self.first(X))) * self.scale


class Nested(nn.Module):
    def forward(self, Images, batch, flag, *rest):
        return {"sum": Images[0] + Images[1] * flag, "none": None, "more": [batch["mask"] * 2, rest[0] + 1]}


def test_nested_inputs_and_outputs_have_the_same_names_in_the_graph_and_in_eager():
    inputs = ([X, X], {"mask": X}, 3, X)
    for model in (Nested(), torch.export.export(Nested(), ([X, X * 1], {"mask": X * 1}, 3, X * 1))):
        graph = import_torch(model, inputs)
        assert [value.name for value in graph.inputs] == ["Images_0", "Images_1", "batch_mask", "rest_0"]
        feeds = {value.name: to_numpy(X) + at for at, value in enumerate(graph.inputs)}
        found, eager = interpret(graph, feeds), Eager(model, inputs).outputs(feeds)
        assert list(found) == list(eager) == ["sum", "more_0", "more_1"]
        np.testing.assert_allclose(list(found.values()), list(eager.values()), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: x, ["output"]),
        (lambda x: (None, -x), ["output"]),
        (lambda x: (-x, None, (x + 1, object())), ["output_0", "output_1"]),
        (lambda x: Pair(x - 1, x + 1), ["low", "high"]),
    ],
)
def test_output_names(function, names):
    assert list(import_torch(Function(function), (X,)).outputs) == names


@pytest.mark.parametrize("exported", [False, True])
def test_state_dict_covers_tied_unused_and_updated_tensors(exported):
    module = Tied()
    graph = import_torch(torch.export.export(module, (X,)) if exported else module, (X,))
    assert list(graph.state_dict) == list(module.state_dict())
    assert graph.state_dict["first.weight"] == graph.state_dict["second.weight"]
    frozen = {constant.value.name for constant in graph.constants if not constant.trainable}
    assert frozen == {"first.bias", "scale"}
    assert {"first", "second", "norm"} <= {op.label for op in graph.ops}
    state, eager = {}, copy.deepcopy(module)
    for step in range(2):
        assert_close([interpret(graph, {"X": to_numpy(X + step)}, state)["output"]], [eager(X + step)])
    assert_close([state[f"norm.{name}"] for name, _ in eager.norm.named_buffers()], list(eager.norm.buffers()))
    assert module.norm.num_batches_tracked == 0


def test_eval_mode_updates_nothing():
    module = Tied().eval()
    assert not import_torch(module, (X,)).state
    check_import(module, (X,))


def test_instance_norm_updates_its_running_statistics():
    module, state = nn.InstanceNorm1d(4, track_running_stats=True), {}
    interpret(import_torch(module, (X,)), {"input": to_numpy(X)}, state)
    module(X)
    assert_close([state["running_mean"], state["running_var"]], [module.running_mean, module.running_var])


def test_running_eagerly_leaves_the_buffers_alone():
    module = Tied()
    Eager(module, (X,)).outputs({"X": to_numpy(X)})
    assert module.norm.num_batches_tracked == 0
    with pytest.raises(InputError, match="'X'"):
        Eager(module, (X,)).outputs({})


def test_a_meta_model_imports_but_cannot_be_read():
    with torch.device("meta"):
        graph = import_torch(Tied(), (X,))
    assert graph.flops == 2 * 2 * 4 * 3 * 3
    with pytest.raises(ModelError, match=r"first\.weight is on the meta device"):
        graph.constants[0].read()


def test_bfloat16_and_autocast_keep_their_types():
    def mixed(x, half):
        with torch.autocast("cpu"):
            return x @ x.T, half.softmax(0) * 0.1

    inputs = (X, X.bfloat16())
    graph = import_torch(Function(mixed), inputs)
    assert {value.dtype for value in graph.outputs.values()} == {DType.BF16}
    found = interpret(graph, {f"args_{at}": to_numpy(x) for at, x in enumerate(inputs)}).values()
    assert_close([y.astype(np.float32) for y in found], [y.float() for y in mixed(*inputs)], 1e-2)


def test_random_numbers_have_their_distributions_and_change_each_step():
    def draw(x):
        return {
            "dropped": nn.functional.dropout(x, 0.25),
            "again": nn.functional.dropout(x, 0.25),
            "uniform": torch.empty_like(x).uniform_(1, 3),
            "normal": torch.randn_like(x) * 2,
            "coin": torch.bernoulli(x * 0.3),
            "die": torch.randint(1, 7, x.shape),
            "wait": torch.empty_like(x).exponential_(2),
            "leaky": nn.functional.rrelu(-x, training=True),
            "order": torch.randperm(9),
        }

    x, state = torch.ones(200, 200), {}
    graph = import_torch(Function(draw), (x,))
    first, second = (interpret(graph, {"args_0": to_numpy(x)}, state) for _ in range(2))
    assert sorted(first["order"]) == list(range(9))
    assert (first["dropped"] != first["again"]).any()
    for name, sample in draw(x).items():
        assert (first[name] != second[name]).any(), name
        moments = [sample.double().mean(), sample.double().std(correction=0)]
        np.testing.assert_allclose([first[name].mean(), first[name].std()], moments, atol=0.08, err_msg=name)


@pytest.fixture(scope="module")
def dynamic():
    function = Function(lambda x: x.reshape(x.shape[0] * 3) / x.shape[0])
    return torch.export.export(function, (X,), dynamic_shapes=(({0: torch.export.Dim("batch", max=64)},),))


def test_dynamic_shapes_follow_the_examples_or_the_options(dynamic):
    symbol = str(next(iter(dynamic.range_constraints)))
    choices = [{}, {"example_inputs": (torch.ones(5, 3),)}, {"dims": {symbol: 6}}, {"shapes": {"args_0": (7, 3)}}]
    choices.append({"dims": {"batch": 8}})
    for batch, choice in enumerate(choices, 4):
        found = interpret(import_torch(dynamic, **choice), {"args_0": np.ones((batch, 3))})
        assert_close([found["output"]], [torch.full((batch * 3,), 1 / batch)])


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"dims": {"width": 2}}, "no dimension named 'width'"),
        ({"shapes": {"y": (2, 3)}}, "no input named 'y'"),
        ({"shapes": {"args_0": (2, 4)}}, "exported for args_0"),
        ({"shapes": {"args_0": (99, 3)}}, "<= 64"),
        ({"example_inputs": (X, X)}, "takes 1 input"),
    ],
)
def test_shapes_that_the_export_does_not_allow_are_refused(dynamic, choice, message):
    with pytest.raises(ModelError, match=message):
        import_torch(dynamic, **choice)


def test_a_module_is_traced_again_for_other_shapes():
    assert import_torch(nn.Linear(3, 2), (X,), shapes={"input": (9, 3)}).outputs["output"].shape == (9, 2)


def test_every_unsupported_operator_is_listed_with_its_place():
    module = nn.Sequential(Function(torch.lgamma), nn.ReLU(), Function(lambda x: x.nonzero().sum() + x.i0()))
    with pytest.raises(ModelError, match=r"(?s)aten.lgamma.*at 0\).*aten.nonzero.*contents.*at 2\).*aten.i0"):
        import_torch(module, (X,))


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (Function(lambda x: x if x.sum() > 0 else -x), (X,), r"Function.*data-dependent.*\n.*importer.py.*x.sum"),
        (nn.Linear(5, 2), (X,), "cannot trace Linear"),
        (nn.Linear(3, 2), (X, X), "does not take 2 input"),
        (nn.Linear(3, 2), None, "needs a tuple of example inputs"),
        (Function(lambda x: None), (X,), "returns no tensor"),
    ],
)
def test_models_that_cannot_be_exported_are_refused(model, inputs, message, capsys):
    with pytest.raises(ModelError, match=message):
        import_torch(model, inputs)
    assert "def forward" not in capsys.readouterr().err


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True), 1)


@pytest.mark.parametrize("diagonal", [1, 2])
def test_a_transformers_mask_needs_no_word_on_whether_it_is_causal(diagonal):
    check_import(encoder(), (torch.randn(2, 3, 4), torch.full((3, 3), -torch.inf).triu(diagonal)))


def test_the_reference_computes_an_encoders_padded_positions():
    module, inputs = encoder().eval(), (torch.randn(1, 3, 4), None, torch.tensor([[False, False, True]]))
    eager = Eager(module, inputs)
    assert_close([eager.outputs(eager.examples())["output"]], [module(*inputs)])


class Around(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.middle, self.last, self.call = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3), call

    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.call(self.middle, x))


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_reentrant_checkpoint_passes_gradients_if_its_argument_needs_them(is_detached):
    def wrapped(layer, x):
        return checkpoint(layer, x.detach() if is_detached else x, use_reentrant=True)

    graph = import_torch(Around(wrapped), (X,), for_training=True)
    output = Tensor(builder := Builder.resume(graph), graph.outputs["output"])
    weights = [Tensor(builder, graph.state_dict[f"{name}.weight"]) for name in ("first", "middle", "last")]
    assert [found is not None for found in vjp([output], [output], weights)] == [True, not is_detached, True]


def test_gradients_stop_at_inference_mode():
    check_import(Around(torch.inference_mode()(lambda layer, x: layer(x))), (X,))


def test_data_is_read_as_a_detached_tensor():
    check_import(Around(lambda layer, x: layer(x).data + x @ layer.weight.data), (X,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, x: setattr(x, "data", x * 2) or x, "assigns to"),
        (lambda _, x: x.data.mul_(2), "in place with aten.mul_"),
        (lambda _, x: x.detach().t().clamp_(-1, 1).t(), "in place with aten.clamp_"),
        (torch.no_grad()(lambda _, x: x.clamp_(-1, 1)), "in place with aten.clamp_"),
        (torch.no_grad()(lambda _, x: x[0].zero_()), "no_grad"),
        (lambda layer, x: layer.requires_grad_(False)(x), "turns requires_grad off"),
    ],
)
def test_changes_that_would_give_other_gradients_are_refused(change, message):
    with pytest.raises(ModelError, match=message):
        import_torch(Around(change), (X,), for_training=True)


def test_an_activation_may_change_in_place_after_a_detached_read():
    check_import(Around(lambda _, x: x.data.mean() + torch.no_grad()(lambda: (x * 2).abs_())() + x.relu_()), (X,))


def test_a_mask_may_be_made_by_vmap():
    check_import(Around(lambda _, x: x * torch.vmap(lambda i: i.le(1))(torch.arange(3))), (X,))


def test_a_custom_backward_is_refused_for_training_only():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -gradient)

    module = nn.Sequential(nn.Linear(3, 2), Function(lambda x: Reverse.apply(x)))
    assert import_torch(module, (X,)).flops == 48
    with pytest.raises(ModelError, match="custom backward of Reverse"):
        import_torch(module, (X,), for_training=True)


def test_complex_tensors_may_be_buffers_but_not_outputs():
    module = Function(lambda x: (x * module.turns).imag)
    module.register_buffer("turns", torch.polar(torch.ones(3), torch.arange(3.0)))
    check_import(module, (X,))
    with pytest.raises(ModelError, match="view_as_real"):
        import_torch(Function(lambda x: (x, x * 1j)), (X,))


def test_no_grad_regions_work_beside_an_input_named_input():
    module = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2))
    check_import(module, (X,))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_module_is_refused_by_name():
    traced = torch.jit.trace(nn.Linear(3, 2), (X,))
    for model, name in ((traced, "the model"), (nn.Sequential(nn.ReLU(), traced), "the layer 1")):
        with pytest.raises(ModelError, match=f"{name} is a TorchScript ScriptModule"):
            import_torch(model, (X,))


def test_batch_norm_without_momentum_keeps_a_plain_average():
    module, state = nn.BatchNorm1d(3, momentum=None), {}
    check_import(copy.deepcopy(module), (X.clone().requires_grad_(),))
    graph = import_torch(module, (X,))
    for step in range(1, 4):
        assert_close([interpret(graph, {"input": to_numpy(X * step)}, state)["output"]], [module(X * step)])
    assert_close([state[name] for name, _ in module.named_buffers()], list(module.buffers()))
