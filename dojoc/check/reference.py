"""What a program is compared with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Protocol

from dojoc.check.compare import Comparison, Tolerance
from dojort.dtypes import Array

Arrays = Mapping[str, Array]


class Reference(Protocol):
    name: str

    def examples(self) -> Arrays:
        """The inputs that come with the model."""

    def outputs(self, feeds: Arrays) -> Arrays:
        """The outputs of the model alone, even when training. Feeds that it does not take are ignored."""

    def compare_step(
        self, feeds: Arrays, loss: Array, state: Callable[[], Arrays], tolerance: Tolerance
    ) -> tuple[list[Comparison], list[str]]:
        """Takes the training step that gave the program `loss` and `state`. Notes say what was not compared."""
