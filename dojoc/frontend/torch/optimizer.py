"""A `torch.optim` object as a recipe."""

from __future__ import annotations

from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from dojoc.frontend.torch.naming import uncompiled
from dojoc.frontend.torch.tensors import to_numpy
from dojoc.recipes import Adam, Recipe, Rule, Sgd
from dojort.errors import OptionError

_RULES: dict[type, type[Rule]] = {torch.optim.SGD: Sgd, torch.optim.Adam: Adam, torch.optim.AdamW: Adam}


def optimizer_name(optimizer: Any) -> str:
    """As `--train` calls it. A subclass may step otherwise, so only the classes themselves count."""
    if type(optimizer) not in _RULES:
        raise OptionError(f"train= takes torch.optim's SGD, Adam or AdamW, not {type(optimizer).__name__}")
    return "sgd" if _RULES[type(optimizer)] is Sgd else "adamw"


def recipe_of(optimizer: Any, model: Any, max_grad_norm: float | None) -> Recipe:
    """The input `lr` is the first group's rate, and the others keep their ratio to it, as under a scheduler."""
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise OptionError("an optimizer needs the nn.Module whose parameters it holds; for a file give train='adamw'")
    module = uncompiled(model)
    state = module.state_dict(keep_vars=True) if isinstance(module, torch.nn.Module) else module.state_dict
    keys = {id(tensor): key for key, tensor in state.items()}
    groups, kind = optimizer.param_groups, _RULES[type(optimizer)]
    rates = [float(group["lr"]) for group in groups]
    ratios = rates if any(rates) else [float(group.get("initial_lr", 0)) for group in groups]  # A warm-up starts at 0.
    first = next((at for at, ratio in enumerate(ratios) if ratio), 0)
    rules, moments, steps = {}, {}, set()
    for group, ratio in zip(groups, ratios):
        settings = {each.name: _plain(group[each.name]) for each in fields(kind) if each.name in group}
        rule = kind(**settings, lr_scale=ratio / ratios[first] if ratios[first] else 1.0)
        for parameter in group["params"]:
            if (key := keys.get(id(parameter))) is None:
                raise OptionError(f"the optimizer holds a tensor {list(parameter.shape)} that is not the model's")
            rules[key] = rule
            for name, value in optimizer.state.get(parameter, {}).items():
                if name == "step":
                    steps.add(int(value))
                elif torch.is_tensor(value):
                    moments[key, name] = partial(to_numpy, value)
    if len(steps) > 1:
        raise OptionError("the optimizer has stepped some weights more often than others, but a program counts once")
    return Recipe(None, rates[first], rules, max_grad_norm, max(steps, default=int(bool(moments))), moments)


def _plain(setting: Any) -> Any:
    if isinstance(setting, tuple | list):
        return tuple(map(float, setting))
    return setting if isinstance(setting, bool) else float(setting)
