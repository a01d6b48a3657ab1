"""Stand-ins for values that differ from call to call. A model may count with them and log them, and nothing else."""

from __future__ import annotations

import os
import random
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch

from dojoc.frontend.torch.threads import patching
from dojort.errors import ModelError

_LIBRARIES = {*sys.stdlib_module_names, "torch", "sympy"}
_OURS, _NUMPY = (os.path.dirname(file) + os.sep for file in (__file__, np.__file__))
_DRAWING = (_OURS, _NUMPY, random.__file__, os.path.join(sysconfig.get_path("stdlib"), "secrets.py"))
_UNSEEDED = "an unseeded generator"
_UNIT_DRAWS = ("random", "rand", "random_sample")


class UsedError(ModelError):
    """The model's work depends on an `Unknown`."""


class Unknown:
    """Comparisons that a number's `bounds` decide are answered, as when layers are dropped at a rate of 0."""

    __array_ufunc__ = None

    def __init__(self, name: str, uses: list[str], bounds: tuple[float, float] | None = None) -> None:
        vars(self).update(_name=name, _uses=uses, _bounds=bounds)

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        self._uses.append(self._name)  # The model might catch the error.
        raise UsedError(self._name)

    def _count(self, other: Any) -> Unknown:
        is_number = isinstance(other, int | float | list | Unknown)
        return Unknown(self._name, self._uses) if is_number else self._use()

    def _is_below(self, other: Any) -> bool:
        if self._bounds and isinstance(other, int | float) and not self._bounds[0] < other < self._bounds[1]:
            return other >= self._bounds[1]
        return self._use()

    def _store(self, *_: Any) -> None:
        pass

    def __gt__(self, other: Any) -> bool:
        return not self._is_below(other)

    def __format__(self, _spec: str) -> str:
        return "?"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._use()

    @classmethod
    def __torch_function__(cls, _function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, Unknown))._use()

    __lt__ = __le__ = _is_below
    __ge__ = __gt__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _count
    append = appendleft = extend = add = __setitem__ = _store
    __bool__ = __eq__ = __ne__ = __hash__ = __index__ = __int__ = __float__ = __round__ = __array__ = _use
    __len__ = __iter__ = __next__ = __getitem__ = __contains__ = __call__ = __mod__ = __floordiv__ = __neg__ = _use


@contextmanager
def refusing_chance() -> Iterator[None]:
    """Refuses a model whose work depends on a clock or on Python's random numbers, which a trace would fix for good."""
    drawn: list[str] = []
    uses: list[str] = []
    seeded: set[Any] = set()

    def draw(owner: Any, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if owner in seeded or not _is_called_by_the_model(_DRAWING if name == "_urandom" else (_OURS,)):
            return original(*args, **kwargs)
        if name == "seed" and any(each is not None for each in (*args, *kwargs.values())):
            seeded.add(owner)  # Every call then draws the same numbers.
            return original(*args, **kwargs)
        drawn.append(_UNSEEDED if name == "_urandom" else f"{owner.__name__}.{name}()")
        bounds = (0, 1) if name in _UNIT_DRAWS and not args else args if name == "uniform" and len(args) == 2 else None
        unknown = Unknown(drawn[-1], uses, None if kwargs else bounds)
        return unknown._use() if name in ("shuffle", "seed", "_urandom") else unknown

    def seed_generator(original: Callable[..., Any], generator: random.Random, a: Any = None, version: int = 2) -> Any:
        if a is None and _is_called_by_the_model(_DRAWING):
            Unknown(_UNSEEDED, uses)._use()
        return original(generator, a, version)

    def reseed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _is_called_by_the_model((_OURS,)):
            raise ModelError(
                "forward calls torch.manual_seed, but a program draws new numbers in each run: "
                "draw them once, into a buffer"
            )
        return original(*args, **kwargs)

    with ExitStack() as stack:
        for owner, name in _sources_of_chance():
            stack.enter_context(patching(owner, name, partial(draw, owner, name, getattr(owner, name))))
        stack.enter_context(patching(random.Random, "seed", partial(seed_generator, random.Random.seed)))
        for owner in (torch, torch.random):
            stack.enter_context(patching(owner, "manual_seed", partial(reseed, owner.manual_seed)))
        try:
            yield
        except ModelError as error:
            if not uses and not (drawn and Unknown.__name__ in str(error)):
                raise
            uses += drawn
    if uses:
        refuse_chance(uses[0])


def refuse_chance(source: str) -> NoReturn:
    raise ModelError(
        f"forward depends on {source}, which a trace would fix at one value for every run. Draw with PyTorch "
        'and select with torch.where, pass the value as an input, or use torch.compile(backend="dojoc")'
    )


def _sources_of_chance() -> Iterator[tuple[Any, str]]:
    for module, generator in ((random, random.Random), (np.random, np.random.RandomState)):
        yield from ((module, name) for name in module.__all__ if hasattr(generator, name) and "state" not in name)
    yield random, "_urandom"  # Which seeds NumPy's generators too
    yield os, "urandom"
    for name in ("time", "monotonic", "perf_counter", "process_time"):
        yield from ((time, name), (time, f"{name}_ns"))


def _is_called_by_the_model(passing: tuple[str, ...]) -> bool:
    """Rather than by a library, for its own ends or while it is imported. Frames in `passing` are looked through."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(passing):
        frame = frame.f_back
    if not frame or frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return False
    while frame and frame.f_code.co_name not in ("_call_impl", "<module>"):
        frame = frame.f_back
    return bool(frame and frame.f_code.co_name == "_call_impl")
