"""Validation that score rows are repeats, not configs, tasks, steps or failed runs."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from stagebench.errors import BadInput, join_truncated
from stagebench.tables.sheet import Sheet, normalize_column_name, normalize_text

Label = int | float | str
_FOLD_PATTERN = re.compile(r"((cv|k).?)?(fold|split|resample)s?\W*_?(id|no|number|index|idx)?\W*")
_STEP_PATTERN = re.compile(r"(.*[\W_])?(steps?|epochs?|iter(ation)?s?|checkpoint|episode)")
_TASK_PATTERN = re.compile(r"(data.?set|task|benchmark|env(ironment)?|game|corpus)s?(.?(name|id))?")
_METRIC_OR_SPLIT_PATTERN = re.compile(r"(metric|measure|split|subset)s?(.?name)?")
_HYPERPARAMETER_PATTERN = re.compile(
    r"(params|config)[./:_].*|lr|learning.?rate|config\w*|cfg|hyper.?param\w*|batch.?size|wd|k"
    r"|weight.?decay|dropout|momentum|hidden\w*|width|depth|layers|optimizer|kappa|penalty"
    r"|lambda\w*|alpha"
)
_RUN_LOCATION_PATTERN = re.compile(r"(.*[\W_])?(dir|path|folder|run.?(name|id))")
"""A pattern for path and run id columns, which are logged as params but differ between runs."""
_UNFINISHED_STATES = {
    "killed",
    "failed",
    "fail",
    "crashed",
    "running",
    "pruned",
    "scheduled",
    "waiting",
}
_FINISHED_STATES = {"finished", "complete", "completed", "done", "ok", "success", "succeeded", ""}
_ADVICE_BY_ROW_TYPE = {
    "steps": "they are steps of one run, not seeds. Provide the last score of several runs",
    "folds": "they are folds, which share training data. Specify their count with --folds K",
    "tasks": "they are tasks, not seeds. Judge over them with --task {name}",
    "configs": "they are configs, not seeds. Provide the scores of one config, chosen on other "
    "data, on several seeds (--where {name}=… keeps one)",
    "unknown": "they may not be repeats. If they are tasks, pass --task {name}; if configs, keep "
    "one with --where {name}=…; if it only adds random variation, pass --ignore {name}",
}


@dataclass(frozen=True)
class ScoredRows:
    """One arm's rows with the parsed scores."""

    sheet: Sheet
    scores: pd.Series


def parse_label(cell_text: str) -> Label:
    """Return a canonical label, so that 1, 1.0 and 1,0 are equal, as are A and a."""
    if re.fullmatch(r"[-+]?\d+", cell_text):
        return int(cell_text)
    if re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", cell_text):
        number = float(cell_text.replace(",", "."))
        return int(number) if number.is_integer() else number
    return normalize_text(cell_text)


def is_fold_column(sheet: Sheet, column_index: int) -> bool:
    cell_texts = sheet.cells[column_index].str.lower()
    if cell_texts.nunique() < 2:
        return False
    has_fold_name = bool(_FOLD_PATTERN.fullmatch(normalize_column_name(sheet.header[column_index])))
    return (
        cell_texts.str.contains(r"\d" if has_fold_name else r"^(?:fold|split)[\W_]?\d").mean() > 0.5
    )


def require_finished_runs(sheet: Sheet, column_indices: Collection[int]) -> None:
    for column_index in column_indices:
        run_states = sheet.cells[column_index].str.lower()
        unfinished_mask = run_states.isin(_UNFINISHED_STATES)
        if (
            normalize_column_name(sheet.header[column_index]) in ("status", "state")
            and run_states.isin(_FINISHED_STATES).any()
        ):
            unfinished_mask = ~run_states.isin(_FINISHED_STATES)
        if unfinished_mask.any():
            run_name = sheet.cells[0][unfinished_mask.idxmax()]
            raise sheet.make_cell_error(
                unfinished_mask,
                column_index,
                f"the run {run_name!r:.60} is {{}}, so its score is not final. Rerun it; "
                "or, if it diverged, mark it as finished with a score of nan",
            )


