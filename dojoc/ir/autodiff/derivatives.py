"""The derivative of each scalar function, with PyTorch's choices where there is a choice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import pi, sqrt

from dojoc.ir.builder import Tensor
from dojoc.ir.ops import apply, cast, where
from dojort.dtypes import Scalar
from dojort.kernel.body import Body
from dojort.kernel.scalar import BIT_FUNCTIONS, FLOAT8_FUNCTIONS, PACKED_TYPES


@dataclass(frozen=True)
class Call:
    """One use of a scalar function. Its values are built on demand, so that a rule pays only for what it reads."""

    body: Body
    position: int
    value_of: Callable[[int], Tensor]

    @property
    def x(self) -> Tensor:
        return self.value_of(self.body[self.position].args[0])

    @property
    def y(self) -> Tensor:
        return self.value_of(self.body[self.position].args[1])

    @property
    def result(self) -> Tensor:
        return self.value_of(self.position)

    @property
    def constant_y(self) -> Scalar | None:
        step = self.body[self.body[self.position].args[1]]
        return step.scalar if step.fn == "const" else None


# From the result's gradient to one argument's, before broadcasting is undone
Rule = Callable[[Tensor, Call], Tensor]


def _same(g: Tensor, _: Call) -> Tensor:
    return g


def _zero(g: Tensor, _: Call) -> Tensor:
    """Zero rather than no gradient, since weight decay tells them apart."""
    return g.builder.apply("cast", 0, dtype=g.dtype)


def _unless_beaten(g: Tensor, call: Call, beaten: Tensor) -> Tensor:
    return where(beaten, 0, where(apply("eq", call.x, call.y), g * 0.5, g))


def _power_by_base(g: Tensor, call: Call) -> Tensor:
    match call.constant_y:
        case None:
            return where(apply("eq", call.y, 0), 0, g * (call.y * apply("pow", call.x, call.y - 1)))
        case 0:
            return _zero(g, call)
        case 2:
            return g * (call.x * 2)
        case 3:
            return g * (call.x * call.x * 3)
        case exponent:
            return g * (apply("pow", call.x, exponent - 1) * exponent)


def _power_by_exponent(g: Tensor, call: Call) -> Tensor:
    return g * where(apply("eq", call.x, 0) & (call.y >= 0), 0, call.result * apply("log", call.x))


def _over_squared_radius(g: Tensor, call: Call) -> Tensor:
    squared = call.x * call.x + call.y * call.y
    return where(apply("eq", squared, 0), 0, g / squared)


# A rule per argument. None marks an argument that passes no gradient.
DERIVATIVES: dict[str, tuple[Rule | None, ...]] = {
    "add": (_same, _same),
    "sub": (_same, lambda g, f: -g),
    "mul": (lambda g, f: g * f.y, lambda g, f: g * f.x),
    "div": (lambda g, f: g / f.y, lambda g, f: g * f.result * (-1 / f.y)),
    "fmod": (_same, lambda g, f: -g * apply("trunc", f.x / f.y)),
    "mod": (_same, lambda g, f: -g * apply("floor", f.x / f.y)),
    "pow": (_power_by_base, _power_by_exponent),
    "max": (lambda g, f: _unless_beaten(g, f, f.x < f.y), lambda g, f: _unless_beaten(g, f, f.y < f.x)),
    "min": (lambda g, f: _unless_beaten(g, f, f.y < f.x), lambda g, f: _unless_beaten(g, f, f.x < f.y)),
    "neg": (lambda g, f: -g,),
    "abs": (lambda g, f: g * apply("sign", f.x),),
    "sign": (_zero,),
    "floor": (_zero,),
    "ceil": (_zero,),
    "round": (_zero,),
    "trunc": (_zero,),
    "sqrt": (lambda g, f: g / (f.result * 2),),
    "exp": (lambda g, f: g * f.result,),
    "expm1": (lambda g, f: g * (f.result + 1),),
    "log": (lambda g, f: g / f.x,),
    "log1p": (lambda g, f: g / (f.x + 1),),
    "sigmoid": (lambda g, f: g * (f.result * (1 - f.result)),),
    "tanh": (lambda g, f: g * (1 - f.result * f.result),),
    "erf": (lambda g, f: g * (apply("exp", -(f.x * f.x)) * (2 / sqrt(pi))),),
    "sin": (lambda g, f: g * apply("cos", f.x),),
    "cos": (lambda g, f: -g * apply("sin", f.x),),
    "tan": (lambda g, f: g * (1 + f.result * f.result),),
    "asin": (lambda g, f: g / apply("sqrt", 1 - f.x * f.x),),
    "acos": (lambda g, f: -g / apply("sqrt", 1 - f.x * f.x),),
    "atan": (lambda g, f: g / (1 + f.x * f.x),),
    "atan2": (lambda g, f: _over_squared_radius(g, f) * f.y, lambda g, f: _over_squared_radius(g, f) * -f.x),
    "sinh": (lambda g, f: g * apply("cosh", f.x),),
    "cosh": (lambda g, f: g * apply("sinh", f.x),),
    "asinh": (lambda g, f: g / apply("sqrt", f.x * f.x + 1),),
    "acosh": (lambda g, f: g / apply("sqrt", f.x * f.x - 1),),
    "atanh": (lambda g, f: g / (1 - f.x * f.x),),
    "where": (None, lambda g, f: where(f.x, g, 0), lambda g, f: where(f.x, 0, g)),
    "cast": (lambda g, f: cast(g, f.body[f.body[f.position].args[0]].dtype),),
}

NOT_DIFFERENTIABLE = frozenset(
    {"eq", "ne", "lt", "le", "and", "or", "xor", "not", "shl", "shr", "detach", "uniform", *FLOAT8_FUNCTIONS}
    | BIT_FUNCTIONS.keys()
    | {f"unpack_{dtype}" for dtype in PACKED_TYPES}
)
