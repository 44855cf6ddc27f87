"""A connection to an MLflow tracking store."""

import heapq
import importlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException

from stagebench.errors import BadInput, Failure
from stagebench.storage import files, owners, remote, schema, sqlite
from stagebench.storage.address import Address
from stagebench.storage.experiments import NAME_VARIABLE, RUN_KINDS, Experiments, RunKind
from stagebench.storage.migrations import (
    FORMAT,
    FORMAT_TAG,
    READABLE_FORMATS,
    require_readable_format,
)

OWNER_TAG = "stagebench.owner"
NAME_TAG = "stagebench.name"
"""A study's generated run name. A run name that differs was set by the user."""
PAGE_SIZE = 1000
MAX_EXPERIMENTS_PER_SEARCH = 100
"""The maximum experiment count that Databricks accepts in one search."""
MetricPoint = tuple[str, float, int]
"""A metric's name, value and step."""


@contextmanager
def translate_store_errors(
    address: Address, error_class: type[Exception] = Failure
) -> Iterator[None]:
    """Re-raise MLflow, database and disk errors with a one-line message without credentials."""
    try:
        yield
    except Exception as error:
        from sqlalchemy.exc import SQLAlchemyError

        if not isinstance(
            error, MlflowException | SQLAlchemyError | OSError | files.ArtifactStoreError
        ):
            raise
        cause_lines = (
            address.redact_credentials(str(getattr(error, "orig", error))).strip().splitlines()
        )
        error_message = f"the store {address} cannot be used: {' '.join(cause_lines[:2]):.400}"
        if re.search(r"PERMISSION_DENIED|error code 403", error_message):
            raise BadInput(
                f"the store {address} does not permit you to write to its experiments. Set "
                f"{NAME_VARIABLE} to an unused name, or ask their owner for permission to edit"
            ) from None
        raise (BadInput if isinstance(error, files.ArtifactStoreError) else error_class)(
            error_message
        ) from None


def preload_store_modules(address: Address) -> None:
    """Import in advance the modules that MLflow needs to open a local store."""
    if address.file:
        importlib.import_module("mlflow.store.tracking.sqlalchemy_store")


