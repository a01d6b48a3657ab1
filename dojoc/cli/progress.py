"""Shows on standard error which stage long work is in."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from dojoc.cli.streams import stdout_to_stderr
from dojoc.progress import progress
from dojoc.report.text import printable

T = TypeVar("T")


QUIET_SECONDS = 2.0


@contextmanager
def working() -> Iterator[None]:
    """Inside it, nothing reaches standard output, and what `progress` logs is shown."""
    stages = _Stages()
    progress.addHandler(stages)
    progress.setLevel(logging.INFO)
    progress.propagate = False  # A user's model may set up logging of its own.
    try:
        with stdout_to_stderr(), (_status_line if sys.stderr.isatty() else _plain_lines)(stages):
            yield
    finally:
        progress.removeHandler(stages)
        progress.setLevel(logging.NOTSET)
        progress.propagate = True


def interruptible(work: Callable[[], T]) -> T:
    """Runs `work` on another thread. Python acts on Ctrl-C only between its own instructions, not within a solve."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result()


class _Stages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._started, self._stage = time.monotonic(), "starting"
        self._stream = sys.stderr  # PyTorch swaps it now and then.
        self.prints = False

    def emit(self, record: logging.LogRecord) -> None:
        self._stage = record.getMessage()
        if self.prints:
            self.print()

    def line(self) -> str:
        return printable(f"[{time.monotonic() - self._started:3.0f} s] {self._stage}")

    def print(self) -> None:
        self.prints = True
        print(self.line(), file=self._stream, flush=True)


@contextmanager
def _plain_lines(stages: _Stages) -> Iterator[None]:
    timer = threading.Timer(QUIET_SECONDS, stages.print)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextmanager
def _status_line(stages: _Stages) -> Iterator[None]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def line() -> Text:
        return Text(stages.line(), no_wrap=True, overflow="ellipsis")

    with Live(console=Console(file=sys.stderr), get_renderable=line, transient=True):
        yield
