"""Identify the experiments that hold studies and trainings by tag rather than by name."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlflow import MlflowClient
from mlflow.entities import Experiment, ViewType
from mlflow.exceptions import MlflowException

from stagebench.storage import files, view
from stagebench.storage.migrations import FORMAT, FORMAT_TAG

RunKind = Literal["studies", "trainings"]
RUN_KINDS: tuple[RunKind, RunKind] = ("studies", "trainings")
DEFAULT_NAME, NAME_VARIABLE = "stagebench", "MLFLOW_EXPERIMENT_NAME"
BASE_NAME_TAG = "stagebench.home"
"""The base name that a pair of experiments was created with."""


@dataclass(frozen=True)
class Experiments:
    """A snapshot of a store's experiments."""

    all_experiments: list[Experiment]
    base_name: str
    """The base name of the pair of experiments that this user writes to."""

    @classmethod
    def from_client(cls, client: MlflowClient) -> "Experiments":
        experiments: list[Experiment] = []
        page_token = None
        while True:
            experiments += (page := client.search_experiments(ViewType.ALL, page_token=page_token))
            if not (page_token := page.token):
                return cls(experiments, os.environ.get(NAME_VARIABLE) or DEFAULT_NAME)

    def get_name(self, run_kind: RunKind) -> str:
        return self.base_name if run_kind == "studies" else f"{self.base_name}-trainings"

    def get_writable_experiment(self, run_kind: RunKind) -> Experiment | None:
        """Return this user's experiment for `run_kind`, even if renamed, deleted or untagged."""
        tagged_experiments = [
            experiment
            for experiment in self.all_experiments
            if _get_run_kind(experiment) == run_kind
            and _get_base_name(experiment) == self.base_name
        ]
        experiments_with_name = [
            experiment
            for experiment in self.all_experiments
            if experiment.name == self.get_name(run_kind)
        ]
        return next(iter(tagged_experiments + experiments_with_name), None)

    def get_tags(self, run_kind: RunKind) -> dict[str, str]:
        experiment = self.get_writable_experiment(run_kind)
        return experiment.tags if experiment else {}

    def get_ids(self, run_kind: RunKind, *, writable: bool = False) -> list[str]:
        """Return the ids of the active experiments that may hold runs of `run_kind`.

        A study may be in any experiment, since `mlflow run` can create the study's run.
        """
        return [
            experiment.experiment_id
            for experiment in self.all_experiments
            if experiment.lifecycle_stage == "active"
            and (_get_run_kind(experiment) or "studies") == run_kind
            if not (
                writable
                and _get_run_kind(experiment)
                and _get_base_name(experiment) != self.base_name
            )
        ]

    @property
    def is_initialized(self) -> bool:
        are_both_tagged = all(
            (experiment := self.get_writable_experiment(run_kind))
            and _get_run_kind(experiment) == run_kind
            for run_kind in RUN_KINDS
        )
        return are_both_tagged and self.get_tags("studies").keys() >= view.TAGS.keys()

    def initialize_pair(self, client: MlflowClient, store_directory: Path | None) -> None:
        """Create this user's experiments or rewrite their tags, to verify write permission."""
        for run_kind in RUN_KINDS:
            tags = {FORMAT_TAG: str(FORMAT), BASE_NAME_TAG: self.base_name}
            tags |= view.TAGS if run_kind == "studies" else {}
            if experiment := self.get_writable_experiment(run_kind):
                for tag_name, default_value in tags.items():
                    tag_value = (
                        default_value
                        if tag_name == view.VIEW_TAG
                        else experiment.tags.get(tag_name, default_value)
                    )
                    client.set_experiment_tag(experiment.experiment_id, tag_name, tag_value)
                continue
            directory_name = DEFAULT_NAME if run_kind == "studies" else f"{DEFAULT_NAME}-trainings"
            artifact_location = (
                (store_directory / files.ROOT / directory_name).as_uri()
                if store_directory
                else None
            )
            try:
                client.create_experiment(self.get_name(run_kind), artifact_location, tags)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # created concurrently
                    raise


def _get_run_kind(experiment: Experiment) -> RunKind | None:
    if FORMAT_TAG not in experiment.tags:
        return None
    has_leaderboard = view.VIEW_TAG in experiment.tags
    has_base_name = experiment.name == _get_base_name(experiment)
    return "studies" if has_leaderboard or has_base_name else "trainings"


def _get_base_name(experiment: Experiment) -> str:
    return experiment.tags.get(BASE_NAME_TAG, DEFAULT_NAME)
