"""Export the registry as an archive that is validated and checked for secrets."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

from mlflow.entities import Run

from stagebench.errors import BadInput, warn_skipped_entry
from stagebench.records.base import to_finite_or_none
from stagebench.records.log import StudyLog
from stagebench.records.plan import Plan
from stagebench.records.report import Report
from stagebench.records.secrets import find_secret_line
from stagebench.records.source_code import SourceCode
from stagebench.storage import families, studies, trainings
from stagebench.storage.archive import MANIFEST, Archive, RunRecord
from stagebench.storage.entries import REPORT
from stagebench.storage.migrations import FORMAT, upgrade_exported_files
from stagebench.storage.store import OWNER_TAG, Store


def export_archive(store: Store, path: Path, *, with_secrets: bool = False) -> tuple[int, int]:
    """Write every finished study and training to `path`; return (study count, training count).

    The archive is validated before it is moved to `path`.
    """
    if path.exists():
        raise BadInput(f"{path} already exists")
    finished_studies = [study for study in studies.search_studies(store) if study.finished]
    for study in finished_studies:
        _require_exportable(study, with_secrets=with_secrets)
    runs_by_kind: dict[str, Iterable[Run]] = {
        "studies": [study.run for study in finished_studies],
        "trainings": trainings.search_finished_runs(store),
        "families": [
            family.run
            for family in families.search_families(store)
            if _has_all_studies(family, finished_studies)
        ],
    }
    partial_path, run_counts = path.with_name(f"{path.name}.partial"), []
    linked_study_ids: set[str] = set()
    try:
        with zipfile.ZipFile(partial_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(MANIFEST, json.dumps({"format": FORMAT}))
            for run_kind, runs in runs_by_kind.items():
                json_lines = []
                for run in runs:
                    linked_study_ids.update(trainings.get_roles(run))
                    json_lines.append(_serialize_run(store, run, run_kind).model_dump_json() + "\n")
                    for artifact_name, artifact_bytes in _read_artifacts(store, run).items():
                        archive.writestr(
                            f"artifacts/{run.info.run_id}/{artifact_name}", artifact_bytes
                        )
                archive.writestr(f"{run_kind}.jsonl", "".join(json_lines))
                run_counts.append(len(json_lines))
        if unlinked_studies := [
            study
            for study in finished_studies
            if study.id not in linked_study_ids and not study.labels.imported
        ]:
            raise BadInput(
                f"study {unlinked_studies[0].id} has no stored trainings: "
                "restore the trainings or delete the study"
            )
        Archive(partial_path)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    return run_counts[0], run_counts[1]


def _has_all_studies(family: families.Family, exported_studies: Iterable[studies.Study]) -> bool:
    """Return whether every study of `family` is exported, and warn if not.

    The family's report would otherwise add a deleted study to the archive.
    """
    is_complete = {report.study_id for report in family.record.studies} <= {
        study.id for study in exported_studies
    }
    if not is_complete:
        warn_skipped_entry(f"family {family.id}, some of whose studies have been deleted")
    return is_complete


def _require_exportable(study: studies.Study, *, with_secrets: bool) -> None:
    try:
        study.read_record(REPORT, Report)
        if not study.labels.imported:
            study.read_record(studies.PLAN, Plan)
            study.read_record(studies.LOG, StudyLog)
    except BadInput as error:
        raise BadInput(f"{error}. Restore the study's files, or delete it in MLflow") from None
    if with_secrets or not study.has_artifact(studies.SOURCE_CODE):
        return
    source_code = study.read_record(studies.SOURCE_CODE, SourceCode)
    for source in source_code.sources:
        for file_name, source_text in source.files.items():
            if line_number := find_secret_line(source_text):
                raise BadInput(
                    f"study {study.id} contains {file_name}, whose line {line_number} "
                    "looks like a key or a password. Delete that study in MLflow or, "
                    "if the line contains no secret, pass --with-secrets"
                )


def _read_artifacts(store: Store, run: Run) -> dict[str, bytes]:
    """Return the artifacts of `run` with legacy secrets masked for export."""
    artifacts = store.files.read_all_files(run)
    if not artifacts:
        warn_skipped_entry(
            f"the files of run {run.info.run_id}, which are missing; its scores are exported"
        )
    return upgrade_exported_files(artifacts, run.data.tags)


def _serialize_run(store: Store, run: Run, run_kind: str) -> RunRecord:
    run_info, curves = (
        run.info,
        trainings.read_curves(store, run) if run_kind == "trainings" else None,
    )
    metric_points: list[tuple[str, float | None, int]] = []
    for metric_name, last_value in run.data.metrics.items():
        if curves is None:
            metric_history = store.client.get_metric_history(run_info.run_id, metric_name)
            # A resumed study logs each step again.
            latest_value_by_step = {
                metric.step: metric.value
                for metric in sorted(metric_history, key=lambda metric: metric.timestamp)
            }
            metric_points += [
                (metric_name, latest_value_by_step[step], step)
                for step in sorted(latest_value_by_step)
            ]
        else:
            metric_points += [
                (metric_name, metric_value, step)
                for step, metric_value in curves.get(
                    metric_name, [(0, to_finite_or_none(last_value))]
                )
            ]
    return RunRecord(
        run_id=run_info.run_id,
        name=run_info.run_name,
        start_time=run_info.start_time,
        end_time=run_info.end_time,
        tags={
            tag_name: tag_value
            for tag_name, tag_value in run.data.tags.items()
            if tag_name not in (OWNER_TAG, "folder")
        },
        params=run.data.params,
        points=metric_points,
    )
