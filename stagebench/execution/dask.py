"""Run jobs on a Dask cluster. Dask resubmits the job of a worker that is lost."""

import pickle
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from stagebench.errors import BadInput, Failure, JitUnsupportedError, WorkerDiedError
from stagebench.execution.base import Executor, Job, WorkerEnvironment
from stagebench.execution.directories import read_files, write_files
from stagebench.execution.local import LocalExecutor
from stagebench.execution.serialization import serialize_object

T = TypeVar("T")
CONNECT_TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS = 5, 1
MAX_JOBS_IN_FLIGHT = 512


class DaskExecutor(Executor):
    """A connection to a Dask scheduler. Either all of its workers have a GPU or none does."""

    def __init__(self, address: str, environment: WorkerEnvironment, *, quiet: bool) -> None:
        try:
            import distributed
        except ImportError:
            raise BadInput(
                "--cluster requires Dask: install stagebench's `cluster` extra"
            ) from None
        try:
            self._client = distributed.Client(
                address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise BadInput(f"no Dask scheduler answers at {address}: {error}") from None
        self._environment = environment
        self._thread_pool = ThreadPoolExecutor(MAX_JOBS_IN_FLIGHT)
        self._closed_event = threading.Event()
        self._worker_count = len(self._client.nthreads())
        threading.Thread(target=self._poll_workers, args=[address, quiet], daemon=True).start()

    @property
    def worker_count(self) -> int:
        """The current worker count, which changes as a batch queue's workers connect and exit."""
        return max(1, self._worker_count)

    def submit(self, job: Job[T], output_directory: Path | None = None) -> Future[T]:
        return self._thread_pool.submit(self._run_job, job, output_directory)

    def close(self) -> None:
        self._closed_event.set()
        self._thread_pool.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _poll_workers(self, address: str, quiet: bool) -> None:
        had_workers = True
        with suppress(Exception):  # the client was closed, or the next job will raise the error
            while not self._closed_event.is_set():
                self._worker_count = len(self._client.nthreads())
                if had_workers and not self._worker_count and not quiet:
                    print(f"waiting for a worker to join the cluster at {address}", file=sys.stderr)
                had_workers = bool(self._worker_count)
                self._closed_event.wait(POLL_INTERVAL_SECONDS)

    def _run_job(self, job: Job[T], output_directory: Path | None) -> T:
        from distributed import KilledWorker

        try:
            arguments = serialize_object(job), self._environment
            result, output_files = self._client.submit(
                _run_on_worker, *arguments, pure=False
            ).result()
        except (BadInput, Failure, JitUnsupportedError):
            raise
        except KilledWorker as error:
            raise WorkerDiedError("every cluster worker that ran the job died") from error
        except Exception as error:
            raise Failure(
                f"a job failed on the cluster: {type(error).__name__}: {error}"
            ) from error
        if output_directory:
            write_files(output_directory, output_files)
        return result


def _run_on_worker(
    pickled_job: bytes, environment: WorkerEnvironment
) -> tuple[Any, dict[str, bytes]]:
    """Return the job's result and output files, since a cluster may share no file system.

    The job runs in another process: Dask's threads would alter a training's `random` state.
    """
    with tempfile.TemporaryDirectory() as output_directory:
        future = _get_local_executor(environment).submit(
            pickle.loads(pickled_job), Path(output_directory)
        )
        return future.result(), read_files(Path(output_directory))


@cache
def _get_local_executor(environment: WorkerEnvironment) -> LocalExecutor:
    return LocalExecutor(1, environment)
