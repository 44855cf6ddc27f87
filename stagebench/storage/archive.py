"""The registry as a zip archive that can be imported into any store.

`studies.jsonl`, `trainings.jsonl` and, from format 3, `families.jsonl` have a line per run;
`artifacts/RUN/` holds the run's artifacts.
"""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from mlflow.entities import Run
from pydantic import Field, ValidationError

from stagebench import limits
from stagebench.errors import BadInput
from stagebench.records.base import Record, format_validation_error, to_finite_or_none
from stagebench.records.family import FamilyReport
from stagebench.records.report import Report
from stagebench.storage import families, recent_views, studies, trainings
from stagebench.storage.entries import REPORT, Entry
from stagebench.storage.experiments import RunKind
from stagebench.storage.migrations import FORMAT_TAG, require_readable_format
from stagebench.storage.store import Store

MANIFEST = "stagebench.json"
MAX_LINE_BYTES, MAX_MEMBER_BYTES = 16 * 2**20, 2**31
_INVALID_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    KeyError,
    TypeError,
    json.JSONDecodeError,
    RecursionError,
)
_HEX_ID_PATTERN = "[0-9a-f]{32}"
_SCHEMA_BY_RUN_KIND: dict[str, tuple[tuple[str, ...], type[Record] | None]] = {
    "studies": (("study_id", "evidence"), Report),
    "families": (("family_id", "family_key"), FamilyReport),
    "trainings": (("key", "code"), None),
}
"""The identifying tags and the report class of each kind of run."""
E = TypeVar("E", bound=Entry)


class RunRecord(Record):
    """The serialized form of one run in an archive."""

    run_id: str = Field(pattern=f"^{_HEX_ID_PATTERN}$")
    name: str
    start_time: int
    end_time: int | None
    tags: dict[str, str]
    params: dict[str, str]
    points: list[tuple[str, float | None, int]]


