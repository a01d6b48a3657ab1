"""The refusal of an option that names something which the model lacks."""

from collections.abc import Collection, Iterable

from dojort.errors import OptionError
from dojort.messages import suggestion


def check_names(given: Iterable[str], names: Collection[str], what: str) -> None:
    for name in given:
        if name not in names:
            known = ", ".join(names) or "none"
            raise OptionError(f"the model has no {what} {name!r}{suggestion(name, names)}. It has: {known}")
