"""Hands users the programs that `torch.compile` builds out of their sight."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dojort.program.program import Program

# Not a context variable: autograd may run a backward pass on a thread of its own.
_open: dict[object, list[Program]] = {}


@contextmanager
def capture() -> Iterator[list[Program]]:
    """A list that gains each program that `torch.compile` runs inside the block, once, in order of first use.

    Backward programs are included, and so are those that were compiled before the block.
    """
    token = object()
    _open[token] = []
    try:
        yield _open[token]
    finally:
        del _open[token]


def add_to_captures(program: Program) -> None:
    for programs in list(_open.values()):
        if not any(program is known for known in programs):
            programs.append(program)
