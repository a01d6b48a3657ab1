"""Whether the parts of a stored program fit together. Whether it computes anything sensible shows when it runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import isfinite, prod
from pathlib import Path

from dojort.errors import DojocError, ProgramError
from dojort.kernel.access import Access
from dojort.kernel.body import ARITIES, Body
from dojort.program.facts import Facts

LARGEST = 2**62  # Positions and sizes are computed in int64.


class InconsistentError(ValueError):
    pass


@contextmanager
def blaming_file(path: str | Path) -> Iterator[None]:
    """Not every contradiction within a file that was edited can be found without following its instructions."""
    try:
        yield
    except (DojocError, OSError):
        raise
    except Exception as error:
        if isinstance(error, MemoryError):
            raise ProgramError(f"{path} needs more memory than this host has, or is damaged ({error})") from error
        raise ProgramError(
            f"{path} is damaged: its instructions do not fit together ({type(error).__name__}: {error}). "
            "Compile it again. If it is just as dojoc wrote it, this is a bug."
        ) from error


def check_facts(facts: Facts) -> None:
    figures = (facts.flops, facts.recomputed_flops, facts.bound_seconds)
    require(all(0 <= figure < 1e100 for figure in figures), "its flops or its bound are not possible")
    require(all(isfinite(each or 0) for each in (facts.solver_gap, facts.predicted_seconds)), "its gap is not finite")


def require(holds: bool, message: str, *details: object) -> None:
    if not holds:
        raise InconsistentError(message.format(*details))


def is_shape(lengths: Sequence[int]) -> bool:
    return min(lengths, default=0) >= 0 and prod(filter(None, lengths)) < LARGEST


def check_access(access: Access, rank: int, factors: int) -> None:
    dims = sorted(dim for index in access.indexes for dim in index.dims)
    require(dims == list(range(rank)), "an access does not index each of {} dimensions once", rank)
    for index in access.indexes:
        known = all(0 <= factor < factors and 0 < abs(coefficient) < LARGEST for factor, coefficient in index.terms)
        require(known and abs(index.offset) < LARGEST, "an access has a term that is not possible")


def check_body(body: Body, operands: int, factors: int) -> None:
    require(bool(body), "its body is empty")
    for position, step in enumerate(body):
        arity = len(step.call.inputs) if step.fn == "call" and step.call else ARITIES.get(step.fn)
        require(arity == len(step.args), "there is no function {!r} of {} arguments", step.fn, len(step.args))
        numbers = {"load": operands, "scatter": factors}.get(step.fn.partition("_")[0])
        is_sound = (
            all(0 <= arg < position for arg in step.args)
            and all(0 <= factor < factors for factor in step.factors)
            and (numbers is None or (isinstance(step.value, int) and 0 <= step.value < numbers))
        )
        require(is_sound, "its step {} names a step, a factor or an operand that it lacks", position)
