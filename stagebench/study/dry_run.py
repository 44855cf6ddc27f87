"""Estimate a study's training count and duration, without training or writing to the store."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from stagebench.cache import revalidation
from stagebench.cache.stored import StoredTrainings
from stagebench.errors import Error
from stagebench.options import Options
from stagebench.protocol.adaptive_tuner import count_max_tuning_trainings
from stagebench.protocol.ask_tell import run_procedure
from stagebench.protocol.confirmation import build_confirmation_specs
from stagebench.protocol.sequential_test import compute_minimum_cost, iterate_looks
from stagebench.records import formatting
from stagebench.records.base import ARMS
from stagebench.records.plan import FIRST_PAIRS, RARE_FAILURE_PAIRS, DryRunEstimate, Look, Plan
from stagebench.records.space import get_median_config
from stagebench.records.training import Result, Spec
from stagebench.storage.address import Address
from stagebench.storage.store import Store, translate_store_errors
from stagebench.storage.trainings import Training
from stagebench.study import first_look, resume
from stagebench.study.budget_tracker import BudgetTracker
from stagebench.study.deadline import Deadline
from stagebench.study.planner import PlannedFamily, PlannedStudy
from stagebench.study.progress import describe_limits
from stagebench.study.resume import StartingPoint


class _NotStoredError(Exception):
    """Raised when the protocol requests a training that cannot be reused."""


async def estimate_families(
    families: Sequence[PlannedFamily | Error], options: Options
) -> list[DryRunEstimate | list[DryRunEstimate] | Error]:
    """Return the estimates of each of a command's `families`, or its planning error."""
    study_count = sum(len(family.studies) for family in families if not isinstance(family, Error))

    async def estimate_family(family: PlannedFamily) -> DryRunEstimate | list[DryRunEstimate]:
        estimates = [await _estimate_study(study, options, study_count) for study in family.studies]
        return estimates if family.plan else estimates[0]

    return [
        family if isinstance(family, Error) else await estimate_family(family)
        for family in families
    ]


async def _estimate_study(
    planned_study: PlannedStudy, options: Options, study_count: int
) -> DryRunEstimate:
    """Replay the protocol with the stored results, and estimate the remaining trainings."""
    starting_point, stored_trainings = await _read_history(planned_study, options)
    plan = starting_point.plan
    seconds_per_training = _estimate_seconds_per_training(planned_study, plan, stored_trainings)
    if seconds_per_training and first_look.is_first_look_open(plan, options):
        plan = first_look.select_first_look(plan, options, seconds_per_training, study_count)
    max_pair_count = options.max_seeds or plan.looks[-1].pairs
    tracker = BudgetTracker(planned_study.budget, starting_point.ledger)
    replay = _Replay(replace(starting_point, plan=plan), stored_trainings, tracker)
    remaining_looks = replay.run_until_missing(max_pair_count)
    min_count = max_count = 0
    if remaining_looks:
        min_count = replay.count_min_trainings(remaining_looks[0])
        last_look = max(
            (look for look in remaining_looks if look.pairs <= min(FIRST_PAIRS, max_pair_count)),
            key=lambda look: look.pairs,
            default=remaining_looks[0],
        )
        max_count = replay.count_min_trainings(last_look) + count_max_tuning_trainings(
            plan, last_look
        )
    if planned_study.budget and remaining_looks:
        max_count = max(min_count, planned_study.budget - tracker.budget.spent_count)
    remarks = formatting.describe_eager_arms(plan)
    if first_look.is_first_look_open(plan, options):
        max_duration = formatting.format_duration(first_look.MAX_FORECAST_SECONDS)
        remarks.append(
            f"the first look moves to {RARE_FAILURE_PAIRS} pairs if they take under {max_duration}"
        )
    return DryRunEstimate(
        plan=plan,
        configs_per_arm=max(
            len({str(spec.config) for spec in replay.initial_specs if spec.arm == arm}) or 1
            for arm in ARMS
        ),
        reused=len(replay.result_by_key),
        to_train=(min_count, max_count),
        seconds=(
            round(min_count * seconds_per_training, 1),
            round(max_count * seconds_per_training, 1),
        )
        if seconds_per_training
        else None,
        spent=replay.spent_count,
        spent_seconds=round(replay.spent_seconds, 1),
        limits=describe_limits(options, Deadline(options)),
        remarks=tuple(remarks),
    )


