"""Determine a study's starting point from the earlier studies in the store."""

from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stagebench import limits
from stagebench.backends.base import Backend
from stagebench.cache.stored import StoredTrainings, read_arm_records, select_candidates
from stagebench.errors import BadInput
from stagebench.options import Options
from stagebench.records.base import compute_json_digest
from stagebench.records.log import BudgetLedger, StudyLog
from stagebench.records.plan import FIRST_TUNING_SEED, Plan
from stagebench.records.source_code import SourceCode
from stagebench.storage import studies
from stagebench.storage.entries import REPORT
from stagebench.storage.store import Store
from stagebench.storage.studies import Study
from stagebench.study.hypothesis import compute_hypothesis_key, plan_repeated_look
from stagebench.study.planner import PlannedStudy
from stagebench.study.schedule import divide_budget

_INHERITED_FIELDS = ("salt", "first_seed", "looks", "looked_before", "forecast_seconds")
ReadStore = Callable[..., Awaitable[Any]]
"""An async callable that returns `query(store, *args)`, such as `StoreWriter.read`."""


@dataclass(frozen=True)
class StartingPoint:
    """The plan that a study starts with, and the earlier study to resume, if any."""

    plan: Plan
    resumed_study: Study | None = None
    resumed_log: StudyLog | None = None
    """The log of the looks that led to the resumed study's verdict."""
    ledger: BudgetLedger | None = None

    @property
    def resumed_pair_count(self) -> int:
        """The pair count of the resumed study's verdict, or 0 without a verdict."""
        return self.plan.looks[len(self.resumed_log.lineups) - 1].pairs if self.resumed_log else 0


def compute_request_key(plan: Plan, options: Options) -> str:
    """Return a digest that identifies a study's request, ignoring the values of its limits."""
    return compute_json_digest(
        plan.identity, options.fresh, options.replicate, bool(options.budget)
    )


async def find_stored_trainings(
    read_store: ReadStore, plan: Plan, backend: Backend
) -> StoredTrainings:
    arm_records = await read_store(read_arm_records, plan)
    return await select_candidates(arm_records, backend.find_changed_dependencies)


async def find_undecided_study(
    read_store: ReadStore, planned_study: PlannedStudy, options: Options
) -> tuple[StartingPoint, StoredTrainings] | None:
    """Return a study that stopped at a limit, if `options` allow resuming that study."""
    if starting_point := await read_store(_find_resumable_study, planned_study, options):
        stored_trainings = await find_stored_trainings(
            read_store, starting_point.plan, planned_study.backend
        )
        if starting_point.resumed_study.id not in stored_trainings.outdated_study_ids:
            return starting_point, stored_trainings
    return None


def find_starting_point(
    store: Store, planned_study: PlannedStudy, options: Options
) -> StartingPoint:
    """Return the starting point of an interrupted study, or otherwise of a new study."""
    plan = planned_study.plan
    earlier_study = _find_latest_study(store, planned_study, options)
    resumed_study = (
        earlier_study if earlier_study and (options.resume or not earlier_study.finished) else None
    )
    if resumed_study and resumed_study.has_artifact(studies.PLAN):
        plan = _inherit_plan_fields(resumed_study, plan)
    elif options.replicate:
        plan = _assign_unused_seeds(store, plan)
    elif options.seeds and _has_different_earlier_looks(store, planned_study):
        plan = plan_repeated_look(plan, options.seeds, options.max_seeds)
        divide_budget(plan, planned_study.budget, 1)  # the scheduled look may have more pairs
    if earlier_study:
        plan = _restore_cache_keys(earlier_study, plan, planned_study.backend)
    ledger = _read_ledger(resumed_study)
    if ledger and ledger.limit > (planned_study.budget or 0):
        ledger = None  # the trainings so far may exceed a smaller budget, so they count as reused
    return StartingPoint(plan, resumed_study, ledger=ledger)


def _read_ledger(study: Study | None) -> BudgetLedger | None:
    if study and study.has_artifact(studies.LEDGER):
        return study.read_record(studies.LEDGER, BudgetLedger)
    return None


def _find_resumable_study(
    store: Store, planned_study: PlannedStudy, options: Options
) -> StartingPoint | None:
    earlier_study = _find_latest_study(store, planned_study, options)
    if not (earlier_study and earlier_study.finished and earlier_study.has_artifact(REPORT)):
        return None
    stop = earlier_study.record.bench_report.stop
    if not (stop and stop.is_resumable and stop.next_pairs):
        return None
    if planned_study.plan.requires_resume_id and not options.resume and stop.reason != "budget":
        return None
    if stop.next_pairs > (options.max_seeds or limits.MAX_SEED_COUNT) and not options.resume:
        return None
    plan = _restore_cache_keys(
        earlier_study,
        _inherit_plan_fields(earlier_study, planned_study.plan),
        planned_study.backend,
    )
    log = earlier_study.read_record(studies.LOG, StudyLog)
    return StartingPoint(plan, earlier_study, log, _read_ledger(earlier_study))


