"""The interfaces of a job and of an executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class ResourceRequest:
    """The resources that a job needs in addition to one worker."""

    gpu_count: int = 0


@dataclass(frozen=True)
class WorkerEnvironment:
    """The startup settings of the workers for jobs that request no GPU."""

    preload: str = ""
    """A module to import once, before the workers are forked."""
    single_threaded: bool = True
    gpus_visible: bool = False
    """True for code that selects its own device, as a user's script does."""


class Job(ABC, Generic[T]):
    """A unit of work. The job and its result are pickled for transfer between processes."""

    @abstractmethod
    def run(self, output_directory: Path | None) -> T:
        """Run the job. Files under `output_directory` appear at the same path in the submitter."""

    @property
    def resources(self) -> ResourceRequest:
        return ResourceRequest()

    @property
    def isolation_key(self) -> Hashable:
        """The key that two jobs must have in common to share a worker process."""
        return None

    def has_leaked_state(self) -> bool:
        """Return, in the worker and after `run`, whether the process must not run another job."""
        return False


@dataclass(frozen=True)
class FunctionJob(Job[T]):
    """A call of a function without arguments."""

    function: Callable[[], T]

    def run(self, output_directory: Path | None) -> T:
        return self.function()


class Executor(ABC):
    """Runs jobs in the order of submission, `worker_count` at a time."""

    @property
    @abstractmethod
    def worker_count(self) -> int: ...

    @abstractmethod
    def submit(self, job: Job[T], output_directory: Path | None = None) -> Future[T]:
        """Queue `job`. The future fails with `WorkerDiedError` if its worker dies repeatedly."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers immediately. Every unfinished future fails or is cancelled."""
