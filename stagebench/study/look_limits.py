"""Decide, after each look, whether a study's time, seed and training limits allow the next look."""

import time
from dataclasses import dataclass

from stagebench.protocol.priorities import StudyProgress
from stagebench.protocol.sequential_test import LookOutcome
from stagebench.records.log import Stop, StopReason
from stagebench.records.plan import FIRST_PAIRS
from stagebench.study.deadline import Deadline
from stagebench.study.first_look import WRITE_SECONDS
from stagebench.study.scheduler import StudyScheduler
from stagebench.study.state import StudyState
from stagebench.study.training_cache import TrainingCache

JUDGE_SECONDS = 0.002
"""The approximate seconds to read one training from the store."""
REPORT_SECONDS, RESERVE_FRACTION = 1, 0.05
"""The seconds reserved per study's report, and the time limit's fraction reserved for delays."""


@dataclass
class LookLimits:
    """The policy that enforces one study's time limit, `max_seeds` and budget."""

    state: StudyState
    cache: TrainingCache
    deadline: Deadline
    scheduler: StudyScheduler
    study_index: int
    max_seeds: int | None
    resumed_pair_count: int
    """The pair count that an earlier command reached in this study."""

    def __post_init__(self) -> None:
        self.look_deadline = self.deadline.strict_end_time
        """The monotonic time at which the running look is cancelled."""
        self.stop_on_timeout: Stop | None = None
        """The stop to report at `look_deadline`, or None if too few pairs exist for a verdict."""
        self._seconds_per_training: float | None = None
        self._reset_throughput_measurement()

    async def decide_stop(self, look: LookOutcome) -> Stop | None:
        """Return the stop record after `look`, or None once the next look may begin."""
        next_pair_count = look.next_look.pairs if look.next_look else None
        if next_pair_count and next_pair_count <= self.resumed_pair_count:
            return None
        primary_test, scheduler = look.confirmation.interim_test.test, self.scheduler
        if not next_pair_count or (
            look.stop_reason and not scheduler.goals.may_need_next_look(self.study_index, look)
        ):
            scheduler.record_progress(self.study_index, StudyProgress.from_look(look, primary_test))
            return Stop(reason=look.stop_reason or "last look", next_pairs=next_pair_count)
        look_seconds = self._estimate_next_look_seconds(look)
        scheduler.record_progress(
            self.study_index,
            StudyProgress.from_look(
                look, primary_test, look_seconds / (next_pair_count - primary_test.pairs)
            ),
        )
        limit_reason: StopReason = "time" if look.is_next_look_affordable else "budget"
        if self.max_seeds and next_pair_count > self.max_seeds:
            limit_reason = "max seeds"
        stop = Stop(
            reason=look.stop_reason or limit_reason,
            next_pairs=next_pair_count,
            next_seconds=None if look.stop_reason else round(look_seconds, 1),
        )
        if limit_reason != "time":
            return stop
        is_mandatory = next_pair_count <= self._mandatory_pair_count and not look.stop_reason
        if is_mandatory and self.stop_on_timeout is None:
            return None
        self.stop_on_timeout = stop
        if is_mandatory:
            return None
        return (
            None if await self._wait_until_scheduled(look, next_pair_count, look_seconds) else stop
        )

    @property
    def _mandatory_pair_count(self) -> int:
        """The pair count up to which looks ignore the default time limit."""
        return max(FIRST_PAIRS, self.state.plan.min_gate_pairs)

    async def _wait_until_scheduled(
        self, look: LookOutcome, next_pair_count: int, look_seconds: float
    ) -> bool:
        latest_start_time = self.deadline.strict_end_time
        if next_pair_count > FIRST_PAIRS and (look_deadline := self._compute_look_deadline(look)):
            self.look_deadline = look_deadline
            # A resumed study always starts its next look, even if the look spans several commands.
            is_first_new_look = len(look.confirmation.seeds) == self.resumed_pair_count
            latest_start_time = self.look_deadline - (0 if is_first_new_look else look_seconds)
            if time.monotonic() > latest_start_time and not is_first_new_look:
                return False
        priority = await self.scheduler.wait_until_scheduled(self.study_index, latest_start_time)
        self._reset_throughput_measurement()
        self.state.priority = priority or self.state.priority
        return priority is not None

    def _estimate_next_look_seconds(self, look: LookOutcome) -> float:
        """Estimate the next look's duration from the throughput of the last look that trained."""
        if trained_count := self.cache.trained_count - self._initial_trained_count:
            self._seconds_per_training = (
                time.monotonic() - self._measurement_start_time
            ) / trained_count
        self._reset_throughput_measurement()
        missing_specs = self.cache.find_missing_specs(look.next_specs)
        # Assume that tuning keeps its share of the trainings.
        tuning_count = sum(
            trial.seeds for trials in look.tried_configs.values() for trial in trials
        )
        tuning_factor = 1 + tuning_count / (2 * len(look.confirmation.seeds))
        if self._seconds_per_training is not None:
            return self._seconds_per_training * len(missing_specs) * tuning_factor
        training_seconds = (
            missing_specs and self.state.backend.estimate_total_seconds(missing_specs)
        ) or 0
        write_seconds = WRITE_SECONDS * len(missing_specs)
        return (training_seconds / self.scheduler.worker_share + write_seconds) * tuning_factor

    def _reset_throughput_measurement(self) -> None:
        self._measurement_start_time = time.monotonic()
        self._initial_trained_count = self.cache.trained_count

    def _compute_look_deadline(self, look: LookOutcome) -> float | None:
        if not (self.deadline.end_time and self.deadline.limit):
            return None
        training_count = len(self.state.used_keys) + len(look.next_specs)
        report_seconds = REPORT_SECONDS * (1 + self.scheduler.unfinished_count)
        reserved_seconds = report_seconds + JUDGE_SECONDS * training_count
        return self.deadline.end_time - reserved_seconds - RESERVE_FRACTION * self.deadline.limit