def find_earlier_evidence(study: Study, plan: Plan, sibling_ids: Container[str]) -> list[str]:
    """Return the sorted evidence labels of finished studies of the same idea and track.

    Deleted studies are included. The same command's studies, in `sibling_ids`, are excluded.
    """
    topic_key = studies.compute_topic_key(plan.idea.name, plan.track)
    topic_studies = studies.search_studies(study.store, include_deleted=True, topic=topic_key)
    evidence_labels = {
        topic_study.labels.evidence
        for topic_study in topic_studies
        if topic_study.finished and topic_study.id not in sibling_ids
    }
    return sorted(filter(None, evidence_labels))


def find_other_p_values(store: Store, request_keys: Container[str | None]) -> list[float]:
    """Return the p-values of the finished studies whose request is not in `request_keys`."""
    study_p_values = studies.collect_study_p_values(studies.search_studies(store)).items()
    return list(
        dict(
            identity_and_p_value
            for study, identity_and_p_value in study_p_values
            if study.labels.request not in request_keys
        ).values()
    )


def _find_latest_study(store: Store, planned_study: PlannedStudy, options: Options) -> Study | None:
    """Return the latest study with the same request key that is not running.

    An interrupted study takes precedence over a finished study.
    """
    request_key = compute_request_key(planned_study.plan, options)
    if options.resume:
        study = studies.find_study(store, options.resume)
        if study.labels.request != request_key:
            raise BadInput(
                f"study {study.id} used other arms or options, or another version of stagebench, "
                "so it cannot be resumed: start a new study without --resume"
            )
        if study.status == "RUNNING":
            raise BadInput(f"study {study.id} is still running")
        return study
    requires_resume_id = planned_study.plan.requires_resume_id
    if requires_resume_id and not options.budget:
        return None
    writable_experiment_ids = store.experiments.get_ids("studies", writable=True)
    candidate_studies = [
        study
        for study in studies.search_studies(store, request=request_key)
        if study.experiment_id in writable_experiment_ids
    ]
    was_interrupted = candidate_studies and candidate_studies[-1].status == "KILLED"
    if requires_resume_id and was_interrupted and not options.fresh:
        study_id = candidate_studies[-1].id
        raise BadInput(
            f"study {study_id} was interrupted after spending part of this budget: continue it "
            f"with --resume {study_id}, or start a new study with --fresh"
        )
    candidate_studies = [
        study
        for study in candidate_studies
        if (study.finished if requires_resume_id else study.status != "RUNNING")
    ]
    return min(reversed(candidate_studies), key=lambda study: study.finished, default=None)


def _inherit_plan_fields(earlier_study: Study, plan: Plan) -> Plan:
    stored_plan = earlier_study.read_record(studies.PLAN, Plan)
    return plan.model_copy(
        update={field_name: getattr(stored_plan, field_name) for field_name in _INHERITED_FIELDS}
    )


def _restore_cache_keys(earlier_study: Study, plan: Plan, backend: Backend) -> Plan:
    with suppress(BadInput):  # the study's artifacts are missing
        return backend.restore_cache_keys(plan, earlier_study.read_record(studies.PLAN, Plan))
    return plan


def _assign_unused_seeds(store: Store, plan: Plan) -> Plan:
    """Return `plan` with seeds above those that any study on the track has used or reserved."""
    seed_range_ends = [study.labels.seeds_end for study in _find_track_studies(store, plan)]
    first_seed = max(limits.MAX_SEED_COUNT, *seed_range_ends) if seed_range_ends else 0
    if FIRST_TUNING_SEED - len(plan.seeds) < first_seed < FIRST_TUNING_SEED + limits.MAX_SEED_COUNT:
        first_seed = FIRST_TUNING_SEED + limits.MAX_SEED_COUNT
    return plan.model_copy(update={"first_seed": first_seed})


def _has_different_earlier_looks(store: Store, planned_study: PlannedStudy) -> bool:
    """Return whether the first test of this hypothesis used other looks than `planned_study`."""
    plan, hypothesis_key = planned_study.plan, planned_study.hypothesis_key
    for study in _find_track_studies(store, plan):
        if study.labels.was_tested and study.labels.hypothesis_key in (hypothesis_key, None):
            with suppress(BadInput):  # the study's artifacts are missing
                stored_plan = study.read_record(studies.PLAN, Plan)
                if (
                    study.labels.hypothesis_key or _recompute_hypothesis_key(study, stored_plan)
                ) == hypothesis_key:
                    return stored_plan.looks != plan.looks
    return False


def _recompute_hypothesis_key(study: Study, plan: Plan) -> str | None:
    """Recompute the hypothesis key of `study`, which storage format 1 did not record."""
    if not study.has_artifact(studies.SOURCE_CODE):
        return None
    return compute_hypothesis_key(plan, study.read_record(studies.SOURCE_CODE, SourceCode))


def _find_track_studies(store: Store, plan: Plan) -> list[Study]:
    all_studies = studies.search_studies(store, include_deleted=True)
    return [
        study
        for study in all_studies
        if study.labels.track == plan.track and not study.labels.imported
    ]
