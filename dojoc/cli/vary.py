"""`--vary KEY=A,B,C`, as people type it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import click

from dojoc.cli import parsers
from dojoc.model_names import model_file
from dojoc.options import Options
from dojoc.sweep.points import Axis
from dojort.messages import suggestion

# By prefix: the keyword of the table that the key is in, and how its values are written
_TABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "set": ("overrides", parsers.target_value),
    "dim": ("dims", parsers.length),
    "shape": ("shapes", parsers.shape),
    "constant": ("constants", parsers.target_value),
    "arg": ("args", parsers.python_value),
}
_NOT_VARIED = ("overrides", "dims", "shapes", "constants", "weights", "dump_ir")


def axes_of(given: Sequence[str], keywords: Mapping[str, Any], model: str) -> list[Axis]:
    axes: dict[tuple[str, str | None], Axis] = {}
    for text in given:
        key, equals, values = (part.strip() for part in text.partition("="))
        try:
            texts = _split(values)
            if not (key and equals and all(texts)):
                raise ValueError("write KEY=A,B,C with no value left empty")
            keyword, entry, parse = _meaning(key, keywords, model)
            if (keyword, entry) in axes:
                raise ValueError(f"{key} is varied twice; list all its values in one")
            parsed = (None if entry is None and each == "default" else parse(each) for each in texts)
            axes[keyword, entry] = Axis(key, keyword, entry, texts, tuple(parsed))
        except ValueError as error:
            raise click.BadParameter(f"{text!r}: {error}", param_hint="--vary") from None
    return list(axes.values())


def _meaning(key: str, keywords: Mapping[str, Any], model: str) -> tuple[str, str | None, Callable[[str], Any]]:
    option = key.lstrip("-").replace("-", "_")
    if option in keywords.get("request", ()):
        return "request", option, parsers.length
    if option in Options.model_fields and option not in _NOT_VARIED:
        return option, None, {"slice": parsers.rectangle, "betas": parsers.two_numbers}.get(option, str)
    if not (match := re.fullmatch(r"(set|dim|shape|constant|arg)s?[.:](.+)", key)):
        given = (prefix for prefix, (keyword, _) in _TABLES.items() if key in keywords.get(keyword, ()))
        usual = "set" if "." in key or key == "sockets" else "dim" if model_file(model).suffix != ".py" else "arg"
    prefix, entry = match.groups() if match else (next(given, usual), key)
    keyword, parse = _TABLES[prefix]
    return keyword, entry, partial(_guessed_length, key) if prefix == "dim" and not match else parse


def _guessed_length(key: str, text: str) -> int:
    """A key that nothing else claims is taken for a dimension, and so is a mistyped option."""
    try:
        return parsers.length(text)
    except ValueError as error:
        near = suggestion(key, Options.model_fields.keys() - _NOT_VARIED)
        raise ValueError(f"{key} is no option{near}, and as a dimension, {error}") from None


def _split(values: str) -> tuple[str, ...]:
    """Splits at the commas outside brackets and quotes."""
    texts, depth = [""], 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", values, re.DOTALL):
        depth += (token in ("[", "(", "{")) - (token in ("]", ")", "}"))
        if token == "," and not depth:
            texts.append("")
        else:
            texts[-1] += token
    if depth:
        raise ValueError("its brackets do not match")
    return tuple(text.strip() for text in texts)
