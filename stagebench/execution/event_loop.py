"""Run a coroutine from synchronous code, even if an event loop is running, as in a notebook."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any, TypeVar

T = TypeVar("T")
logger = logging.getLogger(__name__)


def run_coroutine(coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of `coroutine`, which runs on a new event loop in a dedicated thread.

    `KeyboardInterrupt` cancels `coroutine` at an `await`, waits for its cleanup, and is re-raised.
    """
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread_pool:
        # After a study has failed, nothing awaits the errors of its other jobs.
        loop.set_exception_handler(_log_unhandled_error)
        task = loop.create_task(coroutine)
        loop_future = thread_pool.submit(_run_until_complete, loop, task)
        try:
            return loop_future.result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            wait([loop_future])
            raise


async def gather_in_order(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await `awaitables` concurrently. If several fail, raise the first error in input order."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return [await task for task in tasks]
    finally:
        for task in tasks:
            task.cancel()


def _run_until_complete(loop: asyncio.AbstractEventLoop, task: asyncio.Task[T]) -> T:
    try:
        return loop.run_until_complete(task)
    finally:
        if remaining_tasks := asyncio.all_tasks(loop):
            for remaining_task in remaining_tasks:
                remaining_task.cancel()
            loop.run_until_complete(asyncio.wait(remaining_tasks))


def _log_unhandled_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    logger.debug("%s", context["message"], exc_info=context.get("exception"))
