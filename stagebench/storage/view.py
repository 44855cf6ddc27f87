"""MLflow UI integration: saved views, the experiment's description, and links.

The formats of the view and of the links are internal to MLflow. A browser test detects
changes to those formats.
"""

import json
import time
from collections.abc import Mapping, Sequence
from urllib.parse import quote, urlencode

LEADERBOARD_VIEW_KEY = "leaderboard"
_TABLE_QUERY = "workflowType=machine_learning"
_VIEW_TAG_PREFIX = "mlflow.sharedViewState."
_TRAININGS_PREFIX = "trainings-"
VIEW_TAG = _VIEW_TAG_PREFIX + LEADERBOARD_VIEW_KEY
_COLUMN_WIDTHS = {
    "tags.`verdict`": 105,
    "tags.`effect`": 90,
    "tags.`interval`": 220,
    "tags.`metric`": 105,
    "tags.`track`": 120,
    "metrics.`effect_pct`": 110,
    "tags.`p`": 80,
    "tags.`seeds`": 70,
}


def _serialize_view(
    view_name: str,
    column_widths: dict[str, int],
    filter_string: str,
    order_by: str,
    *,
    ascending: bool,
    created_at: int = 0,
) -> str:
    view_state = {
        "selectedColumns": list(column_widths),
        "columnOrder": list(column_widths),  # without columnOrder, columnWidths is ignored
        "columnWidths": column_widths,
        "searchFilter": filter_string,
        "orderByKey": order_by,
        "orderByAsc": ascending,
    }
    return json.dumps({"name": view_name, "createdAt": created_at, "state": json.dumps(view_state)})


TAGS = {
    VIEW_TAG: _serialize_view(
        "Leaderboard", _COLUMN_WIDTHS, "tags.rerun = 'no'", "attributes.start_time", ascending=False
    ),
    "mlflow.experimentKind": "custom_model_development",
    "mlflow.note.content": (
        "Choose *Model training*, *Runs* and the view *Leaderboard*; or run `stagebench ui`."
        "  \nEach run is a study of an idea, with its verdict in its name. Its description links "
        "to its report and its trainings.  \n"
        "To compare studies, go by `effect_pct` with `effect_pct_low` and `effect_pct_high`: the "
        "change in the study's `metric`, in percent, and its interval at `ci_level`."
    ),
}


def build_leaderboard_link(experiment_id: str) -> str:
    return _build_table_link(experiment_id, viewStateShareKey=LEADERBOARD_VIEW_KEY)


def build_search_link(experiment_id: str, filter_string: str, order_by: str) -> str:
    """Return a link to a run search. Unlike a saved view, a search link cannot select columns."""
    return _build_table_link(
        experiment_id, searchFilter=filter_string, orderByKey=order_by, orderByAsc="true"
    )


def build_trainings_view_link(experiment_id: str, study_id: str) -> str:
    return _build_table_link(experiment_id, viewStateShareKey=_TRAININGS_PREFIX + study_id)


def _build_table_link(experiment_id: str, **query: str) -> str:
    """Return a link to the run table of one experiment.

    With several experiments, MLflow searches for the view in the first experiment that loads.
    """
    return f"#/experiments/{experiment_id}/runs?{_TABLE_QUERY}&{urlencode(query, quote_via=quote)}"


def format_trainings_tag(study_id: str) -> str:
    return _VIEW_TAG_PREFIX + _TRAININGS_PREFIX + study_id


def build_trainings_view(
    study_id: str, view_name: str, filter_string: str, columns: Sequence[str]
) -> tuple[str, str]:
    """Return the experiment tag's key and value for a view sorted by its first column."""
    column_widths = dict.fromkeys([*columns, "attributes.`Duration`"], 120)
    now_ms = int(time.time() * 1000)
    return format_trainings_tag(study_id), _serialize_view(
        view_name, column_widths, filter_string, columns[0], ascending=True, created_at=now_ms
    )


def list_studies_with_view(tags: Mapping[str, str]) -> list[str]:
    """Return the ids of the studies that have a saved view, the oldest view first."""
    prefix = format_trainings_tag("")
    creation_time_by_study_id = {
        tag_key.removeprefix(prefix): json.loads(view_json)["createdAt"]
        for tag_key, view_json in tags.items()
        if tag_key.startswith(prefix)
    }
    return sorted(creation_time_by_study_id, key=creation_time_by_study_id.__getitem__)


def build_run_link(experiment_id: str, run_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}?{_TABLE_QUERY}"


def build_artifact_link(experiment_id: str, run_id: str, artifact_name: str) -> str:
    return build_run_link(experiment_id, run_id).replace("?", f"/artifacts/{artifact_name}?")
