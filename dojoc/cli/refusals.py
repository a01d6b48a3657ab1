"""Ends a command that fails with a message and an exit status, in place of a traceback."""

from __future__ import annotations

import os
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import click

from dojoc.cli.streams import print_lines
from dojort.errors import DojocError

_INTERRUPTED = 130  # What shells report for Ctrl-C


class RefusingGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):  # click ends these quietly.
            raise
        except (Exception, KeyboardInterrupt) as error:
            if context.params["debug"]:
                raise
            if _was_interrupted(error):
                _stop_at_once()
            print_lines(f"Error: {_message(error)}".split("\n"), err=True)
            context.exit(1)


def _was_interrupted(error: BaseException | None) -> bool:
    """Extension modules turn a Ctrl-C during their import into an ImportError."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__))


def _stop_at_once() -> NoReturn:
    """A solver may still be running on its thread, and Python's own shutdown could crash under it."""
    print_lines(["Interrupted. No file was left half written."], err=True)
    sys.stderr.flush()
    os._exit(_INTERRUPTED)


def _message(error: BaseException) -> str:
    if isinstance(error, DojocError):
        return str(error)
    if isinstance(error, MemoryError):
        return (
            f"this computer ran out of memory{f' ({error})' if str(error) else ''}. "
            "Use a smaller batch or target, or compile with --no-weights for timing only."
        )
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"dojoc itself failed, at {Path(frame.filename).name}:{frame.lineno}: {type(error).__name__}: {error}\n"
        "This is a bug. Run the command again as `dojoc --debug ...` for the details to report."
    )
