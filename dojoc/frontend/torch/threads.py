"""Keeps threads out of each other's way while PyTorch traces, which changes the state of the whole process."""

from __future__ import annotations

import io
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config
from torch._dynamo.convert_frame import compile_lock
from torch._higher_order_ops import utils


@contextmanager
def tracing_alone() -> Iterator[None]:
    """Waits for other threads' traces, Dynamo's among them.

    Meanwhile `torch.compile` keeps working on the others, which would take this trace for their own and run eagerly.
    """
    forced = config._config["force_compile_during_fx_trace"]
    with compile_lock:
        token = forced.user_override.set(config.force_compile_during_fx_trace)  # For this thread only
        default, forced.default = forced.default, True
        # During an export, `torch.compile(model)` returns the model as it is, unless this says the call is PyTorch's.
        tracer, is_own_call = threading.get_ident(), utils._in_hop_compile
        try:
            with mock.patch.object(utils, "_in_hop_compile", lambda: _is_exporting_elsewhere(tracer) or is_own_call()):
                yield
        finally:
            forced.default = default
            forced.user_override.reset(token)


def _is_exporting_elsewhere(tracer: int) -> bool:
    return threading.get_ident() != tracer and torch.compiler.is_exporting()


class _OnThisThread:
    """Stands for `ours` on the thread that made it until it is closed, and otherwise for `theirs`."""

    def __init__(self, ours: Any, theirs: Any) -> None:
        self._ours, self._theirs = ours, theirs
        self._thread: int | None = threading.get_ident()

    def chosen(self) -> Any:
        return self._ours if threading.get_ident() == self._thread else self._theirs

    def __getattr__(self, name: str) -> Any:
        return getattr(self.chosen(), name)

    def __enter__(self) -> _OnThisThread:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread = None  # A module that was imported meanwhile may hold on to this object.


@contextmanager
def patching(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replaces a function or method for this thread. Use it within `tracing_alone`."""
    with _OnThisThread(replacement, getattr(owner, name)) as function:

        @wraps(getattr(owner, name), updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return function.chosen()(*args, **kwargs)

        with mock.patch.object(owner, name, call):
            yield


@contextmanager
def holding_stderr() -> Iterator[io.StringIO]:
    """Collects what this thread prints."""
    held = io.StringIO()
    with _OnThisThread(held, sys.stderr) as stream, redirect_stderr(stream):
        yield held
