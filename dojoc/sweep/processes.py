"""Runs jobs in child processes, here or under a cluster's worker, so that a job that kills its process harms no other.

A pool of `multiprocessing` would lose all its jobs with one, and Dask's workers are daemons, which may not start one.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import dojoc
import dojort

# A job's results, or its `error`. With `retry`, the error may not come again, so a resumed sweep tries once more.
Outcome = dict[str, Any]

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

_idle: dict[str, list[subprocess.Popen[bytes]]] = defaultdict(list)  # By job
_lock = threading.Lock()


@cache
def source_digest() -> str:
    """Tells one dojoc from another, which a version number does not in a working copy."""
    files = (file for package in (dojoc, dojort) for file in sorted(Path(package.__path__[0]).rglob("*.py")))
    return sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()


def run_job(digest: str, job: str, arguments: bytes, *shared: bytes) -> Outcome:
    """`job` names a function of `child.py`, which gets the pickled `arguments` and then `shared`."""
    with _lock:
        _idle[job] = [child for child in _idle[job] if child.poll() is None]
        child = _idle[job].pop() if _idle[job] else _started()
    assert child.stdin and child.stdout
    try:
        pickle.dump((digest, job, arguments, *shared), child.stdin)
        child.stdin.flush()
        outcome = pickle.load(child.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        return {"error": _death(_stopped(child)), "retry": True}
    with _lock:
        _idle[job].append(child)
    return outcome


def stop_idle() -> None:
    with _lock:
        for children in _idle.values():
            while children:
                _stopped(children.pop())


def _started() -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches only the sweep."""
    environment = {**_ONE_THREAD, **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", "dojoc.sweep.child"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)


def _stopped(child: subprocess.Popen[bytes]) -> int:
    for stream in filter(None, (child.stdin, child.stdout)):
        with suppress(OSError):
            stream.close()
    return child.wait()


def _death(status: int) -> str:
    if status >= 0:
        return f"its process ended with the exit status {status}"
    hint = ", as when a computer runs out of memory; try fewer --jobs" * (status == -9)
    return f"its process was killed by signal {-status} ({signal.strsignal(-status)}){hint}"
