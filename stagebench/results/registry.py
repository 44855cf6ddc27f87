"""Query the registry as long-format DataFrames."""

import ast
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from stagebench import interpreter
from stagebench.errors import BadInput, make_unknown_name_error
from stagebench.records import formatting
from stagebench.records.base import ARMS, Arm, Params, format_params
from stagebench.records.log import StudyLog
from stagebench.records.plan import Plan
from stagebench.records.report import Report
from stagebench.records.source_code import SourceCode
from stagebench.records.training import Role
from stagebench.storage import families, migrations, studies, trainings
from stagebench.storage.address import Address
from stagebench.storage.families import Family
from stagebench.storage.listing import Listing
from stagebench.storage.roles import infer_original_role, iterate_runs_with_roles
from stagebench.storage.store import Store, translate_store_errors
from stagebench.storage.studies import Study

if TYPE_CHECKING:
    from mlflow.entities import Run

_SHARED_COLUMNS = (
    *("study_id", "idea", "baseline", "track", "preset", "settings", "metric", "better", "scale"),
    *("margin", "stopped_early", "imported", "data", "evidence", "on", "code", "options"),
)
STUDY_COLUMNS = (
    *_SHARED_COLUMNS,
    *("created", "verdict", "system_verdict", "mechanism", "effect", "ci_low", "ci_high"),
    *("effect_pct", "p_value", "n_pairs", "baseline_mean", "idea_mean", "audit", "rerun"),
    *("ci_level", "q_value"),
)
PAIR_COLUMNS = (*_SHARED_COLUMNS, "seed", "baseline_score", "idea_score")
TRAINING_COLUMNS = (
    *("run_id", "studies", "key", "track", "idea", "arm", "rival", "phase", "seed", "diverged"),
    *("config", "engine", "engine_reason", "device"),
)


class Registry:
    """A store's results. Filters are keywords that name a column and take a value or a list."""

    def __init__(self, tracking_uri: str | Path | None = None) -> None:
        self.store = Store(Address.from_location(tracking_uri))

    def study(self, study: str) -> Study:
        """Return the study whose id starts with `study`, or the latest study of idea `study`."""
        with translate_store_errors(self.store.address):
            return studies.find_study(self.store, study)

    def families(self) -> list[Family]:
        """Return the suites, ladders and ablations, oldest first."""
        with translate_store_errors(self.store.address):
            return families.search_families(self.store)

    def reports(self, *, reruns: bool = False, **filters: Any) -> list[Report]:
        """Return the typed reports of the studies that `studies` selects."""
        return [study.record for study in self._select_studies(reruns, filters)[0]]

    def studies(self, *, reruns: bool = False, **filters: Any) -> pd.DataFrame:
        """Return a row per finished study, oldest first, indexed by id.

        A rerun repeats another study's settings and scores, and is omitted unless `reruns` is set.
        """
        return self._select_studies(reruns, filters)[1]

    def pairs(self, *, reruns: bool = False, **filters: Any) -> pd.DataFrame:
        """Return a row per seed of each of `studies`. A diverged training's score is NaN."""
        pair_rows = []
        for study in self._select_studies(reruns, filters)[0]:
            report, study_row = study.record, _build_study_row(study)
            bench_report = report.bench_report
            seed_and_score_columns = (
                report.notes.seeds,
                bench_report.baseline.full.per_seed,
                bench_report.idea.per_seed,
            )
            for seed, baseline_score, idea_score in zip(*seed_and_score_columns, strict=True):
                pair_rows.append(
                    study_row
                    | {"seed": seed, "baseline_score": baseline_score, "idea_score": idea_score}
                )
        pair_frame = pd.DataFrame(pair_rows, columns=PAIR_COLUMNS)
        return pair_frame.astype({"baseline_score": float, "idea_score": float})

    @interpreter.tune_interpreter()
    def trainings(self, study: str | None = None, **filters: Any) -> pd.DataFrame:
        """Return a row per finished training, with its hyperparameters and final scores.

        `arm` and `rival` give the training's role in `study`, by default in its original study.
        """
        return _build_training_frame(self._search_runs(study), filters)

    def curves(self, study: str | None = None, **filters: Any) -> pd.DataFrame:
        """Return a row per point of each learning curve of `trainings`."""
        runs_with_roles = list(self._search_runs(study))
        run_by_id = {run.info.run_id: run for run, _ in runs_with_roles}
        training_frame = _build_training_frame(runs_with_roles, filters)
        label_frame = training_frame[["run_id", "track", "idea", "arm", "rival", "phase", "seed"]]
        point_rows = [
            (run_id, curve_name, epoch, metric_value)
            for run_id in label_frame.run_id.unique()
            for curve_name, curve in trainings.read_curves(self.store, run_by_id[run_id]).items()
            for epoch, metric_value in curve
        ]
        return label_frame.merge(
            pd.DataFrame(point_rows, columns=["run_id", "curve", "epoch", "value"])
        )

    def model(self, study: str, arm: Arm = "idea", seed: int | None = None) -> Any:
        """Return an arm's trained `nn.Module`, retraining it if its weights were not stored."""
        from stagebench.results.models import load_trained_model

        return load_trained_model(self.study(study), arm, seed)

    def optuna_study(self, study: str, arm: Arm = "idea") -> Any:
        """Return an arm's tuning as an `optuna.Study`, whose values are mean validation scores."""
        from stagebench.protocol.optuna_export import build_optuna_study
        from stagebench.reporting.judge import StoredTrainings

        if arm not in ARMS:
            raise make_unknown_name_error("arm", str(arm), ARMS)
        stored_study = self.study(study)
        if stored_study.labels.imported:
            raise BadInput(f"study {stored_study.id} was imported, so it has no tuning trainings")
        with translate_store_errors(self.store.address):
            plan = stored_study.read_record(studies.PLAN, Plan)
            log = stored_study.read_record(studies.LOG, StudyLog)
            return build_optuna_study(plan, log, arm, StoredTrainings(stored_study))

    def _select_studies(
        self, include_reruns: bool, filters: dict[str, Any]
    ) -> tuple[list[Study], pd.DataFrame]:
        listing = Listing.from_store(self.store)
        study_by_id = {study.id: study for study in listing.studies}
        study_rows = [
            _build_study_row(study)
            | {"rerun": study_id in listing.rerun_ids, "q_value": listing.q_values[study_id]}
            for study_id, study in study_by_id.items()
        ]
        study_frame = pd.DataFrame(study_rows, columns=STUDY_COLUMNS).astype({"rerun": bool})
        study_frame = (
            _apply_filters(study_frame, filters).set_index("study_id", drop=False).rename_axis(None)
        )
        study_frame = study_frame if include_reruns else study_frame[~study_frame.rerun]
        return [study_by_id[study_id] for study_id in study_frame.index], study_frame

    def _search_runs(self, study_identifier: str | None) -> Iterable[tuple["Run", Role]]:
        if study_identifier is not None:
            return iterate_runs_with_roles(self.study(study_identifier))
        return (
            (run, infer_original_role(run)) for run in trainings.search_finished_runs(self.store)
        )


