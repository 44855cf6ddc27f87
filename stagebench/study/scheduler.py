"""Schedule the optional looks of a command's studies."""

import asyncio
import itertools
import math
import time

from stagebench.execution.job_queue import JobQueue
from stagebench.protocol.priorities import ContinuationGoals, StudyProgress

POLL_SECONDS = 0.2
"""The interval at which a waiting study polls for a free worker."""


class StudyScheduler:
    """A scheduler that resumes a waiting study when no study is running or a worker is idle."""

    def __init__(self, study_count: int, goals: ContinuationGoals, job_queue: JobQueue) -> None:
        self.goals = goals
        self._job_queue = job_queue
        self.unfinished_count = self._running_count = study_count
        self._progress_by_study: dict[int, StudyProgress] = {}
        self._waiting_futures: dict[int, asyncio.Future[bool]] = {}
        self._priority_counter = itertools.count(2)

    @property
    def worker_share(self) -> int:
        """The expected number of workers per running study."""
        return math.ceil(self._job_queue.executor.worker_count / max(1, self._running_count))

    def record_progress(self, study_index: int, progress: StudyProgress) -> None:
        self._progress_by_study[study_index] = progress

    async def wait_until_scheduled(
        self, study_index: int, latest_start_time: float | None
    ) -> int | None:
        """Return the priority of the study's next look, or None if the study must stop."""
        scheduling_future = self._waiting_futures[study_index] = (
            asyncio.get_running_loop().create_future()
        )
        self._pause_study()
        while not scheduling_future.done():
            await asyncio.wait([scheduling_future], timeout=POLL_SECONDS)
            if scheduling_future.done():
                break
            if latest_start_time is not None and time.monotonic() > latest_start_time:
                self._resume_study(study_index, is_scheduled=False)
            elif self._job_queue.has_free_worker and self._select_undecided_study() == study_index:
                self._resume_study(study_index, is_scheduled=True)
        return next(self._priority_counter) if scheduling_future.result() else None

    def unregister_study(self) -> None:
        self.unfinished_count -= 1
        self._pause_study()

    def _select_undecided_study(self) -> int | None:
        """Return the index of the undecided study to schedule next, or None.

        Decided studies are skipped, since the need for another look depends on the running studies.
        """
        undecided_indices = [
            study_index
            for study_index in sorted(self._waiting_futures)
            if not self._progress_by_study[study_index].is_finished
        ]
        return self.goals.select_next_study(self._progress_by_study, undecided_indices)

    def _pause_study(self) -> None:
        self._running_count -= 1
        if self._running_count or not self._waiting_futures:
            return
        waiting_indices = sorted(self._waiting_futures)
        selected_index = self.goals.select_next_study(self._progress_by_study, waiting_indices)
        for study_index in waiting_indices if selected_index is None else [selected_index]:
            self._resume_study(study_index, is_scheduled=selected_index is not None)

    def _resume_study(self, study_index: int, *, is_scheduled: bool) -> None:
        self._waiting_futures.pop(study_index).set_result(is_scheduled)
        self._running_count += 1
