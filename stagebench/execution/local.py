"""Run jobs in processes on this machine.

A worker runs only jobs with one `isolation_key`, so one arm's changes to torch or to Python
cannot affect another arm. A worker is reused, with its data and compiled programs, until a job
leaks state.
"""

import contextlib
import logging
import math
import os
import pickle
import sys
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import psutil

from stagebench.errors import Failure, WorkerDiedError
from stagebench.execution.base import Executor, Job, WorkerEnvironment
from stagebench.execution.fork_server import ForkServer, ForkServerConfig, get_cpu_affinity
from stagebench.execution.serialization import serialize_object

T = TypeVar("T")
logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
PROCESSES_PER_WORKER, PROCESSES_PER_GPU = 8, 2
"""The maximum number of live processes, including idle processes."""
MAX_MEMORY_PERCENT = 75
"""The system memory usage above which a new process evicts all idle processes."""
ONE_THREAD_ENV = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# By default glibc returns large blocks to the kernel, and every step incurs page faults.
MALLOC_ENV = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
# Even `Adam.step()` on CPU tensors initialises CUDA in a process that can see a GPU.
NO_GPU_ENV = {"CUDA_VISIBLE_DEVICES": ""}
# GPU workers preload nothing: an import may initialise the CUDA driver, which a fork cannot use.
GPU_ENVIRONMENT = WorkerEnvironment(gpus_visible=True)
CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")
PRELOAD_VARIABLE = "STAGEBENCH_PRELOAD"


def count_usable_cores() -> int:
    """Return the number of cores available to this process, within its container's quota."""
    core_count = len(get_cpu_affinity())
    with contextlib.suppress(OSError, ValueError):  # the cgroup has no CPU quota
        quota, period = map(int, CPU_QUOTA_PATH.read_text().split())
        core_count = min(core_count, math.ceil(quota / period))
    return core_count


class LocalExecutor(Executor):
    """Runs jobs on `worker_count` workers, by default one per core, and one more for GPU jobs."""

    def __init__(self, worker_count: int | None, environment: WorkerEnvironment) -> None:
        self._worker_count = worker_count or count_usable_cores()
        self._cpu_pool = _WorkerPool(self._worker_count, environment, PROCESSES_PER_WORKER)
        self._gpu_pool: _WorkerPool | None = None

    @property
    def worker_count(self) -> int:
        return self._worker_count

    def submit(self, job: Job[T], output_directory: Path | None = None) -> Future[T]:
        pool = self._cpu_pool
        if job.resources.gpu_count and not pool.is_closed:
            self._gpu_pool = self._gpu_pool or _WorkerPool(1, GPU_ENVIRONMENT, PROCESSES_PER_GPU)
            pool = self._gpu_pool
        return pool.submit(job, output_directory)

    def close(self) -> None:
        for pool in filter(None, (self._cpu_pool, self._gpu_pool)):
            pool.close()


class _WorkerPool:
    """The workers of one fork server. A thread waits for each running job."""

    def __init__(
        self, worker_count: int, environment: WorkerEnvironment, processes_per_worker: int
    ) -> None:
        self.is_closed = False
        self._max_idle_count = worker_count * (processes_per_worker - 1)
        self._server = ForkServer.acquire(_make_server_config(environment))
        self._idle_workers: list[tuple[Hashable, Connection]] = []
        """The (isolation key, connection) of each idle worker, the most recently used last."""
        self._thread_pool = ThreadPoolExecutor(worker_count)
        self._lock = threading.Lock()

    def submit(self, job: Job[T], output_directory: Path | None) -> Future[T]:
        self._require_open()
        return self._thread_pool.submit(self._run_job, job, output_directory)

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
        self._server.release()
        self._thread_pool.shutdown(cancel_futures=True)
        self._evict_idle_workers(0)

    def _run_job(self, job: Job[T], output_directory: Path | None) -> T:
        request, isolation_key = serialize_object((job, output_directory)), job.isolation_key
        for attempt_index in range(MAX_ATTEMPTS):
            worker_connection = self._acquire_worker(isolation_key, may_reuse=attempt_index == 0)
            try:
                worker_connection.send_bytes(request)
                reply = worker_connection.recv_bytes()
            except (EOFError, OSError):
                logger.debug(
                    "a worker died in attempt %d of a %s", attempt_index + 1, type(job).__name__
                )
                worker_connection.close()
                continue
            self._server.is_ready = True
            result, error, is_reusable = pickle.loads(reply)
            if is_reusable:
                with self._lock:
                    self._idle_workers.append((isolation_key, worker_connection))
            else:
                worker_connection.close()
            if error is not None:
                raise error
            return result
        raise WorkerDiedError(
            f"the job's worker died {MAX_ATTEMPTS} times. If out of memory, reduce --workers"
        )

    def _acquire_worker(self, isolation_key: Hashable, *, may_reuse: bool) -> Connection:
        with self._lock:
            self._require_open()
            for index, (idle_key, _) in reversed(list(enumerate(self._idle_workers))):
                if may_reuse and idle_key == isolation_key:
                    return self._idle_workers.pop(index)[1]
            is_low_on_memory = psutil.virtual_memory().percent > MAX_MEMORY_PERCENT
            self._evict_idle_workers(0 if is_low_on_memory else self._max_idle_count)
            if not self._server.is_alive:
                self._server.kill()
                self._server = ForkServer(self._server.config)
            return self._server.start_worker()

    def _evict_idle_workers(self, remaining_count: int) -> None:
        while len(self._idle_workers) > remaining_count:
            self._idle_workers.pop(0)[1].close()  # a worker exits when its connection closes

    def _require_open(self) -> None:
        if self.is_closed:
            raise Failure("the worker pool is closed")


def _make_server_config(environment: WorkerEnvironment) -> ForkServerConfig:
    # On macOS, a process that has imported torch is not safe to fork.
    may_preload = os.environ.get(PRELOAD_VARIABLE, "0" if sys.platform == "darwin" else "1") != "0"
    environment_variables = MALLOC_ENV | dict(os.environ)
    environment_variables |= ONE_THREAD_ENV if environment.single_threaded else {}
    environment_variables |= {} if environment.gpus_visible else NO_GPU_ENV
    return ForkServerConfig(environment.preload if may_preload else "", environment_variables)