def _build_study_row(study: Study) -> dict[str, Any]:
    report = study.record
    bench_report, notes, comparison = report.bench_report, report.notes, report.comparison
    return {
        "study_id": study.id,
        "created": pd.Timestamp(study.run.info.start_time, unit="ms", tz="UTC"),
        **notes.model_dump(include={"idea", "baseline", "preset", "imported", "data", "on"}),
        "code": notes.arms_digest[:8] or _read_code_digest(study),
        "options": migrations.get_changed_settings(report),
        "track": bench_report.track,
        "settings": format_params(dict(sorted((notes.model_extra or {}).items()))),
        "metric": notes.metric.name,
        "verdict": report.practical_verdict,
        "system_verdict": report.system_verdict,
        "mechanism": formatting.format_mechanism(report),
        **comparison.model_dump(include={*STUDY_COLUMNS} - {"verdict"}),
        "ci_low": comparison.ci[0],
        "ci_high": comparison.ci[1],
        "stopped_early": bench_report.stopped_early,
        "baseline_mean": bench_report.baseline.full.mean,
        "idea_mean": bench_report.idea.mean,
        "audit": " ".join(finding.code for finding in report.audit),
        "evidence": bench_report.identity,
    }


def _read_code_digest(study: Study) -> str:
    """Return the digest of the arms' code for a report without `arms_digest`."""
    if not study.has_artifact(studies.SOURCE_CODE):
        return "unknown"
    return study.read_record(studies.SOURCE_CODE, SourceCode).arms_digest[:8]


def _build_training_frame(
    runs_with_roles: Iterable[tuple["Run", Role]], filters: dict[str, Any]
) -> pd.DataFrame:
    training_rows = [_build_training_row(run, role) for run, role in runs_with_roles]
    return _apply_filters(
        pd.DataFrame(training_rows, columns=None if training_rows else TRAINING_COLUMNS), filters
    )


def _build_training_row(run: "Run", role: Role) -> dict[str, Any]:
    tags = run.data.tags
    config: Params = {
        param_name: _parse_param(param_text) for param_name, param_text in run.data.params.items()
    }
    identifying_columns = {
        "run_id": run.info.run_id,
        "studies": list(trainings.get_roles(run)),
        **{tag_name: tags[tag_name] for tag_name in ("key", "track", "idea")},
        "arm": role.arm,
        "rival": role.rival,
        "phase": tags["phase"],
        "seed": config.pop("seed"),
        "diverged": tags["diverged"] == "true",
        "config": config,
        **{tag_name: tags.get(tag_name) for tag_name in ("engine", "engine_reason", "device")},
    }
    split_name = "validation" if tags["phase"] == "tune" else "test"
    score_columns = {
        f"{split_name}_{metric_name}": score
        for metric_name, score in trainings.get_scores(run).items()
    }
    other_metrics = {} if "engine" in tags or migrations.is_format_1(tags) else run.data.metrics
    other_metrics = {
        metric_name: metric_value
        for metric_name, metric_value in other_metrics.items()
        if not metric_name.startswith(trainings.SCORE_PREFIX["tune"])
    }
    extra_columns = {
        column_name: column_value
        for column_name, column_value in (other_metrics | config).items()
        if column_name not in identifying_columns
    }
    return identifying_columns | extra_columns | score_columns


@cache
def _parse_param(param_text: str) -> Any:
    """Parse `param_text` as a number if possible. MLflow stores every param as a string."""
    try:
        return (
            parsed_value
            if isinstance(parsed_value := ast.literal_eval(param_text), int | float)
            else param_text
        )
    except (ValueError, SyntaxError):
        return param_text


def _apply_filters(frame: pd.DataFrame, filters: dict[str, Any]) -> pd.DataFrame:
    for column_name, requested_value in filters.items():
        if column_name not in frame:
            raise make_unknown_name_error("column", column_name, frame.columns)
        if requested_value is not None:
            is_collection = isinstance(
                requested_value, Sequence | set | pd.Index
            ) and not isinstance(requested_value, str)
            frame = frame[
                frame[column_name].isin(requested_value if is_collection else [requested_value])
            ]
    return frame.reset_index(drop=True)
