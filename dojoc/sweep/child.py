"""The process in which a sweep's jobs run, one after another. `processes.py` starts it."""

from __future__ import annotations

import os
import pickle
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, BinaryIO

from dojoc.model_names import is_hugging_face
from dojoc.sweep.processes import Outcome, source_digest
from dojort.errors import DojocError


def load(model: str, args: Any, options: Any, code: Any) -> Outcome:
    from dojoc.sweep import generation, workload

    if is_hugging_face(model):  # Its weights would have to be downloaded.
        options = options.model_copy(update={"weights": False})
    if options.request:
        return generation.load(model, args, options, options.request)
    return workload.load(model, args, options, code)


def time(options: Any, workload: bytes) -> Outcome:
    from dojoc.sweep import generation
    from dojoc.sweep.reuse import compiled

    if getattr(options, "request", None):
        return generation.time(options, workload)
    program = compiled(workload, options)
    summary = program.summary()
    summary.pop("solver", None)  # Its seconds differ from run to run.
    return {"summary": summary, "plan": program.code.plan}


def _outcome(digest: str, job: str, arguments: bytes, *shared: bytes) -> Outcome:
    if digest != source_digest():
        return {"error": "its worker has another version of dojoc; install the same one everywhere", "retry": True}
    try:
        return (load if job == "load" else time)(*pickle.loads(arguments), *shared)
    except DojocError as error:
        return {"error": str(error)}
    except MemoryError:
        return {"error": "its computer ran out of memory; try fewer --jobs", "retry": True}
    except Exception as error:
        advice = "This is a bug; `dojoc --debug compile` with the row's options gives the details to report"
        return {"error": f"dojoc itself failed: {type(error).__name__}: {error}. {advice}", "retry": True}


def _listen(stream: BinaryIO, requests: SimpleQueue[Any]) -> None:
    """Ends the process with its parent, even in the middle of a job."""
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(stream))
    os._exit(0)


def main() -> None:
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Whatever a model reads or prints stays out of the exchange.
    os.dup2(2, 1)
    source_digest()
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()
    while True:
        outcome = _outcome(*requests.get())
        sys.stdout.flush()
        pickle.dump(outcome, outgoing)
        outgoing.flush()


if __name__ == "__main__":
    main()
