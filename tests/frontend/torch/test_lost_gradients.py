"""A training step has PyTorch's gradients, or is refused."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook, save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from dojoc.frontend.torch import import_torch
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


@pytest.mark.parametrize("place", HOOKS_WITHIN)
def test_hooks_set_by_forward_are_refused(place):
    with pytest.raises(ModelError, match="remove the hook"):
        import_torch(Around(HOOKS_WITHIN[place]), (X,), for_training=True)


@pytest.mark.parametrize("call", [within(save_on_cpu), lambda layer, x: checkpoint(layer, x, use_reentrant=False)])
def test_pytorchs_own_hooks_on_saved_tensors_are_harmless(call):
    check_import(Around(call), (X,))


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
