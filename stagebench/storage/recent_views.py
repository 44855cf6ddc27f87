"""The saved views that define the columns of a study's trainings in the MLflow UI.

A view is a tag of the trainings' experiment, and MLflow reads all such tags for each new run. With
500 views a training takes twice as long to write, so only the latest studies have a view.
"""

from contextlib import suppress

from mlflow.exceptions import MlflowException

from stagebench.errors import BadInput
from stagebench.records import formatting
from stagebench.storage import studies, trainings, view
from stagebench.storage.store import Store
from stagebench.storage.studies import Study

MAX_VIEWS = 20


def add_view(study: Study) -> None:
    """Save the trainings view of `study`, and delete the oldest views beyond `MAX_VIEWS`."""
    store, notes = study.store, study.record.notes
    experiment_id = store.get_experiment_id("trainings")
    if notes.imported or experiment_id is None:
        return
    view_name = f"{formatting.format_title(notes):.100} {study.id[:8]}"
    view_tag = view.build_trainings_view(
        study.id, view_name, trainings.build_study_filter(study.id), _get_view_columns(study)
    )
    store.client.set_experiment_tag(experiment_id, *view_tag)
    store.refresh_experiments()
    for study_id in view.list_studies_with_view(store.experiments.get_tags("trainings"))[
        :-MAX_VIEWS
    ]:
        _remove_view(store, experiment_id, study_id)


def _get_view_columns(study: Study) -> list[str]:
    bench_report, notes = study.record.bench_report, study.record.notes
    hyperparameters = {**bench_report.baseline.best_cfg, **bench_report.idea.best_cfg}
    return [
        trainings.format_role_column(study.id),
        f"metrics.`{trainings.SCORE_PREFIX['confirm']}{notes.metric.name}`",
        *(f"params.`{param_name}`" for param_name in (*list(hyperparameters)[:8], "seed")),
        f"metrics.`{trainings.SCORE_PREFIX['tune']}{notes.tuning_objective.name}`",
    ]


def _remove_view(store: Store, experiment_id: str, study_id: str) -> None:
    """Delete the view of `study_id`, and link its description to a default-column search."""
    with suppress(MlflowException):  # already deleted by another process
        store.client.delete_experiment_tag(experiment_id, view.format_trainings_tag(study_id))
    store.refresh_experiments()
    for study in studies.search_studies(store, study_id=study_id):
        with suppress(BadInput):  # the study is corrupt
            store.log_batch(study.run, tags=study.get_description_tags())
