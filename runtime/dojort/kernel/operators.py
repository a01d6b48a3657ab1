"""User-defined operators: their definitions, and the registry in which compilers and programs find them by name."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any, TypeVar

import numpy as np

from dojort.dtypes import Array, DType
from dojort.errors import ModelError, ProgramError
from dojort.kernel.call import Call
from dojort.kernel.signature import Signature

ENTRY_POINTS = "dojoc.operators"
HOW_TO_REGISTER = "Register it with --ops FILE.py, or import the module that defines it (see docs/custom-operators.md)"

Cost = float | Mapping[str, float]
Function = TypeVar("Function", bound=Callable[..., Any])

_VERSIONS: dict[str, dict[int, Operator]] = defaultdict(dict)  # By name and by alias


@dataclass(frozen=True, eq=False)
class Kernel:
    label: str
    function: Callable[..., Any]
    cost: Cost | Callable[..., Cost]

    def run(self, arrays: Sequence[Array], attributes: Mapping[str, Any]) -> tuple[Array, ...]:
        """The arrays may be the machine's own memory, so the kernel cannot write to them."""
        try:
            results = self.function(*(np.broadcast_to(array, array.shape) for array in arrays), **attributes)
            return tuple(map(np.asarray, results if isinstance(results, tuple | list) else [results]))
        except Exception as error:
            raise ProgramError(f"the kernel of {self.label} raised {type(error).__name__}: {error}") from error

    def checked(self, results: Sequence[Array], number: int, shape: Sequence[int]) -> Array:
        if number >= len(results) or results[number].dtype.kind in "OUSc":
            raise ProgramError(f"the kernel of {self.label} gives no array of real numbers as its result {number}")
        if results[number].shape != tuple(shape):
            raise ProgramError(
                f"the kernel of {self.label} gives the shape {list(results[number].shape)}, where its signature says "
                f"{list(shape)}. A kernel must take any length along an index that is not in brackets"
            )
        return results[number]


@dataclass(frozen=True, eq=False)
class Operator:
    """Comes from `dojort.operator`. Its interface is `gradient`, and calling it, which calls the kernel."""

    name: str
    version: int
    signature: Signature
    kernel: Kernel
    inputs: tuple[str, ...]  # The names of the kernel's first parameters
    dtypes: tuple[DType | None, ...]
    lengths: Mapping[str, int | Callable[..., int]]
    fixed: tuple[str, ...]
    gradients: dict[str, Kernel] = field(default_factory=dict)

    def __call__(self, *arrays: Any, **attributes: Any) -> Any:
        return self.kernel.function(*arrays, **attributes)

    def result_types(self, inputs: Sequence[DType]) -> list[DType]:
        usual = next((dtype for dtype in inputs if dtype.is_float), inputs[0])
        return [dtype or usual for dtype in self.dtypes]

    def gradient(self, input: str, /, *, cost: Cost | Callable[..., Cost]) -> Callable[[Function], Function]:
        """Registers `function(*inputs, *gradients_of_results, **attributes)` as giving the gradient of one input."""
        if input not in self.inputs:
            raise ModelError(f"{self.name} has no input {input!r}; its inputs are {', '.join(self.inputs)}")

        def define(function: Function) -> Function:
            self.gradients[input] = Kernel(f"{self.name} (gradient of {input})", function, cost)
            return function

        return define


def operator(
    name: str,
    signature: str,
    *,
    cost: Cost | Callable[..., Cost],
    version: int = 1,
    aliases: str | Sequence[str] = (),
    dtype: Any = None,
    lengths: Mapping[str, int | Callable[..., int]] | None = None,
    fixed: str | Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Operator]:
    """Registers the decorated NumPy function as the operator `"domain::name"`. See docs/custom-operators.md."""

    def define(function: Callable[..., Any]) -> Operator:
        try:
            parsed = Signature.parse(signature)
            inputs, kernel = _input_names(function, len(parsed.inputs)), Kernel(name, function, cost)
            dtypes = _result_types(dtype, len(parsed.results))
            defined = Operator(name, version, parsed, kernel, inputs, dtypes, dict(lengths or {}), _several(fixed))
            _check(defined, _several(aliases))
        except ModelError as error:
            raise ModelError(f"cannot define the operator {name}: {error}") from None
        register(defined, _several(aliases))
        return defined

    return define


