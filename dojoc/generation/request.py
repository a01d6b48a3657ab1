"""What each user asks of a language model."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from dojoc.options import Options
from dojort.errors import OptionError

_NOT_FOR_GENERATION = {
    "train": "--train is for `compile`",
    "steps": "--steps is the length of a training run; give --new-tokens",
    "dims": "--dim is for `compile`; give --batch and --prompt-tokens",
    "shapes": "--shape is for `compile`; give --batch and --prompt-tokens",
    "constants": "--constant is for `compile`",
    "plan": "--plan pins one program, and generation has two",
}
_MOST = 2**31


@dataclass(frozen=True)
class Request:
    batch: int
    prompt_tokens: int
    new_tokens: int

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) < _MOST:
                raise OptionError(f"--{name.replace('_', '-')} must be a whole number from 1 to 2^31, not {count!r}")
            object.__setattr__(self, name, int(count))

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def decode_steps(self) -> int:
        """The prefill gives the first token."""
        return self.new_tokens - 1

    def mean_rows(self, most: float) -> int:
        """What a decode step finds in a cache of at most so many rows, its own token included. Halves round up."""
        first, steps = self.prompt_tokens + 1, max(self.decode_steps, 1)
        growing = int(max(min(steps, most - first), 0))
        total = growing * (2 * first + growing - 1) // 2 + (0 if growing == steps else (steps - growing) * int(most))
        return (2 * total + steps) // (2 * steps)


def check_options(options: Options) -> None:
    for name, problem in _NOT_FOR_GENERATION.items():
        if getattr(options, name):
            raise OptionError(problem)
