"""Cache training results across studies, so that each spec is trained and recorded at most once."""

import asyncio
import logging
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stagebench.cache.dependencies import DependencyMonitor
from stagebench.cache.stored import StoredTrainings
from stagebench.execution.job_queue import JobGroup, current_group
from stagebench.records.base import ARMS
from stagebench.records.training import FAILED_CHECKSUM, Result, Spec
from stagebench.storage.recorder import FinishedJob, TrainingRecorder
from stagebench.storage.trainings import Training
from stagebench.study.progress import Progress
from stagebench.study.reuse import ReusePolicy
from stagebench.study.state import StudyState

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _PendingJob:
    """A queued or running training job, which is cancelled when `waiter_count` reaches 0."""

    group: JobGroup
    task: asyncio.Task[None]
    waiter_count: int = 0


class TrainingCache:
    """The training results and pending jobs that the studies of one command share."""

    def __init__(
        self,
        recorder: TrainingRecorder,
        reuse_policy: ReusePolicy,
        progress: Progress,
        output_root: Path,
    ) -> None:
        self._recorder = recorder
        self._reuse_policy = reuse_policy
        self._progress = progress
        self._output_root = output_root
        self._dependency_monitor = DependencyMonitor()
        self._result_by_key: dict[str, Result] = {}
        self._reused_training_by_key: dict[str, Training] = {}
        self._pending_jobs: dict[str, _PendingJob] = {}
        self.trained_count = 0

    def register_study(self, state: StudyState, stored_trainings: StoredTrainings) -> None:
        """Register `stored_trainings` for reuse. Call before `get_results` for `state.plan`."""
        for arm in ARMS:
            dependencies = state.backend.get_preflight_dependencies(arm)
            self._dependency_monitor.check_dependencies(
                state.plan.get_cache_key(arm), dependencies, state.worker_share
            )
        self._reuse_policy.add_stored_trainings(state, stored_trainings)
        state.budget_tracker.budget.is_free = partial(self.is_free, state)
        state.budget_tracker.reset_budget(stored_trainings, state.resumed_id)

    async def get_results(self, state: StudyState, specs: Sequence[Spec]) -> list[Result]:
        """Return a result for each of `specs`, from the store, another study or a new training."""
        new_specs = [spec for spec in specs if spec.key not in state.used_specs[spec.arm]]
        for spec, training in await self._reuse_policy.select_trainings(
            state, self._find_uncached_specs(new_specs)
        ):
            if self._find_uncached_specs([spec]) and self._recorder.reuse_stored_training(
                spec, training
            ):
                self._result_by_key[spec.key] = training.result
                self._reused_training_by_key[spec.key] = training
        self._reuse_policy.explain_retraining(state, self._find_uncached_specs(new_specs))
        self._start_jobs(state, new_specs)
        while pending_jobs := {
            self._pending_jobs[spec.key] for spec in specs if spec.key in self._pending_jobs
        }:
            await self._wait_for_jobs(pending_jobs)
            # Another study's job may have been cancelled just before this study began to wait.
            self._start_jobs(state, self._find_uncached_specs(new_specs))
        for spec in new_specs:
            state.used_specs[spec.arm][spec.key] = spec
        # Persist the plan before any result is returned.
        study = await asyncio.shield(asyncio.wrap_future(state.study))
        self._recorder.link_trainings(
            study, [spec for spec in new_specs if spec.key not in state.trained_keys]
        )
        return [self._result_by_key[spec.key] for spec in specs]

    def is_free(self, state: StudyState, spec: Spec) -> bool:
        """Return whether `spec` is known to be reusable from before the study began."""
        training = self._reused_training_by_key.get(spec.key)
        if training is None and self._find_uncached_specs([spec]):
            training = self._reuse_policy.find_validated_training(state, spec)
        return training is not None and state.budget_tracker.predates_study(training)

    def find_missing_specs(self, specs: Iterable[Spec]) -> list[Spec]:
        """Return the `specs` that have no result, pending job or stored candidate."""
        return [
            spec
            for spec in self._find_uncached_specs(specs)
            if not self._reuse_policy.has_candidate(spec)
        ]

    def _find_uncached_specs(self, specs: Iterable[Spec]) -> list[Spec]:
        """Return the `specs` that are neither finished nor pending, deduplicated by key."""
        uncached_specs = (
            spec
            for spec in specs
            if spec.key not in self._result_by_key and spec.key not in self._pending_jobs
        )
        return list({spec.key: spec for spec in uncached_specs}.values())

    def _start_jobs(self, state: StudyState, new_specs: Sequence[Spec]) -> None:
        missing_specs = self._find_uncached_specs(new_specs)
        spec_partitions = (
            state.backend.partition(missing_specs, state.worker_share) if missing_specs else []
        )
        duration_estimates = [state.backend.estimate_seconds(specs) for specs in spec_partitions]
        self._progress.record_request(
            state.plan, state.label, new_specs, len(missing_specs), duration_estimates
        )
        for specs in spec_partitions:
            job_group = JobGroup(state.priority)
            job = _PendingJob(
                job_group, asyncio.create_task(self._train_specs(state, specs, job_group))
            )
            self._pending_jobs |= {spec.key: job for spec in specs}

    async def _wait_for_jobs(self, pending_jobs: set[_PendingJob]) -> None:
        for job in pending_jobs:
            job.waiter_count += 1
            job.group.is_cancelled = False
        try:
            await asyncio.gather(*(asyncio.shield(job.task) for job in pending_jobs))
        finally:
            for job in pending_jobs:
                job.waiter_count -= 1
                job.group.is_cancelled = job.waiter_count == 0

    async def _train_specs(
        self, state: StudyState, specs: Sequence[Spec], job_group: JobGroup
    ) -> None:
        current_group.set(job_group)
        plan, backend, cache_key = state.plan, state.backend, specs[0].code
        estimated_seconds = backend.estimate_seconds(specs)
        output_directory = self._output_root / uuid.uuid4().hex
        try:
            results = await backend.train_or_diverge(plan, specs, output_directory)
            for result in results:
                self._dependency_monitor.check_dependencies(
                    cache_key, result.dependencies, backend.jobs.executor.worker_count
                )
        except BaseException as error:
            self._progress.record_dropped_job(len(specs), estimated_seconds)
            if isinstance(error, asyncio.CancelledError):
                return
            raise
        finally:
            for spec in specs:
                del self._pending_jobs[spec.key]
        logger.debug("trained %d, starting with the %s", len(specs), specs[0])
        generation = self._reuse_policy.get_generation(cache_key)
        self._recorder.record_job(
            FinishedJob(plan, state.study, specs, results, output_directory, generation)
        )
        self.trained_count += len(specs)
        state.trained_keys.update(spec.key for spec in specs)
        for spec, result in zip(specs, results, strict=True):
            self._result_by_key[spec.key] = Result(
                result.scores, without_blocks=result.without_blocks, seconds=result.seconds
            )
        if engine_notice := results[0].remark:
            arm_name = plan.get_arm_plan(specs[0].arm).name
            self._progress.print_message_once(
                f"{arm_name}: {engine_notice}",
                (cache_key, specs[0].phase, results[0].checksum == FAILED_CHECKSUM),
            )
        self._progress.record_finished_job(len(specs), estimated_seconds, results[0].seconds)
