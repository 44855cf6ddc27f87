"""Write to the store in a background thread, concurrently with training."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from stagebench.execution.base import FunctionJob, WorkerEnvironment
from stagebench.execution.local import LocalExecutor
from stagebench.storage.address import Address
from stagebench.storage.store import Store, translate_store_errors

T = TypeVar("T")
MAX_CONCURRENT_WRITES = 8
"""The maximum number of concurrent writes to a tracking server. SQLite writes are sequential."""


class StoreWriter:
    """A FIFO queue of store operations. Trainings are written to a server concurrently."""

    def __init__(self, address: Address) -> None:
        self.failure: Future[None] = Future()
        """A future that receives the exception of the first `submit_write` action that fails."""
        self._address, self._serial_executor = address, ThreadPoolExecutor(1)
        self._thread_pool = (
            ThreadPoolExecutor(MAX_CONCURRENT_WRITES) if address.file is None else None
        )
        self._pending_writes: list[Future[None]] = []
        self._process_pool: LocalExecutor | None = None
        self._lock = threading.Lock()

    def open_store(self) -> None:
        """Start opening or creating the store in the background."""
        self._store_future = self.submit(Store, self._address, writing=True)

    @property
    def store(self) -> Store:
        return self._store_future.result()

    async def submit_and_wait(self, operation: Callable[..., T], *args: Any) -> T:
        """Return the result of `operation`, which runs even if the awaiting task is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self.submit(operation, *args)))

    async def read(self, query: Callable[..., T], *args: Any) -> T:
        """Return `query(store, *args)`, executed after all previously submitted writes."""
        return await self.submit_and_wait(lambda: query(self.store, *args))

    def submit(self, operation: Callable[..., T], *args: Any, **kwargs: Any) -> Future[T]:
        def run_in_order() -> T:
            wait(self._pending_writes)
            self._pending_writes.clear()
            with translate_store_errors(self._address):
                return operation(*args, **kwargs)

        return self._serial_executor.submit(run_in_order)

    def submit_write(self, operation: Callable[..., None], *args: Any) -> None:
        """Submit `operation` without blocking. After a write fails, later writes are dropped."""
        self.submit(self._run_unless_failed, operation, *args)

    def submit_concurrent_write(self, operation: Callable[..., None], *args: Any) -> None:
        """Submit `operation` without blocking, allowing overlap with other concurrent writes."""
        if (thread_pool := self._thread_pool) is None:
            return self.submit_write(operation, *args)

        def start_write() -> None:
            self._pending_writes.append(
                thread_pool.submit(self._run_unless_failed, operation, *args)
            )

        self._serial_executor.submit(start_write)
        return None

    def write_in_bulk(self, write_operation: Callable[[Store], T]) -> T:
        """Execute `write_operation` for a bulk write, in a worker process if the store is a server.

        Each write is CPU-bound in MLflow's client.
        """
        # On Databricks, only this process may have the credentials.
        if self._address.file or self._address.uri.startswith("databricks"):
            return write_operation(self.store)
        with self._lock:
            self._process_pool = self._process_pool or LocalExecutor(
                MAX_CONCURRENT_WRITES, WorkerEnvironment(__name__)
            )
        job = partial(_write_as_owner, self.store.owner, self._address, write_operation)
        return self._process_pool.submit(FunctionJob(job)).result()

    def close(self) -> None:
        self.submit(lambda: None).result()
        for executor in filter(None, (self._serial_executor, self._thread_pool)):
            executor.shutdown()
        if self._process_pool:
            self._process_pool.close()

    def _run_unless_failed(self, operation: Callable[..., None], *args: Any) -> None:
        try:
            with translate_store_errors(self._address):
                if not self.failure.done():
                    operation(*args)
        except Exception as error:
            with suppress(InvalidStateError):  # another write has already failed
                self.failure.set_exception(error)


_open_cached_store = cache(Store)


def _write_as_owner(owner: str, address: Address, write_operation: Callable[[Store], T]) -> T:
    """Execute `write_operation` in a worker process, tagging the runs with `owner`."""
    with translate_store_errors(address):
        store = _open_cached_store(address)
        store.owner = owner
        return write_operation(store)
