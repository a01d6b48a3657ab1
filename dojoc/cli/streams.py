"""Standard output holds a command's result and nothing else."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

from dojoc.report.text import printable
from dojort.errors import DojocError


def print_lines(lines: Iterable[str], err: bool = False) -> None:
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"  # A StringIO has none.
    text = "\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding)
    try:
        click.echo(text, err=err)
    except BrokenPipeError:
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python tries the buffered text again as it exits.
        raise DojocError(f"cannot write to standard output: {error.strerror}") from None


def print_json(fields: Mapping[str, Any]) -> None:
    print_lines(json.dumps(_finite(fields), indent=2, allow_nan=False).splitlines())


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Whatever a user's model or a native library prints meanwhile."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