async def _read_history(
    planned_study: PlannedStudy, options: Options
) -> tuple[StartingPoint, StoredTrainings]:
    address = Address.from_location(options.tracking_uri)
    if not address.exists:
        return StartingPoint(planned_study.plan), StoredTrainings()
    with translate_store_errors(address):
        store = Store(address)

        async def read_store(query: Callable[..., Any], *arguments: Any) -> Any:
            return query(store, *arguments)

        if undecided_match := await resume.find_undecided_study(read_store, planned_study, options):
            return undecided_match
        starting_point = resume.find_starting_point(store, planned_study, options)
        if options.fresh and not starting_point.resumed_study:
            return starting_point, StoredTrainings()
        return starting_point, await resume.find_stored_trainings(
            read_store, starting_point.plan, planned_study.backend
        )


class _Replay:
    """Runs the protocol on stored results, until it asks for a training that is not stored."""

    def __init__(
        self,
        starting_point: StartingPoint,
        stored_trainings: StoredTrainings,
        tracker: BudgetTracker,
    ) -> None:
        self._starting_point, self._stored_trainings = starting_point, stored_trainings
        self._resumed_id = starting_point.resumed_study.id if starting_point.resumed_study else None
        self._budget = tracker.budget
        self._budget.is_free = lambda spec: any(
            map(tracker.predates_study, self._find_trainings(spec))
        )
        tracker.reset_budget(stored_trainings, self._resumed_id)
        self.initial_specs = compute_minimum_cost(starting_point.plan).tuning_specs
        self.result_by_key: dict[str, Result] = {}
        self._missing_specs: list[Spec] = []
        self._confirmed_pair_count = 0
        resumed_trainings = [
            training for _, training in stored_trainings.list_study_trainings(self._resumed_id)
        ]
        self.spent_count = len(resumed_trainings)
        """The number of trainings that the resumed study has."""
        self.spent_seconds = sum(training.result.seconds for training in resumed_trainings)

    def run_until_missing(self, max_pair_count: int) -> list[Look]:
        """Return the looks from the first that needs a training, or none if the study ends."""
        plan, resumed_log = self._starting_point.plan, self._starting_point.resumed_log
        for look_index, procedure in enumerate(iterate_looks(plan, self._budget, resumed_log)):
            try:
                outcome = run_procedure(procedure, self._get_stored_results)
            except _NotStoredError:
                return list(plan.looks[look_index:])
            self._confirmed_pair_count = len(outcome.confirmation.seeds)
            is_limited = not outcome.is_next_look_affordable or (
                outcome.next_look and outcome.next_look.pairs > max_pair_count
            )
            if outcome.stop_reason or is_limited:
                break
        return []

    def count_min_trainings(self, look: Look) -> int:
        """Return the fewest trainings that complete `look`."""
        missing_count = len({spec.key for spec in self._missing_specs})
        confirmed_count = self._confirmed_pair_count
        if self._missing_specs[0].phase == "confirm":
            first_seed = self._starting_point.plan.first_seed
            confirmed_count = max(spec.seed for spec in self._missing_specs) - first_seed + 1
        return missing_count + 2 * max(0, look.pairs - confirmed_count)

    def _find_trainings(self, spec: Spec) -> list[Training]:
        is_deterministic = spec.arm not in self._stored_trainings.nondeterministic_arms
        return [
            training
            for training in self._stored_trainings.candidates.get(spec.key, ())
            if is_deterministic
            or revalidation.may_reuse_nondeterministic_result(
                training, self._starting_point.plan, self._resumed_id
            )
        ]

    def _get_stored_results(self, specs: Sequence[Spec]) -> list[Result]:
        for spec in specs:
            if trainings := self._find_trainings(spec):
                self.result_by_key[spec.key] = trainings[-1].result
        self._missing_specs = [spec for spec in specs if spec.key not in self.result_by_key]
        if self._missing_specs:
            raise _NotStoredError
        return [self.result_by_key[spec.key] for spec in specs]


def _estimate_seconds_per_training(
    planned_study: PlannedStudy, plan: Plan, stored_trainings: StoredTrainings
) -> float | None:
    """Return the wall-clock seconds per training when all workers are in use, or None.

    Use the backend's estimate, or else the mean duration of `stored_trainings`.
    """
    sample_specs = [
        spec
        for arm in ARMS
        for spec in build_confirmation_specs(
            plan, arm, get_median_config(plan.get_arm_plan(arm).space), range(16)
        )
    ]
    if (total_seconds := planned_study.backend.estimate_total_seconds(sample_specs)) is not None:
        mean_seconds = total_seconds / len(sample_specs)
    elif durations := [
        trainings[-1].result.seconds for trainings in stored_trainings.candidates.values()
    ]:
        mean_seconds = statistics.fmean(durations)
    else:
        return None
    return first_look.compute_wall_seconds(mean_seconds, planned_study.backend)
