"""Retrain a stored study from its stored sources, and compare the scores."""

import math
from collections.abc import Sequence
from pathlib import Path

from stagebench import interpreter
from stagebench.backends.torch.backend import TorchBackend
from stagebench.backends.torch.jobs import WORKER_ENVIRONMENT
from stagebench.backends.torch.setup import Request
from stagebench.errors import BadInput, CacheKeyChangedError
from stagebench.execution.event_loop import gather_in_order, run_coroutine
from stagebench.options import Options
from stagebench.protocol.ask_tell import AskTell
from stagebench.records import formatting
from stagebench.records.base import ARMS, Arm
from stagebench.records.comparison import Comparison
from stagebench.records.log import StudyLog
from stagebench.records.plan import Plan
from stagebench.records.reproduction import Reproduction
from stagebench.records.source_code import SourceCode
from stagebench.records.training import Result, Spec
from stagebench.reporting.judge import StoredTrainings, repeat_tests, run_repeated_tests
from stagebench.storage import families, studies
from stagebench.storage.address import Address
from stagebench.storage.store import Store, translate_store_errors
from stagebench.storage.studies import Study
from stagebench.study.launch import start_workers
from stagebench.study.progress import Progress
from stagebench.study.provenance import get_package_versions
from stagebench.tables.rereading import reload_track_data

RELATIVE_TOLERANCE = 1e-6
"""Two scores match if their relative difference is at most this value."""


def load_reproducible_studies(entry_name: str, tracking_uri: str | Path | None) -> list[Study]:
    """Return the named study or family's studies. Raise BadInput if any has no source code."""
    address = Address.from_location(tracking_uri)
    with translate_store_errors(address):
        study_or_family = families.find_study_or_family(Store(address), entry_name)
        member_studies = (
            study_or_family.studies
            if isinstance(study_or_family, families.Family)
            else [study_or_family]
        )
        for study in member_studies:
            if not study.has_artifact(studies.SOURCE_CODE):
                provenance = (
                    "imported" if study.labels.imported else f"made by `{study.record.how_to_run}`"
                )
                raise BadInput(
                    f"the store has no source code for study {study.id}, which was {provenance}"
                )
        return member_studies


@interpreter.tune_interpreter()
def reproduce_study(
    study: Study, *, track: str | Path | None, workers: int | None, quiet: bool
) -> Reproduction:
    with translate_store_errors(study.store.address):
        report, plan = study.record, study.read_record(studies.PLAN, Plan)
        study_log, stored_trainings = (
            study.read_record(studies.LOG, StudyLog),
            StoredTrainings(study),
        )
        source_code = reload_track_data(study.read_record(studies.SOURCE_CODE, SourceCode), track)
    # Replay the tests, so that `stored_trainings` records the specs that the verdict depends on.
    run_repeated_tests(plan, study_log, stored_trainings)
    specs = list(stored_trainings.requested_specs.values())
    options = Options(workers=workers, quiet=quiet)
    with (
        start_workers(options, WORKER_ENVIRONMENT) as job_queue,
        Progress(job_queue.executor.worker_count, options) as progress,
    ):
        retrainer = _Retrainer(TorchBackend(job_queue, options, source_code), plan, progress)
        retrained_results, comparison = run_coroutine(retrainer.retrain_and_judge(specs, study_log))
    relative_differences = list(
        map(_compute_relative_difference, stored_trainings(specs), retrained_results)
    )
    stored_versions, current_versions = report.notes.versions, get_package_versions()
    return Reproduction(
        study_id=study.id,
        matches=max(relative_differences) <= RELATIVE_TOLERANCE,
        trainings=len(relative_differences),
        differing=sum(difference > RELATIVE_TOLERANCE for difference in relative_differences),
        largest_gap=max(relative_differences),
        same_verdict=comparison.practical_verdict == report.practical_verdict,
        stored=formatting.format_look(report.comparison),
        now=formatting.format_look(comparison),
        versions={
            package_name: (stored_versions[package_name], current_versions[package_name])
            for package_name in stored_versions
            if current_versions.get(package_name, stored_versions[package_name])
            != stored_versions[package_name]
        },
    )


class _Retrainer:
    """A runner that retrains each spec once, with the same verification as a study."""

    def __init__(self, backend: TorchBackend, plan: Plan, progress: Progress) -> None:
        self._backend = backend
        self._plan = plan
        self._progress = progress
        self._result_by_key: dict[str, Result] = {}

    async def retrain_and_judge(
        self, specs: Sequence[Spec], study_log: StudyLog
    ) -> tuple[list[Result], Comparison]:
        search_spaces = {arm: self._plan.get_arm_plan(arm).space for arm in ARMS}
        await self._backend.run_preflight(
            search_spaces, {arm: _make_engine_request(self._plan, arm) for arm in ARMS}
        )
        results = await self._get_results(specs)
        # If the new scores differ, the test may request a challenger that the study did not train.
        protocol = AskTell(repeat_tests(self._plan, study_log))
        while (requested_specs := protocol.ask()) is not None:
            protocol.tell(await self._get_results(requested_specs))
        return results, protocol.outcome[2]

    async def _get_results(self, specs: Sequence[Spec]) -> list[Result]:
        for arm in ARMS:
            missing_specs = [
                spec for spec in specs if spec.arm == arm and spec.key not in self._result_by_key
            ]
            try:
                await self._train_specs(missing_specs)
            except CacheKeyChangedError as key_change:
                self._backend.replace_cache_key(self._plan, arm, key_change.reason)
                await self._train_specs(missing_specs)
        return [self._result_by_key[spec.key] for spec in specs]

    async def _train_specs(self, specs: Sequence[Spec]) -> None:
        backend = self._backend
        spec_groups = backend.partition(specs, backend.jobs.executor.worker_count) if specs else []
        duration_estimates = [backend.estimate_seconds(spec_group) for spec_group in spec_groups]
        self._progress.record_request(self._plan, "again", specs, len(specs), duration_estimates)
        await gather_in_order(map(self._train_group, spec_groups))

    async def _train_group(self, specs: Sequence[Spec]) -> None:
        results = await self._backend.train_or_diverge(self._plan, specs, None)
        for spec, result in zip(specs, results, strict=True):
            self._result_by_key[spec.key] = Result(
                result.scores, without_blocks=result.without_blocks
            )
        self._progress.record_finished_job(
            len(specs), self._backend.estimate_seconds(specs), results[0].seconds
        )


def _make_engine_request(plan: Plan, arm: Arm) -> Request:
    """Return a request for the engine and device that `arm` used in the stored `plan`."""
    engine = plan.get_arm_plan(arm).engine
    if engine is None:
        return Request(device="cpu")
    engine_name = "plain" if engine.path == "plain" else "auto"
    return Request(
        engine_name, device="cpu" if engine.device == "cpu" else "cuda", require_gpu=False
    )


def _compute_relative_difference(stored_result: Result, retrained_result: Result) -> float:
    """Return the largest score difference, relative to the larger magnitude of each pair.

    The difference is 1 if exactly one score of a pair is not finite.
    """
    differences = []
    for metric_name, stored_score in stored_result.scores.items():
        retrained_score = retrained_result.scores.get(metric_name, math.nan)
        if math.isfinite(stored_score) and math.isfinite(retrained_score):
            differences.append(
                abs(retrained_score - stored_score)
                / (max(abs(retrained_score), abs(stored_score)) or 1)
            )
        else:
            differences.append(float(math.isfinite(stored_score) != math.isfinite(retrained_score)))
    return max(differences)
