"""A training step has PyTorch's gradients, or is refused."""

import io

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook, save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from dojoc.frontend.torch import import_torch, load_source
from dojort.errors import ModelError
from tests.frontend.torch.support import Function, check_import
from tests.frontend.torch.test_importer import Around, X


def nothing(*_):
    return None


def plain(layer, x):
    return layer(x)


def within(region):
    def call(layer, x):
        with region():
            return layer(x)

    return call


HOOKS_BEFORE = {
    "weight": lambda model: model.first.weight.register_hook(torch.neg),
    "accumulated": lambda model: model.first.weight.register_post_accumulate_grad_hook(nothing),
    "several": lambda model: register_multi_grad_hook([model.first.bias, model.last.bias], nothing),
    "module": lambda model: model.last.register_full_backward_hook(nothing),
    "before a module": lambda model: model.last.register_full_backward_pre_hook(nothing),
    "old style": lambda model: model.last.register_backward_hook(nothing),
    "all modules": lambda _: nn.modules.module.register_module_full_backward_pre_hook(nothing),
}
HOOKS_WITHIN = {
    "activation": lambda _, x: x.register_hook(torch.neg) and x,
    "node": lambda _, x: x.grad_fn.register_hook(nothing) and x,
    "before a node": lambda _, x: x.grad_fn.register_prehook(nothing) and x,
    "saved tensors": within(lambda: saved_tensors_hooks(torch.round, torch.clone)),
}


@pytest.mark.parametrize("place", HOOKS_BEFORE)
def test_hooks_on_a_model_are_refused_until_removed(place):
    model = Around(plain)
    handle = HOOKS_BEFORE[place](model)
    try:
        with pytest.raises(ModelError, match="remove the hook"):
            import_torch(model, (X,), for_training=True)
    finally:
        handle.remove()
    assert import_torch(model, (X,), for_training=True).flops


def test_a_hook_on_an_accumulator_is_refused_in_an_export_too():
    model = Around(plain)
    accumulator = get_gradient_edge(model.last.bias).node
    accumulator.register_prehook(nothing)
    for each in (model, torch.export.export(model, (X,))):
        assert import_torch(each, (X,)).flops
        with pytest.raises(ModelError, match=r"last\.bias has a hook"):
            import_torch(each, (X,), for_training=True)


@pytest.mark.parametrize("place", HOOKS_WITHIN)
def test_hooks_set_by_forward_are_refused(place):
    with pytest.raises(ModelError, match="remove the hook"):
        import_torch(Around(HOOKS_WITHIN[place]), (X,), for_training=True)


@pytest.mark.parametrize("call", [within(save_on_cpu), lambda layer, x: checkpoint(layer, x, use_reentrant=False)])
def test_pytorchs_own_hooks_on_saved_tensors_are_harmless(call):
    check_import(Around(call), (X,))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.round()

    @staticmethod
    def backward(_, gradient):
        return gradient


class Flipped(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: -gradient)


class Frozen(nn.Linear):
    def forward(self, x):
        with torch.inference_mode():
            return super().forward(x)


class Hooked(nn.Module):
    def forward(self, x):
        if x.requires_grad:
            x.register_hook(torch.neg)
        return x * 2


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


LOST = {
    "function": (lambda: Function(Rounded.apply), "custom backward of Rounded"),
    "identity": (lambda: Function(Flipped.apply), "custom backward"),
    "checkpoint": (lambda: Function(lambda x: checkpoint(torch.sin, x, use_reentrant=True)), "reentrant checkpoint"),
    "inference mode": (lambda: Frozen(3, 3), "inference_mode"),
    "hook": (Hooked, "remove the hook"),
    "detached write": (lambda: Function(lambda x: x + x.detach().t().clamp_(0, 1).t()), "in place with aten.clamp_"),
    "write under no_grad": (lambda: Function(lambda x: x + torch.no_grad()(x.abs_)()), "in place with aten.abs_"),
}


@pytest.mark.parametrize("case", LOST)
def test_an_export_that_has_lost_gradients_is_refused_for_training(case):
    build, message = LOST[case]
    program = torch.export.export(nn.Sequential(nn.Linear(3, 3), build()), (X,))
    program = program if case == "checkpoint" else reloaded(program)  # PyTorch cannot load that one.
    with pytest.raises(ModelError, match=message):
        import_torch(program, for_training=True)


@pytest.mark.parametrize("function", [Rounded, Flipped])
def test_a_custom_backward_is_found_in_a_strict_export(function):
    module = nn.Sequential(nn.Linear(3, 3), Function(lambda x: function.apply(x)))
    with pytest.raises(ModelError, match="custom backward"):
        import_torch(torch.export.export(module, (X,), strict=True), for_training=True)


def test_a_custom_backward_before_all_weights_is_harmless():
    program = torch.export.export(nn.Sequential(Function(Rounded.apply), nn.Linear(3, 3)), (X,))
    assert import_torch(program, for_training=True).flops == 72


SOURCE = """
import torch
class Sign(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sign()
binarize = Sign.apply
class Layer(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return {}(y)
def build():
    return Layer(3, 3), (torch.ones(1, 3),)
"""


@pytest.mark.parametrize("function", ["binarize", "torch.tanh"])
def test_an_export_from_elsewhere_is_judged_without_its_source(tmp_path, function):
    (tmp_path / "net.py").write_text(SOURCE.format(function))
    program = torch.export.export(*load_source(f"{tmp_path}/net.py:build", {}, True))
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.sign.default):
        node.meta["stack_trace"] = node.meta["stack_trace"].replace(str(tmp_path), "/elsewhere")
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
        node.meta["stack_trace"] = node.meta["stack_trace"].replace(str(tmp_path), "/elsewhere")
    if function == "binarize":
        with pytest.raises(ModelError, match=r"custom backward of a call at /elsewhere/net\.py:6"):
            import_torch(program, for_training=True)
    else:
        assert import_torch(program, for_training=True).flops == 18


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_inner_gradient_is_differentiated_only_if_asked(create_graph):
    def penalty(_, x):
        return torch.autograd.grad(x.square().sum(), x, retain_graph=True, create_graph=create_graph)[0]

    check_import(Around(penalty), (X,))


def test_backward_within_forward_is_refused():
    with pytest.raises(ModelError, match=r"calls backward\(\)"):
        import_torch(Around(lambda _, x: x.sum().backward(retain_graph=True) or x), (X,), for_training=True)


def clamps(x, low):
    return x.clamp(0, 1), x.clamp(max=1), x.clamp_min(0), x.clamp_max(1), x.clamp(low), x.clip(low, low + 1)


def test_clamps_gradient_at_a_bound_is_the_installed_pytorchs():
    x, low = torch.tensor([-1.0, 0, 0.5, 1, 2], requires_grad=True), torch.zeros(5, requires_grad=True)
    check_import(Function(clamps), (x, low))


@pytest.mark.parametrize(
    "release", [lambda x, min: torch.where(x <= min, min, x), lambda x, min: x.maximum(torch.as_tensor(min))]
)
def test_clamp_follows_releases_that_give_a_bound_none_or_half(release, monkeypatch):
    def clamp_min(x, low):
        return x.clamp_min(low) if torch.compiler.is_exporting() else release(x, low)

    monkeypatch.setattr(torch, "clamp_min", release)
    check_import(Function(lambda x: clamp_min(x, 0.0)), (torch.tensor([-1.0, 0, 1], requires_grad=True),))
