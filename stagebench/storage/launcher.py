"""The run that `mlflow run` creates before it starts stagebench."""

from mlflow.entities import Run

from stagebench.records import formatting
from stagebench.storage import studies, view
from stagebench.storage.entries import DESCRIPTION_TAG
from stagebench.storage.families import Family
from stagebench.storage.store import Store

DEFAULT_EXPERIMENT = "0"


class Launcher:
    """The run created by `mlflow run`, which stores the verdict and a link to the study."""

    def __init__(self, store: Store, run_id: str, *, single_study: bool = False) -> None:
        """Open `run_id`. `single_study` means that the command's only study may use this run."""
        self._store, self._single_study = store, single_study
        self._run = store.client.get_run(run_id)
        # Tag the owner, so that the run is terminated if both processes are killed.
        store.log_batch(self._run, tags=store.add_owner_tags({}))

    @property
    def run_for_study(self) -> Run | None:
        """The launcher's run, if the user chose its experiment."""
        is_user_experiment = self._run.info.experiment_id != DEFAULT_EXPERIMENT
        return self._run if self._single_study and is_user_experiment else None

    def publish_study_link(self, study: studies.Study | Family) -> None:
        run_info, report = study.run.info, study.record
        if run_info.run_id != self._run.info.run_id:
            study_link = f"[Study]({view.build_run_link(run_info.experiment_id, run_info.run_id)})"
            description_tags = {
                DESCRIPTION_TAG: f"{formatting.escape_markdown(report.verdict)}  \n{study_link}"
            }
            self._store.log_batch(self._run, tags=description_tags | {"study": study.id})
            self._store.client.update_run(
                self._run.info.run_id, name=studies.choose_run_name(self._run, study.headline)
            )

    def terminate_run(self, status: str) -> None:
        """Terminate the run with `status`, in case the `mlflow run` process was killed."""
        self._store.client.set_terminated(self._run.info.run_id, status)
