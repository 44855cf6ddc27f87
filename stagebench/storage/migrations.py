"""The formats of stores and archives.

Each run is tagged with its format version and is never rewritten in another format. One store
may therefore contain several formats, and a read-only or shared store can still be opened.

1. The initial release.
2. Plans, reports and trainings record each arm's engine, and trainings record their dependencies.
   A study records its looks and stop reason. A training's link tag gives its role in the study.
3. An arm's code is a list of ideas, and a challenger names the config that it is compared with.
   Families have runs.
4. Trainings have a generation and a checksum, and reports the cost of revalidation. A failed
   study's error tag has no advice on resuming.
5. A plan names its protocol version and its tuner. Tuning trials have their own seeds, and looks
   the incumbents' regrets.

A file is upgraded as it is read. A field that has only been added needs no upgrade, if its default
matches the older format's semantics. A verdict is never migrated: `reporting.format_1` has the
rule that studies in format 1 declared.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from stagebench.errors import BadInput
from stagebench.records.base import ARMS, get_other_arm
from stagebench.records.plan import Plan
from stagebench.records.report import Report
from stagebench.records.secrets import mask_secrets
from stagebench.records.source_code import Columns, Table
from stagebench.records.training import Role

if TYPE_CHECKING:
    from mlflow.entities import Run

FORMAT = 5
READABLE_FORMATS = tuple(str(version) for version in range(1, FORMAT + 1))
FORMAT_TAG = "stagebench.format"
_FILES_WITH_COMMANDS = {"report.json", "report.html", "course.json", "stdout.txt", "stderr.txt"}
_PLACEHOLDER_ROW_COUNT = 100


def require_readable_format(description: str, format_version: object) -> None:
    if str(format_version) not in READABLE_FORMATS:
        raise BadInput(
            f"{description} is in format {format_version!s:.20}, from a newer stagebench; "
            f"this one reads formats up to {FORMAT}. Upgrade stagebench"
        )


def upgrade_document(file_name: str, document: Any, format_version: int) -> Any:
    """Return a study's JSON `document` converted from `format_version` to the current format."""
    for source_version in range(format_version, FORMAT):
        if upgrade_function := _UPGRADES.get((source_version, file_name)):
            document = upgrade_function(document)
    return document


def is_format_1(tags: Mapping[str, str]) -> bool:
    return tags[FORMAT_TAG] == "1"


def read_error_tag(tags: Mapping[str, str]) -> str:
    """Return a study's error message, without the advice that formats up to 3 appended."""
    error_message = tags.get("error", "")
    return (
        error_message.partition("\nFinished trainings")[0]
        if int(tags[FORMAT_TAG]) <= 3
        else error_message
    )


def upgrade_exported_files(files: dict[str, bytes], tags: Mapping[str, str]) -> dict[str, bytes]:
    """Return `files`, masking the secrets that format 1 stored in commands and their output."""
    file_names_to_mask = files.keys() & _FILES_WITH_COMMANDS if is_format_1(tags) else ()
    return files | {
        file_name: mask_secrets(files[file_name].decode(errors="replace")).encode()
        for file_name in file_names_to_mask
    }


def is_format_1_description(description: str, generated_description: str) -> bool:
    """Return whether `description` is an unedited format 1 description, which has no digest."""
    # Moving a run changes only its links.
    has_same_text = (
        description.partition("[Report](")[0] == generated_description.partition("[Report](")[0]
    )
    return has_same_text and description.endswith(")")


def list_format_1_run_names(tags: Mapping[str, str]) -> list[str]:
    """Return the possible generated run names of a format 1 study, which has no name tag."""
    suffixes = "no verdict yet", f"{tags.get('verdict')} {tags.get('effect')}"
    return [f"{tags.get('idea')}: {suffix}" for suffix in suffixes]


