"""Where points are timed: in local processes, or on a Dask cluster."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

from dojoc.progress import progress
from dojoc.sweep.processes import Outcome, run_job, source_digest, stop_idle
from dojort.errors import DojocError

_CONNECT_SECONDS = 10
_DASHBOARD = (
    "\nThat is how the dashboard is reached. Give the address that the scheduler prints, as in tcp://HOST:8786."
)
_SCHEME_HINTS = {
    "http": _DASHBOARD,
    "https": _DASHBOARD,
    "tls": "\nTLS takes its certificates from distributed.comm.tls in Dask's configuration.",
}


class Workers:
    """Models are read on this computer, where their files are."""

    def __init__(self, jobs: int) -> None:
        self._readers = ThreadPoolExecutor(1 + jobs // 8)  # Few, since each may hold a model's weights
        self._timers = ThreadPoolExecutor(jobs)

    async def load(self, *arguments: Any) -> Outcome:
        return await asyncio.wrap_future(self._readers.submit(run_job, *_request("load", *arguments)))

    async def time(self, options: Any, workload: bytes) -> Outcome:
        return await asyncio.wrap_future(self._timers.submit(run_job, *_request("time", options), workload))

    def close(self) -> None:
        for executor in (self._readers, self._timers):
            executor.shutdown(wait=False, cancel_futures=True)
        stop_idle()


class _Cluster(Workers):
    def __init__(self, jobs: int, address: str) -> None:
        super().__init__(jobs)
        try:
            import distributed
        except ImportError:
            raise DojocError('--scheduler needs Dask: pip install "dojoc[cluster]"') from None
        progress.info(f"connecting to {address}")
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except Exception as error:  # Dask has no class for an unknown scheme, or for TLS without certificates.
            hint = _SCHEME_HINTS.get(address.partition("://")[0].lower(), "")
            raise DojocError(f"cannot reach a Dask scheduler at {address}: {error}{hint}") from None
        if not self._client.nthreads():
            progress.info(f"waiting for a worker to join {address}")
            self._client.wait_for_workers(1)
        self._address = address
        self._shared: dict[bytes, Any] = {}

    async def time(self, options: Any, workload: bytes) -> Outcome:
        from distributed import KilledWorker

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_future: Any) -> None:
            with suppress(RuntimeError):  # The sweep was interrupted.
                loop.call_soon_threadsafe(done.set)

        try:
            if workload not in self._shared:
                # A task, which the scheduler can run again: scattered data would be lost with its worker.
                self._shared[workload] = self._client.submit(bytes, workload)
            future = self._client.submit(run_job, *_request("time", options), self._shared[workload], pure=False)
            future.add_done_callback(wake)
            await done.wait()
            return future.result()
        except KilledWorker:
            return {"error": "each worker that tried it was lost", "retry": True}
        except Exception as error:  # Dask has no class for a lost scheduler, and passes on what its workers raise.
            raise DojocError(
                f"the cluster at {self._address} failed: {type(error).__name__}: {error}\n"
                "Its scheduler and workers need this version of dojoc. Run the command again to resume."
            ) from error

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(Exception):  # Only tidiness is at stake.
                self._client.run(stop_idle, on_error="ignore", callback_timeout=_CONNECT_SECONDS)
        self._client.close()
        super().close()


@contextmanager
def started(jobs: int, scheduler: str | None) -> Iterator[Workers]:
    with closing(_Cluster(jobs, scheduler) if scheduler else Workers(jobs)) as workers:
        yield workers


def _request(job: str, *arguments: Any) -> tuple[str, str, bytes]:
    return source_digest(), job, pickle.dumps(arguments)
