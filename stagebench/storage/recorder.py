"""Write a command's trainings, and their links to studies, to the store."""

import shutil
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stagebench.execution.directories import read_files
from stagebench.records.base import compute_json_digest
from stagebench.records.plan import Plan
from stagebench.records.training import WEIGHTS_FILE_NAME, Result, Spec
from stagebench.storage import trainings
from stagebench.storage.studies import Study
from stagebench.storage.trainings import Training
from stagebench.storage.writer import StoreWriter


@dataclass(frozen=True)
class FinishedJob:
    """Trainings that are to be written to the store."""

    plan: Plan
    study: Future[Study]
    specs: Sequence[Spec]
    results: Sequence[Result]
    output_directory: Path
    """Each training's files are in the subdirectory named by its key. Deleted after the write."""
    generation: str


class TrainingRecorder:
    """A map from a command's trainings to their runs. Writes execute in the writer's thread."""

    def __init__(self, writer: StoreWriter) -> None:
        self._writer = writer
        self._last_search_time = _get_time_ms()
        self._training_by_key: dict[str, Training] = {}
        self._external_training_by_key: dict[str, Training] = {}
        self._unwritten_directories: dict[str, Path] = {}
        self._written_dependency_digests: set[str] = set()
        self._run_names: set[str] = set()

    def reuse_stored_training(self, spec: Spec, training: Training) -> bool:
        """Use `training` for `spec`; discard `training` and return False if weights are missing."""
        needs_weights = (
            spec.phase == "confirm" and training.weights_sha256 and not spec.metrics_only
        )
        if needs_weights and trainings.read_weights(self._writer.store, training) is None:
            self._writer.submit_write(self._writer.store.discard_run, training.run)
            return False
        self._training_by_key[spec.key] = training
        return True

    def load_weights(self, spec: Spec) -> bytes | None:
        if output_directory := self._unwritten_directories.get(spec.key):
            with suppress(FileNotFoundError):  # the training was just written, or has no weights
                return (output_directory / WEIGHTS_FILE_NAME).read_bytes()
        training = self._training_by_key.get(spec.key)
        return trainings.read_weights(self._writer.store, training) if training else None

    def record_job(self, job: FinishedJob) -> None:
        for spec in job.specs:
            self._unwritten_directories[spec.key] = job.output_directory / spec.key
        self._writer.submit_concurrent_write(self._commit_job, job)

    def link_trainings(self, study: Study, specs: Sequence[Spec]) -> None:
        """Link the runs of `specs` to `study`. A run that is already linked keeps its role."""

        def link_new_trainings() -> None:
            unlinked_specs = (
                spec for spec in specs if study.id not in self._training_by_key[spec.key].roles
            )
            self.set_roles(study, {spec.key: str(spec.role) for spec in unlinked_specs})

        self._writer.submit_write(link_new_trainings)

    def set_roles(self, study: Study, role_by_key: Mapping[str, str]) -> None:
        """Set the trainings' roles in `study`. Must run in the writer's thread."""
        for spec_key, role in role_by_key.items():
            trainings.link_to_study(
                self._writer.store, self._training_by_key[spec_key], study.id, role
            )

    def unlink_all_except(self, study: Study, retained_keys: set[str]) -> None:
        """Unlink trainings not in `retained_keys` from `study`. Must run in the writer's thread."""
        retained_run_ids = {
            self._training_by_key[spec_key].run.info.run_id for spec_key in retained_keys
        }
        for training in list(trainings.search_by_study(self._writer.store, study.id)):
            if training.run.info.run_id not in retained_run_ids:
                trainings.unlink_from_study(self._writer.store, training, study.id)

    def close(self) -> None:
        """Discard the empty duplicate of a run that a retried request may have created."""
        self._writer.submit_write(
            lambda: self._writer.store.discard_abandoned_runs(self._run_names)
        )

    def _commit_job(self, job: FinishedJob) -> None:
        store, study = self._writer.store, job.study.result()
        with store.lock_exclusively():
            # Another process may have been training the same baseline.
            for training in trainings.search_by_other_owners(store, self._last_search_time):
                self._external_training_by_key[training.key] = training
            for spec, result in zip(job.specs, job.results, strict=True):
                duplicate_training = self._external_training_by_key.pop(spec.key, None)
                if duplicate_training and duplicate_training.result.is_reproduced_by(result):
                    trainings.link_to_study(store, duplicate_training, study.id, str(spec.role))
                    self._training_by_key[spec.key] = duplicate_training
                else:
                    self._training_by_key[spec.key] = self._write_training(job, study, spec, result)
                del self._unwritten_directories[spec.key]
            self._last_search_time = _get_time_ms()
        shutil.rmtree(job.output_directory, ignore_errors=True)

    def _write_training(
        self, job: FinishedJob, study: Study, spec: Spec, result: Result
    ) -> Training:
        dependency_digest = compute_json_digest(
            spec.code, trainings.serialize_dependencies(result.dependencies)
        )
        with_inputs = (
            not spec.metrics_only or dependency_digest not in self._written_dependency_digests
        )
        self._written_dependency_digests.add(dependency_digest)
        self._run_names.add(trainings.format_run_name(job.plan, spec))
        write_to_store = partial(
            trainings.write_training,
            plan=job.plan,
            study_id=study.id,
            spec=spec,
            result=replace(result, files=read_files(job.output_directory / spec.key)),
            generation=job.generation,
            with_inputs=with_inputs,
        )
        return (
            self._writer.write_in_bulk(write_to_store)
            if spec.metrics_only
            else write_to_store(self._writer.store)
        )


def _get_time_ms() -> int:
    return int(time.time() * 1000)
