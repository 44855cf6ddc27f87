"""Start the workers, then plan and run the study requests.

MLflow is imported lazily, so that its import overlaps with the workers' loading of torch and ideas.
"""

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from stagebench import interpreter
from stagebench.errors import Error, Failure
from stagebench.execution.base import Executor, WorkerEnvironment
from stagebench.execution.event_loop import run_coroutine
from stagebench.execution.job_queue import JobQueue
from stagebench.execution.local import LocalExecutor
from stagebench.options import Options
from stagebench.storage.address import Address
from stagebench.study.deadline import Deadline

if TYPE_CHECKING:
    from stagebench.study.command_runner import CommandRunner
    from stagebench.study.planner import PlannedFamily
    from stagebench.study.requests import FamilyRequest

Requests = Sequence["FamilyRequest | Error"]


@contextmanager
def start_workers(options: Options, environment: WorkerEnvironment) -> Iterator[JobQueue]:
    """Yield a queue for the executor that `options` selects, and stop its workers afterwards."""
    executor: Executor
    if options.cluster:
        from stagebench.execution.dask import DaskExecutor

        executor = DaskExecutor(options.cluster, environment, quiet=options.quiet)
    else:
        executor = LocalExecutor(options.workers, environment)
    with closing(executor):
        yield JobQueue(executor)


@interpreter.tune_interpreter()
def run_requests(
    requests: Requests | Callable[[], Awaitable[Requests]],
    options: Options,
    job_queue: JobQueue,
    *,
    dry_run: bool = False,
) -> list[Any]:
    """Return each request's study, family, estimate or error."""
    # Import before any thread starts: two threads that import the same modules may deadlock.
    from stagebench.study.planner import plan_requests

    deadline = Deadline(options)
    runners = list["CommandRunner"]()
    Address.from_location(options.tracking_uri)  # a malformed URI fails before any job runs

    async def make_plans() -> "list[PlannedFamily | Error]":
        try:
            async with asyncio.timeout_at(deadline.strict_end_time):
                resolved_requests = await requests() if callable(requests) else requests
                return await plan_requests(resolved_requests, options)
        except TimeoutError:
            raise Failure(
                "the time limit was reached while the study was being prepared, before any "
                "training. Increase --time-limit."
            ) from None

    async def run_command() -> list[Any]:
        planning_task = asyncio.create_task(make_plans())
        await asyncio.to_thread(importlib.import_module, "stagebench.study.command_runner")
        from stagebench.study.command_runner import CommandRunner
        from stagebench.study.dry_run import estimate_families

        if dry_run:
            return await estimate_families(await planning_task, options)
        runners.append(CommandRunner(options, job_queue, deadline))
        return await runners[0].run(planning_task)

    try:
        return run_coroutine(run_command())
    except KeyboardInterrupt as interruption:
        interruption.add_note(runners[0].describe_resume() if runners else "")
        raise
