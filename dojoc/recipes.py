"""How a training step updates its weights, as data. The names and defaults are those of `torch.optim`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dojort.dtypes import Array
from dojort.errors import OptionError


@dataclass(frozen=True)
class Sgd:
    lr_scale: float = 1.0  # Its learning rate over the input `lr`
    weight_decay: float = 0.0
    maximize: bool = False
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class Adam:
    lr_scale: float = 1.0
    weight_decay: float = 1e-2
    maximize: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False
    decoupled_weight_decay: bool = True  # Which makes it AdamW


Rule = Sgd | Adam


@dataclass(frozen=True)
class Recipe:
    """A weight follows the rule of its key in the state dict, or else the `usual` one. Without either it is frozen."""

    usual: Rule | None
    lr: float = 1e-3  # The default of the input `lr`
    rules: Mapping[str, Rule] = field(default_factory=dict)
    max_grad_norm: float | None = None
    # Of an optimizer that has run already: its steps, and its moments by key and name
    steps_taken: int = 0
    moments: Mapping[tuple[str, str], Callable[[], Array]] = field(default_factory=dict)


def plain_recipe(
    optimizer: str, lr: float | None = None, max_grad_norm: float | None = None, **settings: object
) -> Recipe:
    """The same rule for every weight. `optimizer` is "sgd" or "adamw", and None stands for a default."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name, owner in {"momentum": "sgd", "betas": "adamw", "eps": "adamw"}.items():
        if name in given and optimizer != owner:
            raise OptionError(f"--{name} applies only to --train {owner}")
    rule = (Sgd if optimizer == "sgd" else Adam)(**given)  # type: ignore[arg-type]
    return Recipe(rule, Recipe.lr if lr is None else lr, max_grad_norm=max_grad_norm)