def require_repeats(
    arms: Sequence[ScoredRows], column_indices: Sequence[Collection[int]], *, keyed_by: str | None
) -> None:
    """Raise BadInput if any of `column_indices` shows that the rows are not repeats.

    `column_indices` lists each arm's columns that have no assigned role. `keyed_by` is "seed",
    "unit" or None.
    """
    for scored_rows, arm_column_indices, other_arm_rows in zip(
        arms, column_indices, arms[::-1], strict=True
    ):
        type_by_column = {
            column_index: _infer_row_type(scored_rows, other_arm_rows, column_index, keyed_by)
            for column_index in arm_column_indices
        }
        if type_by_name := {
            scored_rows.sheet.get_column_name(column_index): row_type
            for column_index, row_type in type_by_column.items()
            if row_type
        }:
            row_type = min(type_by_name.values(), key=list(_ADVICE_BY_ROW_TYPE).index)
            column_name = next(
                column_name for column_name in type_by_name if type_by_name[column_name] == row_type
            )
            raise BadInput(
                f"{scored_rows.sheet.path}: its rows differ in {join_truncated(type_by_name)}: "
                + _ADVICE_BY_ROW_TYPE[row_type].format(name=column_name)
            )


def _infer_row_type_from_name(sheet: Sheet, column_index: int) -> str | None:
    column_name = sheet.header[column_index]
    if is_fold_column(sheet, column_index):
        return "folds"
    for row_type, pattern in (
        ("tasks", _TASK_PATTERN),
        ("tasks", _METRIC_OR_SPLIT_PATTERN),
        ("steps", _STEP_PATTERN),
    ):
        if pattern.fullmatch(normalize_column_name(column_name)):
            return row_type
    return "configs" if _HYPERPARAMETER_PATTERN.fullmatch(normalize_text(column_name)) else None


def reject_row_types(row_types: Collection[str], sheet: Sheet, column_index: int) -> None:
    """Raise BadInput if the pair or task column `column_index` indicates one of `row_types`."""
    column_name, row_type = (
        sheet.get_column_name(column_index),
        _infer_row_type_from_name(sheet, column_index),
    )
    if row_type in row_types and row_type:
        advice = _ADVICE_BY_ROW_TYPE[row_type].format(name=column_name)
        raise BadInput(f"{sheet.path}: its rows differ in {column_name}: {advice}")


def require_no_trend(scored_rows: ScoredRows, column_index: int) -> None:
    """Raise BadInput if the scores trend with the inferred pair column at `column_index`."""
    cell_values = [*map(parse_label, scored_rows.sheet.cells[column_index])]
    column_name = scored_rows.sheet.get_column_name(column_index)
    if all(isinstance(cell_value, int) for cell_value in cell_values) and _has_trend(
        scored_rows.scores, cell_values
    ):
        raise BadInput(
            f"{scored_rows.sheet.path}: the scores rise or fall with {column_name}, "
            "as steps of one run do. If the rows are nevertheless repeats, "
            f"pass --pair {column_name}"
        )


def _infer_row_type(
    scored_rows: ScoredRows, other_arm_rows: ScoredRows, column_index: int, keyed_by: str | None
) -> str | None:
    """Return the row type that `column_index` indicates, or None if the rows may be repeats."""
    column_name = scored_rows.sheet.header[column_index]
    cell_values = [*map(parse_label, scored_rows.sheet.cells[column_index])]
    has_same_header = other_arm_rows.sheet.header == scored_rows.sheet.header
    other_arm_values = (
        [*map(parse_label, other_arm_rows.sheet.cells[column_index])] if has_same_header else []
    )
    type_from_name = _infer_row_type_from_name(scored_rows.sheet, column_index)
    if (
        type_from_name == "tasks"
        and other_arm_values
        and set(cell_values).isdisjoint(other_arm_values)
    ):
        raise BadInput(
            f"{scored_rows.sheet.path}: the arms differ in {column_name}, "
            "so they cannot be compared"
        )
    if len(set(cell_values)) < 2:
        return None
    if all(isinstance(cell_value, str) for cell_value in cell_values):
        if _has_varying_settings(cell_values):
            return "configs"
        if keyed_by == "seed" and _RUN_LOCATION_PATTERN.fullmatch(
            normalize_column_name(column_name)
        ):
            return None
    if type_from_name == "steps" and not _HYPERPARAMETER_PATTERN.fullmatch(
        normalize_text(column_name)
    ):
        # If `keyed_by` is set or the column is unsorted, the step count is a per-run measurement.
        padded_steps = scored_rows.sheet.cells[column_index].str.rjust(20, "0")
        is_monotonic = padded_steps.is_monotonic_increasing or padded_steps.is_monotonic_decreasing
        return None if keyed_by else "steps" if is_monotonic else "unknown"
    if type_from_name:
        return None if keyed_by == "unit" and type_from_name == "tasks" else type_from_name
    if keyed_by == "unit":
        return None
    if keyed_by == "seed":
        return "unknown" if _has_group_effect(cell_values, scored_rows.scores) else None
    if all(isinstance(cell_value, int | float) for cell_value in cell_values):
        return _infer_row_type_from_numbers(np.array(cell_values, dtype=float), scored_rows.scores)
    is_wide_format = scored_rows.sheet.cells.index.equals(other_arm_rows.sheet.cells.index)
    return (
        None
        if _are_run_identifiers(cell_values, [] if is_wide_format else other_arm_values)
        else "unknown"
    )