class Archive:
    """An archive, fully validated on opening so that an invalid archive modifies no store."""

    def __init__(self, path: Path) -> None:
        self.path = limits.check_file_size(path, limits.MAX_ARCHIVE_BYTES)
        self._artifact_names_by_run_id: dict[str, list[str]] = {}
        try:
            self._zip_file = zipfile.ZipFile(path)
            self._validate_contents()
        except _INVALID_ARCHIVE_ERRORS as error:
            raise BadInput(f"{path} is not a complete stagebench archive: {error}") from None
        except ValidationError as error:
            raise BadInput(f"{path} is damaged: {format_validation_error(error)}") from None

    def restore_runs(self, store: Store) -> list[studies.Study]:
        """Add the runs that are missing from `store`, and return the archive's studies.

        Trainings are written first, so that no study is stored without its trainings.
        """
        existing_runs = {
            _get_deduplication_key(run.data.tags): run
            for run in trainings.search_finished_runs(store, writable=True)
        }
        for run_record in self._read_records("trainings"):
            existing_run = existing_runs.get(_get_deduplication_key(run_record.tags))
            final_metrics = {
                metric_name: metric_value
                for metric_name, metric_value, _ in sorted(
                    run_record.points, key=lambda point: point[2]
                )
            }
            if (
                existing_run is None
                or {
                    metric_name: to_finite_or_none(metric_value)
                    for metric_name, metric_value in existing_run.data.metrics.items()
                }
                != final_metrics
            ):
                self._write_run(store, "trainings", run_record)
            elif missing_tags := {
                tag_name: tag_value
                for tag_name, tag_value in run_record.tags.items()
                if tag_name not in existing_run.data.tags
            }:
                store.log_batch(existing_run, tags=missing_tags)
        existing_studies = {
            study.id: study for study in studies.search_studies(store) if study.finished
        }
        restored_studies = [
            existing_studies.get(run_record.tags["study_id"])
            or self._restore_entry(studies.Study, store, run_record)
            for run_record in self._read_records("studies")
        ]
        family_ids = {family.id for family in families.search_families(store)}
        for run_record in (
            family_record
            for family_record in self._read_records("families")
            if family_record.tags["family_id"] not in family_ids
        ):
            self._restore_entry(families.Family, store, run_record)
        return restored_studies

    def _restore_entry(self, entry_class: type[E], store: Store, run_record: RunRecord) -> E:
        restored_entry = entry_class(store, self._write_run(store, "studies", run_record))
        if isinstance(restored_entry, studies.Study):
            recent_views.add_view(restored_entry)
        # The description links to run and experiment ids, which differ in this store.
        store.log_batch(restored_entry.run, tags=restored_entry.get_description_tags())
        return restored_entry

    def _write_run(self, store: Store, run_kind: RunKind, run_record: RunRecord) -> Run:
        # Artifacts are copied unchanged, so the run keeps its original format tag.
        run = store.start_run(run_kind, run_record.name, run_record.tags, run_record.start_time)
        metric_points = [
            (metric_name, float("nan") if metric_value is None else metric_value, step)
            for metric_name, metric_value, step in run_record.points
        ]
        store.log_batch(run, metric_points, run_record.params)
        artifact_prefix = f"artifacts/{run_record.run_id}/"
        artifact_names = self._artifact_names_by_run_id.get(run_record.run_id, [])
        store.files.write_files(
            run,
            {
                artifact_name: self._zip_file.read(artifact_prefix + artifact_name)
                for artifact_name in artifact_names
            },
        )
        store.client.set_terminated(run.info.run_id, end_time=run_record.end_time)
        return store.client.get_run(run.info.run_id) if run_kind == "studies" else run

    def _read_records(self, run_kind: str) -> Iterator[RunRecord]:
        if run_kind == "families" and "families.jsonl" not in self._zip_file.NameToInfo:
            return
        with self._zip_file.open(f"{run_kind}.jsonl") as jsonl_file:
            while line := jsonl_file.readline(MAX_LINE_BYTES):
                yield RunRecord.model_validate_json(line)

    def _validate_contents(self) -> None:
        zip_members = self._zip_file.infolist()
        unpacked_bytes = sum(zip_member.file_size for zip_member in zip_members)
        max_bytes = min(limits.MAX_ARCHIVE_BYTES, 2**26 + 200 * self.path.stat().st_size)
        limits.check_limit(f"unpacked bytes in {self.path}", unpacked_bytes, max_bytes)
        for zip_member in zip_members:
            member_name = zip_member.filename
            limits.check_limit(f"bytes in {member_name}", zip_member.file_size, MAX_MEMBER_BYTES)
            if (
                member_name.startswith("/")
                or "\\" in member_name
                or {"..", "", "."} & set(member_name.rstrip("/").split("/"))
            ):
                raise BadInput(f"{self.path} would write outside its directory: {member_name!r}")
            if not zip_member.is_dir() and (
                artifact_match := re.fullmatch(f"artifacts/({_HEX_ID_PATTERN})/(.+)", member_name)
            ):
                self._artifact_names_by_run_id.setdefault(artifact_match[1], []).append(
                    artifact_match[2]
                )
        manifest: Any = json.loads(self._zip_file.read(MANIFEST))
        require_readable_format(str(self.path), manifest["format"])
        if corrupt_member := self._zip_file.testzip():
            raise BadInput(f"{self.path} is damaged at {corrupt_member!r}")
        for run_kind, (id_tags, report_class) in _SCHEMA_BY_RUN_KIND.items():
            for run_record in self._read_records(run_kind):
                require_readable_format(
                    f"run {run_record.run_id} of {self.path}", run_record.tags[FORMAT_TAG]
                )
                # The `id_tags` values are used in search filters, which have no escaping.
                if not all(
                    re.fullmatch(_HEX_ID_PATTERN, run_record.tags[tag_name]) for tag_name in id_tags
                ):
                    raise BadInput(
                        f"{self.path} is damaged: run {run_record.run_id} has an invalid id"
                    )
                if report_class:
                    report_class.model_validate_json(
                        self._zip_file.read(f"artifacts/{run_record.run_id}/{REPORT}")
                    )


def _get_deduplication_key(tags: dict[str, str]) -> tuple[str, str | None]:
    return tags["key"], tags.get("inputs")
