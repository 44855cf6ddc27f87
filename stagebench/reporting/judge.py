"""Compute a study's verdict from the store alone."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from stagebench.errors import BadInput, join_truncated
from stagebench.protocol.arm_search import build_tuning_specs
from stagebench.protocol.ask_tell import Procedure, run_procedure
from stagebench.protocol.confirmation import (
    Confirmation,
    build_confirmation_specs,
    run_confirmation,
)
from stagebench.records.base import ARMS, Arm, compute_json_digest
from stagebench.records.comparison import Comparison
from stagebench.records.log import Compute, EvaluatedConfig, StudyLog
from stagebench.records.plan import FIRST_PAIRS, Plan
from stagebench.records.report import Curves, Report, SweepPoint
from stagebench.records.training import Result, Spec, Train
from stagebench.reporting import format_1
from stagebench.reporting.builder import build_report
from stagebench.reporting.page import render_study_files
from stagebench.stats.compare import summarize_comparison
from stagebench.storage import studies, trainings, verdicts
from stagebench.storage.studies import Study


class StoredTrainings:
    """A `Train` callable that returns the stored results of a study's trainings."""

    def __init__(self, study: Study) -> None:
        self._study_id = study.id
        self.trainings_by_key: dict[str, list[trainings.Training]] = defaultdict(list)
        for training in trainings.search_by_study(study.store, study.id):
            self.trainings_by_key[training.key].append(training)
        self.requested_specs: dict[str, Spec] = {}

    def __call__(self, specs: Sequence[Spec]) -> list[Result]:
        for error_label, is_invalid_count in (
            ("missing", lambda training_count: training_count == 0),
            ("duplicate", lambda training_count: training_count > 1),
        ):
            if invalid_specs := [
                spec for spec in specs if is_invalid_count(len(self.trainings_by_key[spec.key]))
            ]:
                training_label = "pair" if invalid_specs[0].phase == "confirm" else "tuning run"
                raise BadInput(
                    f"no verdict on study {self._study_id}: {error_label} {training_label}: "
                    f"{join_truncated(invalid_specs)}"
                )
        self.requested_specs |= {spec.key: spec for spec in specs}
        return [self.trainings_by_key[spec.key][0].result for spec in specs]


def run_repeated_tests(
    plan: Plan, log: StudyLog, train: Train
) -> tuple[Mapping[Arm, list[SweepPoint]], Confirmation, Comparison]:
    """Return the outcome of `repeat_tests`, with results from `train`."""
    return run_procedure(repeat_tests(plan, log), train)


def repeat_tests(
    plan: Plan, log: StudyLog
) -> Procedure[tuple[Mapping[Arm, list[SweepPoint]], Confirmation, Comparison]]:
    """Return the sweeps, and the outcome of each look's test, from the trainings' scores."""
    sweeps: dict[Arm, list[SweepPoint]] = {}
    for arm in ARMS:
        sweeps[arm] = yield from _compute_sweep(plan, arm, log.tried[arm])
    if not log.lineups:
        return sweeps, *(yield from format_1.repeat_tests(plan, sweeps))
    look_tests = []
    for look, comparison_set in zip(plan.looks, log.lineups, strict=False):
        confirmation = yield from run_confirmation(plan, look, comparison_set)
        look_tests.append(confirmation.interim_test.test)
    samples = confirmation.interim_test.samples
    seeds_only = plan.fixed_data and samples.rows is None
    return sweeps, confirmation, summarize_comparison(samples, look_tests, seeds_only=seeds_only)


def judge_study(study: Study) -> Study:
    """Compute the verdict of `study` from its stored trainings, and publish it."""
    if study.labels.imported:
        return study  # an imported study has no trainings, and was judged on import
    plan = study.read_record(studies.PLAN, Plan)
    log = study.read_record(studies.LOG, StudyLog)
    stored_trainings = StoredTrainings(study)
    sweeps, confirmation, comparison = run_repeated_tests(plan, log, stored_trainings)
    curves = {
        arm: [
            trainings.read_curves(study.store, stored_trainings.trainings_by_key[spec.key][0].run)
            for spec in build_confirmation_specs(
                plan, arm, confirmation.incumbents[arm], confirmation.seeds[:FIRST_PAIRS]
            )
        ]
        for arm in ARMS
    }
    compute_by_arm = {
        arm: _adjust_for_early_stopping(full_compute, curves[arm])
        for arm, full_compute in log.compute.items()
    }
    log = log.model_copy(update={"compute": compute_by_arm})
    return publish_report(
        study, build_report(study.id, plan, log, sweeps, confirmation, comparison), curves
    )


def publish_report(study: Study, report: Report, curves: Mapping[Arm, list[Curves]]) -> Study:
    return verdicts.publish_verdict(study, report, render_study_files(report, curves))


def _adjust_for_early_stopping(full_compute: Compute, curves: Sequence[Curves]) -> Compute:
    """Return `full_compute` reduced by the mean number of epochs that early stopping skipped."""
    last_epochs = [curve["train_loss"][-1][0] for curve in curves if curve.get("train_loss")]
    mean_epoch_count = statistics.fmean(last_epochs) if last_epochs else full_compute.epochs
    step_count = round(full_compute.steps * mean_epoch_count / full_compute.epochs)
    flop_count = (
        full_compute.flops - (full_compute.steps - step_count) * full_compute.flops_per_step
    )
    return full_compute.model_copy(
        update={"flops": flop_count, "steps": step_count, "epochs": round(mean_epoch_count)}
    )


def _compute_sweep(
    plan: Plan, arm: Arm, trials: Sequence[EvaluatedConfig]
) -> Procedure[list[SweepPoint]]:
    """Return a point for each distinct config of `trials`, in the order of first use."""
    trials_by_config: dict[str, list[EvaluatedConfig]] = defaultdict(list)
    for trial in trials:
        trials_by_config[compute_json_digest(trial.config)].append(trial)
    sweep = []
    for config_trials in trials_by_config.values():
        results = yield [
            spec for trial in config_trials for spec in build_tuning_specs(plan, arm, trial)
        ]
        scores = [result.scores[plan.tuning_objective.name] for result in results]
        mean = statistics.fmean(scores) if scores and all(map(math.isfinite, scores)) else None
        seed_count = None if plan.tuning == "grid" else len(scores)
        sweep.append(SweepPoint(cfg=config_trials[0].config, mean=mean, seeds=seed_count))
    return sweep