def register(defined: Operator, aliases: Sequence[str] = ()) -> None:
    for name in (defined.name, *aliases):
        _VERSIONS[name][defined.version] = defined


def find_operator(name: str) -> Operator | None:
    """The newest version, which is the one that models are compiled with."""
    versions = _registered(name)
    return versions[max(versions)] if versions else None


def operator_of(call: Call) -> Operator:
    versions = _registered(call.name)
    if call.version not in versions:
        others = f" (only version {', '.join(map(str, sorted(versions)))} is)" if versions else ""
        raise ProgramError(
            f"computing values needs version {call.version} of the user-defined operator {call.name}, which is not "
            f"registered{others}. {HOW_TO_REGISTER}{', or compile the model again' * bool(versions)}."
        )
    return versions[call.version]


def kernel_of(call: Call) -> Kernel:
    defined = operator_of(call)
    if call.gradient is None:
        return defined.kernel
    if call.gradient not in defined.gradients:
        raise ProgramError(f"the operator {call.name} is registered without a gradient for its input {call.gradient!r}")
    return defined.gradients[call.gradient]


def _registered(name: str) -> Mapping[int, Operator]:
    _load_entry_points()
    return _VERSIONS.get(name, {})


@cache
def _load_entry_points() -> None:
    """What was registered by hand stays in force."""
    own = {name: dict(versions) for name, versions in _VERSIONS.items()}
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            raise ModelError(
                f"the installed operators {entry.name!r} ({entry.value}) cannot be loaded: {type(error).__name__}: "
                f"{error}. Repair or uninstall their package."
            ) from error
    for name, versions in own.items():
        _VERSIONS[name] |= versions


def _several(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _input_names(function: Callable[..., Any], count: int) -> tuple[str, ...]:
    """Numbers stand for the names that a function such as `lambda *arrays` lacks."""
    try:
        declared = inspect.signature(function)
        declared.bind_partial(*range(count))
    except TypeError:
        raise ModelError(f"its kernel must be a function that takes the {count} inputs of its signature") from None
    except ValueError:  # Some built-in functions do not tell.
        declared = inspect.Signature()
    named = [name for name, p in declared.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return (*named[:count], *map(str, range(len(named), count)))


def _result_types(dtype: Any, count: int) -> tuple[DType | None, ...]:
    given = dtype if isinstance(dtype, list | tuple) else [dtype] * count
    if len(given) != count:
        raise ModelError(f"`dtype` lists {len(given)} types for its {count} results")
    try:
        return tuple(None if each is None else DType.of(each) for each in given)
    except (TypeError, ValueError):
        raise ModelError(f"dtype={dtype!r} is not a NumPy type of real numbers, such as 'int64'") from None


def _check(defined: Operator, aliases: Sequence[str]) -> None:
    for name in (defined.name, *aliases):
        if not (isinstance(name, str) and re.fullmatch(r"[^\s:]+::[^\s:]+", name)):
            raise ModelError(f"write {name!r} as 'domain::name', with an ONNX domain or a torch.library namespace")
        if name.partition("::")[0] in ("aten", "prims", "ai.onnx"):
            raise ModelError(f"{name} is in a standard domain; use one of your own")
    if type(defined.version) is not int or defined.version < 1:
        raise ModelError(f"its version must be a whole number from 1, not {defined.version!r}")
    if set(defined.lengths) != set(made := defined.signature.made):
        raise ModelError(f"`lengths` must give just the indices that no input has: {', '.join(made) or 'none'}")
    if unknown := [name for name in defined.fixed if name not in defined.inputs]:
        raise ModelError(f"`fixed` names {unknown[0]!r}, but its inputs are {', '.join(defined.inputs)}")
