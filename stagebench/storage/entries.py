"""The base class of studies and families: a run with JSON and HTML report artifacts."""

import html
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self, TypeVar

from mlflow.entities import Run
from pydantic import ValidationError

from stagebench.errors import BadInput
from stagebench.records.base import Record, compute_json_digest, format_validation_error
from stagebench.storage.migrations import FORMAT_TAG, is_format_1_description, upgrade_document
from stagebench.storage.store import Store

R = TypeVar("R", bound=Record)
REPORT, PAGE = "report.json", "report.html"
KIND_TAG, DESCRIPTION_TAG = "stagebench.kind", "mlflow.note.content"
DESCRIPTION_DIGEST_TAG = "stagebench.description"
"""The digest of the generated description, used to detect a user's edits."""


class Entry(ABC):
    """A study or a family in a store."""

    kind: str

    def __init__(self, store: Store, run: Run) -> None:
        self.store, self.run = store, run

    @property
    def id(self) -> str:
        """The run id in the store that created the entry. Export and import preserve it."""
        return self.run.data.tags.get(f"{self.kind}_id", self.run.info.run_id)

    @property
    def experiment_id(self) -> str:
        return self.run.info.experiment_id

    @property
    def status(self) -> str:
        return self.run.info.status

    @property
    def finished(self) -> bool:
        return self.status == "FINISHED"

    @property
    def html(self) -> str:
        return self._read_artifact(PAGE).decode()

    @property
    @abstractmethod
    def headline(self) -> str: ...

    @abstractmethod
    def build_description(self) -> str:
        """Return Markdown for the MLflow UI, with the links on the last line."""

    def get_description_tags(self) -> dict[str, str]:
        """Return the description tags, or {} if the user has written or edited the description."""
        tags, generated_description = self.run.data.tags, self.build_description()
        current_description = tags.get(DESCRIPTION_TAG, "")
        if DESCRIPTION_DIGEST_TAG in tags:
            is_unedited = tags[DESCRIPTION_DIGEST_TAG] == compute_json_digest(current_description)
        else:
            is_unedited = is_format_1_description(current_description, generated_description)
        return (
            {
                DESCRIPTION_TAG: generated_description,
                DESCRIPTION_DIGEST_TAG: compute_json_digest(generated_description),
            }
            if is_unedited or not current_description
            else {}
        )

    def read_record(self, artifact_name: str, record_class: type[R]) -> R:
        artifact_bytes, format_version = (
            self._read_artifact(artifact_name),
            int(self.run.data.tags[FORMAT_TAG]),
        )
        try:
            return record_class.model_validate(
                upgrade_document(artifact_name, json.loads(artifact_bytes), format_version)
            )
        except (ValueError, KeyError, TypeError) as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise BadInput(
                f"{artifact_name} of {self.kind} {self.id} is damaged: {cause}"
            ) from None

    def has_artifact(self, artifact_name: str) -> bool:
        return self.store.files.read_file(self.run, artifact_name) is not None

    def save_records(self, record_by_name: Mapping[str, Record]) -> None:
        json_by_name = {
            artifact_name: record.model_dump_json(indent=2).encode()
            for artifact_name, record in record_by_name.items()
        }
        self.store.files.write_files(self.run, json_by_name)

    def reload_entry(self) -> Self:
        return type(self)(self.store, self.store.client.get_run(self.run.info.run_id))

    def terminate_run(self, status: str) -> None:
        self.store.client.set_terminated(self.run.info.run_id, status)

    def _read_artifact(self, artifact_name: str) -> bytes:
        artifact_bytes, entry_label = (
            self.store.files.read_file(self.run, artifact_name),
            f"{self.kind} {self.id}",
        )
        if artifact_bytes is None and not self.finished:
            raise BadInput(f"{entry_label} has not finished; run its command again to resume")
        if artifact_bytes is None:
            raise BadInput(
                f"{entry_label} is missing its {artifact_name}: the store's artifacts are missing"
            )
        return artifact_bytes

    def _repr_html_(self) -> str:
        # An iframe isolates the page's styles from the notebook's.
        escaped_html = html.escape(self.html)
        return (
            f'<iframe sandbox srcdoc="{escaped_html}" '
            'style="width:100%;height:720px;border:0"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id[:8]} {self.run.info.run_name}>"