def get_changed_settings(report: Report) -> str:
    """Return the options that changed the trainings. For format 1, parse the command."""
    if report.notes.changed_settings or report.notes.arms_digest:
        return report.notes.changed_settings
    return " ".join(sorted(re.findall(r"--(?:epochs|preset|space) \S+", report.how_to_run)))


def infer_format_1_roles(
    runs: Sequence["Run"], plan: Plan, report: Report | None
) -> Iterator[tuple["Run", Role]]:
    """Yield each of `runs` with its inferred role. A format 1 link tag is only "used"."""
    for arm, run in product(ARMS, runs):
        tags: Any = run.data.tags
        if tags["code"] != plan.get_cache_key(arm):
            continue
        is_challenger = False
        if report and tags["phase"] == "confirm":
            incumbent_config, seed = (
                report.bench_report.get_config(arm),
                int(run.data.params["seed"]),
            )
            is_challenger = (
                tags["key"] != plan.create_spec(arm, "confirm", incumbent_config, seed).key
            )
        yield run, Role(arm, tags["phase"], is_challenger)


def generate_format_1_tables(
    table: Table, plan: Plan, dimension_sizes: Iterable[int]
) -> Iterator[Table]:
    """Yield a placeholder table for each input and class count in `dimension_sizes`.

    Format 1 may have derived different inputs from `table`; only the weight shapes give the
    input count.
    """
    sorted_sizes, row_indices = sorted(dimension_sizes), np.arange(_PLACEHOLDER_ROW_COUNT)
    class_counts = sorted_sizes if plan.metric.name == "accuracy" else [0]
    for input_count, class_count in product(sorted_sizes, class_counts):
        numeric_features = np.zeros((len(row_indices), input_count))
        categorical_features = np.zeros((len(row_indices), 0), dtype=int)
        target_values = row_indices % class_count if class_count else row_indices.astype(float)
        columns = Columns(
            numeric_features, categorical_features, target_values, class_count, row_indices
        )
        yield table.model_copy(
            update={"columns": columns, "digest": f"{input_count} {class_count}"}
        )


def _upgrade_log_from_1(log: Any) -> Any:
    evaluated_configs = {
        arm: [{"config": config, "seeds": 4} for config in configs]
        for arm, configs in log["tried"].items()
    }
    return log | {"tried": evaluated_configs, "contenders": [], "stop": None}


def _upgrade_log_from_2(log: Any) -> Any:
    def build_comparison_set(ranked_configs: Any) -> Any:
        challengers = [
            {
                "arm": arm,
                "config": ranked_configs[arm][rank],
                "against": ranked_configs[get_other_arm(arm)][0],
            }
            for rank in (1, 2)
            for arm in ARMS
            if rank < len(ranked_configs[arm])
        ]
        return {"leaders": {arm: ranked_configs[arm][0] for arm in ARMS}, "rivals": challengers}

    comparison_sets = list(map(build_comparison_set, log.pop("contenders")))
    return log | {"lineups": comparison_sets}


def _upgrade_source_code_from_2(source_code: Any) -> Any:
    baseline_sources = [source_code["baseline"]] if source_code["baseline"] else []
    return source_code | {
        "idea": [source_code["idea"]],
        "baseline": baseline_sources,
        "head_to_head": bool(baseline_sources),
    }


def _upgrade_plan_from_4(plan: Any) -> Any:
    tuning = "race" if plan.get("racing") else "grid"
    tuner_fields = "budget", "extensions", "zoom", "racing"
    other_fields = {name: value for name, value in plan.items() if name not in tuner_fields}
    return other_fields | {"protocol_version": 1, "tuning": tuning}


_UPGRADES: dict[tuple[int, str], Callable[[Any], Any]] = {
    (1, "course.json"): _upgrade_log_from_1,
    (2, "course.json"): _upgrade_log_from_2,
    (2, "subject.json"): _upgrade_source_code_from_2,
    (4, "plan.json"): _upgrade_plan_from_4,
}
"""Upgrade functions by source format and file name."""
