"""Finds the Python variables that a model can reach: attributes, dict entries, closures and its code's globals."""

from __future__ import annotations

import argparse
import dis
import functools
import inspect
import io
import operator
import random
import site
import sys
import sysconfig
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

MISSING = object()

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device, range, slice)
_LARGEST_ARRAY_BYTES = 2**26  # A larger one is taken for a data set, and not watched.
_CACHED = type(functools.cache(len))
_SEQUENCES = (list, tuple, deque, set, frozenset)
# Most of what a module holds, so they are told apart first
_DICTS, _LEAVES = (dict, OrderedDict), {bool, int, type(None), torch.Tensor, torch.nn.Parameter}
_TABLES = ("_modules", "_parameters", "_buffers")
# PyTorch's own records, and the list of weights that a recurrent layer rebuilds
_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if "forward" not in name} - {"training", *_TABLES}
_BOOKKEEPING |= {"_flat_weights", "_flat_weight_refs"}


class Variable(NamedTuple):
    """A key of a dict, an attribute of a class or other object, or the contents of a cell."""

    name: str
    holder: Any
    key: Any

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, MISSING)
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, MISSING)
        try:
            return getattr(self.holder, self.key)
        except (AttributeError, ValueError):  # An empty slot or cell
            return MISSING

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        is_mapping = isinstance(self.holder, dict)
        if value is MISSING:
            (operator.delitem if is_mapping else delattr)(self.holder, self.key)
        else:
            (operator.setitem if is_mapping else setattr)(self.holder, self.key, value)


def variables_of(module: torch.nn.Module) -> dict[Hashable, Variable]:
    """The module's Python variables, each under a key that is the same in a later call."""
    found: dict[Hashable, Variable] = {}
    seen: dict[int, Any] = {}
    homes = {type(part).__module__ for part in module.modules()}
    pending = deque([("self", module)])
    while pending:
        name, value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        for part in _parts(name, value, homes):
            inner = name
            if type(part) is Variable:
                found.setdefault((id(part.holder), part.key), part)
                inner, part = part.name, part.get()
            if not (type(part) in _LEAVES or (type(part) in _DICTS and not part) or isinstance(part, _PLAIN)):
                pending.append((inner, part))
    return found


def _parts(name: str, value: Any, homes: set[str]) -> Iterator[Any]:
    """The variables in `value`, and the objects that it holds in other ways."""
    if isinstance(value, dict):
        owner, _, last = name.rpartition(".")
        yield from (Variable(f"{owner}.{k}" if last in _TABLES else f"{name}[{k!r}]", value, k) for k in list(value))
    elif isinstance(value, _SEQUENCES):
        yield from (item for item in value if not isinstance(item, _PLAIN))
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, _CACHED):
        yield value.__wrapped__
    elif isinstance(value, FunctionType):
        yield from _function_parts(value, homes)
    elif isinstance(value, type):
        if value.__module__ not in sys.modules or _is_own(vars(sys.modules[value.__module__]), homes):
            yield from (
                Variable(f"{value.__name__}.{key}", value, key) for key in vars(value) if key != "__slotnames__"
            )
            yield from value.__bases__
    elif isinstance(value, ModuleType):
        if _is_own(vars(value), homes):
            yield from (Variable(f"{name}.{key}", vars(value), key) for key in list(vars(value)) if key[:2] != "__")
    elif _has_own_attributes(value):
        attributes = getattr(value, "__dict__", {})
        yield from (Variable(f"{name}.{key}", attributes, key) for key in list(attributes) if key not in _BOOKKEEPING)
        yield from (
            Variable(f"{name}.{key}", value, key) for key in getattr(type(value), "__slots__", ()) if key[:2] != "__"
        )
        yield type(value)


def _function_parts(function: FunctionType, homes: set[str]) -> Iterator[Any]:
    if not _is_own(function.__globals__, homes):
        yield getattr(function, "__wrapped__", None)
        return
    cells: tuple[CellType, ...] = function.__closure__ or ()
    yield from (Variable(name, cell, "cell_contents") for name, cell in zip(function.__code__.co_freevars, cells))
    yield from (Variable(name, function.__globals__, name) for name in _global_names(function.__code__))
    yield from (Variable(f"{function.__name__}.{key}", vars(function), key) for key in list(vars(function)))
    yield Variable(f"a default argument of {function.__name__}", function, "__defaults__")
    yield function.__kwdefaults__


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    return (*names, *(name for inner in filter(inspect.iscode, code.co_consts) for name in _global_names(inner)))


def _is_own(module_globals: dict[str, Any], homes: set[str]) -> bool:
    """Whether a Python module's code is followed: the user's, and of libraries the `homes` of the model's layers."""
    name = str(module_globals.get("__name__"))
    if name.partition(".")[0] in (*sys.builtin_module_names, "dojoc", "dojort", "torch"):
        return False
    return name in homes or not str(module_globals.get("__file__")).startswith(_LIBRARIES)


def _has_own_attributes(value: Any) -> bool:
    """Loggers, locks, tensors and the like have insides that are none of the model's business."""
    package = str(type(value).__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("torch", "numpy", "dojoc", "dojort")
    return not is_foreign or isinstance(value, torch.nn.Module | SimpleNamespace | argparse.Namespace)


def fingerprint(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Equal while `value` is unchanged, apart from the variables in it. An iterator does not tell, so it never is."""
    if type(value) in _DICTS or isinstance(value, torch.Tensor):
        return id(value)
    if isinstance(value, _PLAIN):
        return repr(value) if value != value else value
    if isinstance(value, _SEQUENCES) and id(value) not in within:
        return [fingerprint(item, (*within, id(value))) for item in value]
    if _is_small_array(value):
        return value.shape, zlib.crc32(value.tobytes())
    if state := _generator_state(value):
        return repr(state[0]())
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return object()
    return id(value)


def restorer(value: Any) -> Callable[[], object]:
    """Undoes later changes in place."""
    if type(value) in _DICTS or type(value) in _LEAVES:
        return lambda: None
    if isinstance(value, list | deque | set):
        items, fill = list(value), value.update if isinstance(value, set) else value.extend
        return lambda: list(map(id, value)) != list(map(id, items)) and (value.clear(), fill(items))
    if _is_small_array(value):
        return functools.partial(np.copyto, value, value.copy())
    if state := _generator_state(value):
        return functools.partial(state[1], state[0]())
    if isinstance(value, _CACHED):  # A traced tensor that stayed in it would break the model.
        misses = value.cache_info().misses
        return lambda: value.cache_clear() if value.cache_info().misses != misses else None
    return lambda: None


def _is_small_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY_BYTES


def _generator_state(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """How to read and write the state of a random generator, or of one whose method `value` is."""
    if isinstance(value, MethodType | BuiltinMethodType):
        value = value.__self__
    if isinstance(value, random.SystemRandom):
        return None
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    return None
