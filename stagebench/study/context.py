"""The objects that the studies of one command share."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from stagebench.options import Options
from stagebench.storage.launcher import Launcher
from stagebench.storage.recorder import TrainingRecorder
from stagebench.storage.studies import Study
from stagebench.storage.writer import StoreWriter
from stagebench.study.deadline import Deadline
from stagebench.study.progress import Progress
from stagebench.study.scheduler import StudyScheduler
from stagebench.study.training_cache import TrainingCache


@dataclass(frozen=True)
class RunContext:
    options: Options
    deadline: Deadline
    writer: StoreWriter
    recorder: TrainingRecorder
    cache: TrainingCache
    progress: Progress
    scheduler: StudyScheduler
    launcher: Launcher | None
    study_count: int
    has_history: bool
    """Whether the store existed before this command."""
    opened_studies: list[Future[Study]] = field(default_factory=list)
