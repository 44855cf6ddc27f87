"""The event loop's interface to an executor: a priority queue that keeps every worker busy."""

import asyncio
import heapq
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from stagebench.execution.base import Executor, Job, ResourceRequest

T = TypeVar("T")
logger = logging.getLogger(__name__)

JOBS_PER_WORKER = 2
"""One job runs and one is queued in the executor, so that no worker waits for the event loop."""


@dataclass
class JobGroup:
    """Jobs that share a priority and are cancelled together. A lower priority runs first."""

    priority: int = 0
    is_cancelled: bool = False
    """Whether the group's queued jobs are discarded. Running jobs run to completion."""


current_group: ContextVar[JobGroup | None] = ContextVar("current_group", default=None)
"""The group of the jobs that the current task submits."""


@dataclass(order=True)
class _QueueEntry:
    sort_key: tuple[int, int]
    group: JobGroup = field(compare=False)
    job: Job[Any] = field(compare=False)
    output_directory: Path | None = field(compare=False)
    future: asyncio.Future[Any] = field(compare=False)


class JobQueue:
    """A priority queue of jobs that the executor has no capacity for yet. Not thread-safe.

    Only the event loop's thread may call its methods.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._waiting_entries: dict[ResourceRequest, list[_QueueEntry]] = defaultdict(list)
        self._in_flight_counts: Counter[ResourceRequest] = Counter()
        self._shared_futures: dict[Hashable, asyncio.Future[Any]] = {}
        self._sequence_counter = itertools.count()

    @property
    def has_free_worker(self) -> bool:
        is_empty = not any(self._waiting_entries.values())
        return is_empty and self._in_flight_counts.total() < self.executor.worker_count

    def submit(self, job: Job[T], output_directory: Path | None = None) -> asyncio.Future[T]:
        return self._enqueue_job(job, output_directory, current_group.get() or JobGroup())

    def submit_once(self, key: Hashable, job: Job[T]) -> asyncio.Future[T]:
        """Submit `job` outside the current group. All calls with the same `key` share one run."""
        if key not in self._shared_futures:
            self._shared_futures[key] = self._enqueue_job(job, None, JobGroup())
        return asyncio.shield(self._shared_futures[key])

    def _enqueue_job(
        self, job: Job[T], output_directory: Path | None, group: JobGroup
    ) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        sort_key = group.priority, next(self._sequence_counter)
        entry = _QueueEntry(sort_key, group, job, output_directory, loop.create_future())
        heapq.heappush(self._waiting_entries[job.resources], entry)
        # Deferred, so that the jobs of one iteration of the loop start in the order of priority.
        loop.call_soon(self._dispatch_jobs, job.resources)
        return entry.future

    def _dispatch_jobs(self, resources: ResourceRequest) -> None:
        waiting_entries, loop = self._waiting_entries[resources], asyncio.get_running_loop()
        while (
            waiting_entries
            and self._in_flight_counts[resources] < JOBS_PER_WORKER * self.executor.worker_count
        ):
            entry = heapq.heappop(waiting_entries)
            if entry.group.is_cancelled or entry.future.cancelled():
                entry.future.cancel()
                continue
            logger.debug("submitting a %s", type(entry.job).__name__)
            try:
                executor_future = self.executor.submit(entry.job, entry.output_directory)
            except Exception as error:
                entry.future.set_exception(error)
                continue
            self._in_flight_counts[resources] += 1
            executor_future.add_done_callback(partial(self._notify_loop, loop, entry))

    def _notify_loop(
        self, loop: asyncio.AbstractEventLoop, entry: _QueueEntry, executor_future: Future[Any]
    ) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(self._complete_job, entry, executor_future)

    def _complete_job(self, entry: _QueueEntry, executor_future: Future[Any]) -> None:
        self._in_flight_counts[entry.job.resources] -= 1
        if executor_future.cancelled() or entry.future.cancelled():
            entry.future.cancel()
        elif error := executor_future.exception():
            entry.future.set_exception(error)
        else:
            entry.future.set_result(executor_future.result())
        # Deferred, so that a task that receives an exception can cancel its other jobs first.
        asyncio.get_running_loop().call_soon(self._dispatch_jobs, entry.job.resources)