class Store:
    """MLflow's client, with this user's experiments and the runs' files."""

    def __init__(self, address: Address, *, writing: bool = False) -> None:
        """Open the store. If `writing`, initialize the store and discard abandoned runs."""
        self.address, self.owner = address, owners.get_current_owner()
        if not writing and not address.exists:
            raise BadInput(f"there is no store at {address}; run a study, or pass --tracking-uri")
        with translate_store_errors(address, BadInput):
            if address.file and writing:
                address.file.parent.mkdir(parents=True, exist_ok=True)
            self._lock = sqlite.create_lock(address.file) if address.file and writing else None
            if address.file and address.exists:
                sqlite.check_integrity(address.file)
                schema.require_current_schema(address)
            with self.lock_exclusively():
                self._open_client(writing)
        self.files = files.ArtifactStore(self.client, address.file.parent if address.file else None)
        if writing:
            self.discard_abandoned_runs()

    def lock_exclusively(self) -> AbstractContextManager[object]:
        """Return a context manager that holds the exclusive write lock of a local store."""
        return self._lock or nullcontext()

    def search_runs(
        self, experiment_ids: Sequence[str], filter_string: str, *, include_deleted: bool = False
    ) -> Iterator[Run]:
        """Return every run that matches `filter_string`, oldest first.

        Filters have no escaping: never put user input in `filter_string`.
        """
        view_type = ViewType.ALL if include_deleted else ViewType.ACTIVE_ONLY
        batch_offsets = range(0, len(experiment_ids), MAX_EXPERIMENTS_PER_SEARCH)
        run_iterators = (
            self._paginate_runs(
                experiment_ids[i : i + MAX_EXPERIMENTS_PER_SEARCH], filter_string, view_type
            )
            for i in batch_offsets
        )
        return heapq.merge(*run_iterators, key=lambda run: run.info.start_time)

    def refresh_experiments(self) -> None:
        """Reload the experiments, including those created since the store was opened."""
        self.experiments = Experiments.from_client(self.client)

    def get_experiment_id(self, run_kind: RunKind) -> str | None:
        """Return the id of the experiment for `run_kind` that this user writes to."""
        experiment = self.experiments.get_writable_experiment(run_kind)
        return experiment.experiment_id if experiment else None

    def start_run(
        self,
        run_kind: RunKind,
        run_name: str,
        tags: Mapping[str, str],
        start_time: int | None = None,
    ) -> Run:
        return self.client.create_run(
            str(self.get_experiment_id(run_kind)), start_time, self.add_owner_tags(tags), run_name
        )

    def add_owner_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        """Return `tags` plus the tags that mark a run as being written by this process."""
        return {FORMAT_TAG: str(FORMAT), **tags, OWNER_TAG: self.owner}

    def log_batch(
        self,
        run: Run,
        points: Iterable[MetricPoint] = (),
        params: Mapping[str, object] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        now_ms = int(time.time() * 1000)
        self.client.log_batch(
            run.info.run_id,
            [
                Metric(metric_name, metric_value, now_ms, step)
                for metric_name, metric_value, step in points
            ],
            [
                Param(param_name, str(param_value))
                for param_name, param_value in (params or {}).items()
            ],
            [RunTag(tag_name, tag_value) for tag_name, tag_value in (tags or {}).items()],
            synchronous=True,
        )

    def discard_abandoned_runs(self, run_names: Iterable[str] = ()) -> None:
        """Discard the `RUNNING` runs of dead processes, and this process's runs in `run_names`."""
        filter_string = f"attributes.status = 'RUNNING' AND tags.`{FORMAT_TAG}` LIKE '%'"
        run_name_set, current_owner = set(run_names), self.owner
        writable_experiment_ids = [
            experiment_id
            for run_kind in RUN_KINDS
            for experiment_id in self.experiments.get_ids(run_kind, writable=True)
        ]
        with self.lock_exclusively():
            for run in list(self.search_runs(writable_experiment_ids, filter_string)):
                owner = run.data.tags.get(OWNER_TAG)
                if owner and (
                    owners.is_dead(owner)
                    or (owner == current_owner and run.info.run_name in run_name_set)
                ):
                    self.discard_run(run)

    def discard_run(self, run: Run) -> None:
        """Mark `run` as killed. A training is deleted, to be rerun; a study stays resumable."""
        self.client.set_terminated(run.info.run_id, "KILLED")
        if run.data.tags.get("verdict") == "running":
            stopped_run_name = re.sub(": running.*", ": stopped", run.info.run_name)
            self.log_batch(run, tags={"verdict": "stopped", NAME_TAG: stopped_run_name})
            self.client.update_run(run.info.run_id, name=stopped_run_name)
        if run.info.experiment_id in self.experiments.get_ids("trainings"):
            self.client.delete_run(run.info.run_id)

    def _paginate_runs(
        self, experiment_ids: Sequence[str], filter_string: str, view_type: int
    ) -> Iterator[Run]:
        seen_run_ids, page_token, order_by = set(), None, ["attributes.start_time ASC"]
        while True:
            with sqlite.disable_row_expiry() if self.address.file else nullcontext():
                run_page = self.client.search_runs(
                    list(experiment_ids), filter_string, view_type, PAGE_SIZE, order_by, page_token
                )
            for run in run_page:
                if run.info.run_id not in seen_run_ids:  # a concurrent insert shifts page offsets
                    seen_run_ids.add(run.info.run_id)
                    yield run
            if not (page_token := run_page.token):
                return

    def _open_client(self, writing: bool) -> None:
        database_path = self.address.file
        store_directory = database_path.parent if database_path else None
        if database_path is None:
            remote.require_reachable(self.address)
        elif not self.address.exists:
            sqlite.create_database(
                database_path,
                lambda client: Experiments.from_client(client).initialize_pair(
                    client, store_directory
                ),
            )
        if database_path:
            sqlite.reconnect_on_replacement(database_path)
        if database_path and writing:
            sqlite.persist_journal(database_path)
        client = MlflowClient(self.address.uri)
        self.client = client if database_path else cast(MlflowClient, remote.RetryingClient(client))
        self.refresh_experiments()
        for experiment in filter(None, map(self.experiments.get_writable_experiment, RUN_KINDS)):
            self.require_format(experiment.tags)
            if experiment.lifecycle_stage != "active":
                raise BadInput(
                    f"the experiment {experiment.name!r} in {self.address} was deleted; restore it "
                    f"with `mlflow experiments restore -x {experiment.experiment_id}`"
                )
        if writing and not (database_path and self.experiments.is_initialized):
            self.experiments.initialize_pair(self.client, store_directory)
            self.refresh_experiments()
        filter_string = " AND ".join(
            f"tags.`{FORMAT_TAG}` != '{version}'" for version in READABLE_FORMATS
        )
        for run in self.search_runs(self.experiments.get_ids("studies"), filter_string):
            self.require_format(run.data.tags)
        # Check only the newest training's format here; other trainings are checked when read.
        if trainings_experiment_id := self.get_experiment_id("trainings"):
            for newest_run in self.client.search_runs([trainings_experiment_id], max_results=1):
                self.require_format(newest_run.data.tags)

    def require_format(self, tags: Mapping[str, str]) -> None:
        require_readable_format(f"the store {self.address}", tags.get(FORMAT_TAG, FORMAT))