def _has_varying_settings(cell_values: Sequence[Any]) -> bool:
    """Return whether `cell_values` contain differing name=value settings other than the seed."""
    settings = (
        re.findall(r"(?<![a-z])(?!seed)[a-z]+ ?= ?[^,;_ ]+", cell_value)
        for cell_value in cell_values
    )
    return len(set(map(tuple, settings))) > 1


def _has_group_effect(cell_values: Sequence[Label], scores: pd.Series) -> bool:
    """Return whether `scores` differ between groups of `cell_values`, by one-way ANOVA."""
    finite_mask = np.isfinite(scores.to_numpy())
    score_groups = scores[finite_mask].groupby(np.array([*map(str, cell_values)])[finite_mask])
    between_df, within_df = score_groups.ngroups - 1, finite_mask.sum() - score_groups.ngroups
    if not 0 < between_df < within_df or not isinstance(cell_values[0], str):
        return False
    residual_sum_of_squares = (score_groups.var(ddof=0) * score_groups.size()).sum()
    explained_sum_of_squares = (
        scores[finite_mask].var(ddof=0) * finite_mask.sum() - residual_sum_of_squares
    )
    with np.errstate(all="ignore"):
        return bool(
            fdtrc(
                between_df,
                within_df,
                explained_sum_of_squares / between_df / (residual_sum_of_squares / within_df),
            )
            < 1e-4
        )


def _infer_row_type_from_numbers(cell_values: Any, scores: pd.Series) -> str | None:
    """Return the row type that `cell_values` indicate, or None for a counter or measurement."""
    increments = np.unique(np.diff(np.sort(cell_values)).round(9))
    if len(increments) == 1 and len(cell_values) > 2:
        if _has_trend(scores, cell_values):
            return "unknown" if increments[0] == 1 else "steps"
        return None if increments[0] <= 2 and increments[0].is_integer() else "unknown"
    has_two_significant_digits = all(
        float(f"{cell_value:.2g}") == cell_value for cell_value in cell_values
    )
    are_unique_integers = (
        len(set(cell_values)) == len(cell_values) and (cell_values == cell_values.round()).all()
    )
    has_wide_range = cell_values.min() >= 0 and cell_values.max() >= 2 * cell_values.min()
    are_powers_of_two = cell_values.min() > 0 and (np.log2(cell_values) % 1 == 0).all()
    return (
        "unknown"
        if are_powers_of_two
        or (has_two_significant_digits and has_wide_range and not are_unique_integers)
        else None
    )


def _has_trend(scores: pd.Series, cell_values: Any) -> bool:
    with np.errstate(all="ignore"):
        rank_correlation = np.corrcoef(pd.Series(cell_values).rank(), scores.rank())[0, 1]
    return len(cell_values) > 5 and abs(rank_correlation) > 0.9


def _are_run_identifiers(cell_values: Sequence[Label], other_arm_values: Sequence[Label]) -> bool:
    """Return whether `cell_values` identify runs rather than tasks.

    An id or timestamp occurs in one row only. A task name is a word, or occurs in both arms.
    """
    cell_texts = [str(cell_value) for cell_value in cell_values if cell_value != ""]
    if len(cell_texts) < len(cell_values) / 2:
        return True  # a mostly empty column is a comment column
    if all(re.match(r"\d{1,4}[-/.]\d\d?[-/.]\d", cell_text) for cell_text in cell_texts):
        return True
    if len(set(cell_texts)) < len(cell_texts):
        return False
    if other_arm_values and set(cell_values).isdisjoint(other_arm_values):
        return True
    has_common_stem = len({re.sub(r"\d+", "", cell_text) for cell_text in cell_texts}) == 1
    return has_common_stem or all(
        re.fullmatch(r"[0-9a-f-]{6,}|[a-z]+-[a-z]+-\d+", cell_text) for cell_text in cell_texts
    )
