"""The queue's order, cancellation and sharing, on real workers."""

import asyncio
import os
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from stagebench.execution.base import FunctionJob
from stagebench.execution.event_loop import run_coroutine
from stagebench.execution.job_queue import JobGroup, JobQueue, current_group
from workers import FunctionExecutor


@pytest.fixture
def queue():
    with closing(FunctionExecutor(1, "json")) as executor:
        yield JobQueue(executor)


def submit_in_group(queue, group, function):
    current_group.set(group)
    return queue.submit(FunctionJob(function))


def test_jobs_start_in_priority_then_submission_order(queue):
    async def get_start_times():
        groups = map(JobGroup, (2, 1, 2, 0, 1))
        return await asyncio.gather(
            *(submit_in_group(queue, group, time.monotonic) for group in groups)
        )

    start_times = run_coroutine(get_start_times())
    assert sorted(range(5), key=start_times.__getitem__) == [3, 1, 4, 0, 2]


def test_cancelled_group_completes_only_started_jobs(queue):
    async def cancel_after_first_job():
        group = JobGroup()
        futures = [
            submit_in_group(queue, group, Path(str(job_index)).touch) for job_index in range(9)
        ]
        await futures[0]
        group.is_cancelled = True
        await asyncio.wait(futures)
        return [not future.cancelled() for future in futures]

    has_run = run_coroutine(cancel_after_first_job())
    assert has_run == [Path(str(job_index)).exists() for job_index in range(9)]
    assert (has_run[:2], any(has_run[4:]), queue.has_free_worker) == ([True, True], False, True)


def test_deduplicated_job_runs_once_despite_cancelled_waiter(queue):
    async def submit_duplicate_jobs():
        futures = [queue.submit_once("key", FunctionJob(time.monotonic)) for _ in range(3)]
        futures.pop(0).cancel()
        return await asyncio.gather(*futures)

    assert len(set(run_coroutine(submit_duplicate_jobs()))) == 1


def test_coroutine_runs_inside_a_running_event_loop():
    async def call_from_notebook():
        return run_coroutine(asyncio.sleep(0, "result"))

    assert asyncio.run(call_from_notebook()) == "result"


def test_worker_is_shared_only_by_jobs_with_equal_isolation_key(queue):
    @dataclass(frozen=True)
    class KeyedJob(FunctionJob):
        isolation_key: str = ""

    worker_pids = [
        queue.executor.submit(KeyedJob(os.getpid, job_key)).result() for job_key in "aba"
    ]
    assert worker_pids[0] == worker_pids[2] != worker_pids[1]
