"""Reading of each arm's scores by pair key, with no heuristic dropping or reinterpretation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from stagebench import limits
from stagebench.errors import BadInput, join_truncated
from stagebench.tables import repeats
from stagebench.tables.layout import SEED_PATTERN, ArmRows, Layout, find_arms
from stagebench.tables.numbers import NumberParser, is_number
from stagebench.tables.repeats import Label, ScoredRows, parse_label
from stagebench.tables.sheet import normalize_column_name, normalize_text
from stagebench.tables.summaries import drop_summary_rows, require_no_mean_row

Scores = dict[str, float]
"""Scores by pair key."""


@dataclass(frozen=True)
class ScoreTable:
    """The scores read from the input files, with their pairing and excluded rows."""

    arms: dict[str, dict[str, Scores]]
    """Scores by arm name (baseline first), then by task. Without tasks, the only task is ""."""
    paired_by: str
    folds: int | None
    exclusions: list[str]


def read_scores(paths: Sequence[Path], layout: Layout) -> ScoreTable:
    arms = find_arms(paths, layout)
    arms = [_drop_non_score_rows(arm, arms, layout) for arm in arms]
    scored_arms = [ScoredRows(arm.sheet, _parse_scores(arm, arms)) for arm in arms]
    fold_count = _resolve_fold_count(arms[0], layout.folds)
    _require_repeats(arms, scored_arms, layout, fold_count)
    has_key_columns = all(arm.key_columns for arm in arms)
    scores_by_arm = {
        arm.name: _group_scores_by_key(
            arm if has_key_columns else replace(arm, key_columns=()), arm_rows.scores, layout
        )
        for arm, arm_rows in zip(arms, scored_arms, strict=True)
    }
    is_paired_by_row = len(paths) == 1 and (layout.arm is None or layout.one_arm)
    has_one_score_per_task = all(
        len(task_scores) == 1 for arm in scores_by_arm.values() for task_scores in arm.values()
    )
    if layout.paired and not (has_key_columns or is_paired_by_row or has_one_score_per_task):
        raise BadInput(
            f"{join_truncated(paths)}: no seed column pairs the arms. Select one with --pair "
            "or, if every row is an independent run with one config, pass --unpaired"
        )
    paired_by = (
        " and ".join(map(arms[0].sheet.get_column_name, arms[0].key_columns))
        if has_key_columns
        else "row"
    )
    exclusion_notes = [
        f"{arm.sheet.path}, {note}" if paths[1:] else note
        for arm in arms
        for note in arm.sheet.exclusions
    ]
    return ScoreTable(scores_by_arm, paired_by, fold_count, list(dict.fromkeys(exclusion_notes)))


def _drop_non_score_rows(arm: ArmRows, arms: Sequence[ArmRows], layout: Layout) -> ArmRows:
    """Drop notes, summary rows, and the trailing empty cells of an unpaired score column."""
    sheet = arm.sheet
    is_wide_format = layout.arm is None and arms[0].sheet.path == arms[-1].sheet.path
    limits.check_limit(f"scores of {arm.name}", len(sheet.cells), limits.MAX_SCORE_COUNT)
    score_column_indices = (
        [other_arm.column for other_arm in arms] if is_wide_format else [arm.column]
    )
    nonempty_mask = sheet.cells != ""
    prose_mask = sheet.cells[0].str.contains(r"[^\d\s].*\s|^[#`*=_]")
    sheet = sheet.drop_rows(
        nonempty_mask[0] & (nonempty_mask.sum(axis=1) == 1) & prose_mask, "a note"
    )
    task_column_indices = [sheet.find_column(layout.task)] if layout.task else []
    for column_index in dict.fromkeys(
        [*arm.key_columns, *task_column_indices, *({0} - arm.reserved_columns)]
    ):
        sheet = drop_summary_rows(sheet, column_index, score_column_indices)
    if is_wide_format and not any(
        is_number(sheet.cells[key_column_index]).all() for key_column_index in arm.key_columns
    ):
        require_no_mean_row(sheet, score_column_indices)
    if is_wide_format and not layout.paired:
        trailing_empty_mask = (sheet.cells[arm.column] == "").astype(bool)[::-1].cummin()[::-1]
        sheet = sheet.drop_rows(trailing_empty_mask, f"no score of {arm.name}")
    return replace(arm, sheet=sheet)


def _parse_scores(arm: ArmRows, arms: Sequence[ArmRows]) -> pd.Series:
    sheet, cell_texts = arm.sheet, arm.sheet.cells[arm.column]
    if len(cell_texts) < 2:
        raise BadInput(
            f"{sheet.path} has {len(cell_texts)} scores of {arm.name}; at least 2 are required"
        )
    if (spread_mask := cell_texts.str.contains(r"\d.*(?:±|\+/?-|\\pm|\().*\d")).any():
        raise sheet.make_cell_error(
            spread_mask, arm.column, "{} is a mean ± a spread; provide one score per run"
        )
    if (empty_mask := cell_texts == "").any():
        raise sheet.make_cell_error(
            empty_mask, arm.column, "the cell is empty; write nan if it diverged"
        )
    if (non_numeric_mask := ~is_number(cell_texts)).any():
        raise sheet.make_cell_error(
            non_numeric_mask, arm.column, "{} is not a number; write nan if it diverged"
        )
    has_percent = any(
        other_arm.sheet.cells[other_arm.column].str.endswith("%").any() for other_arm in arms
    )
    if has_percent and (no_percent_mask := cell_texts.str.contains(r"\d$")).any():
        raise sheet.make_cell_error(
            no_percent_mask, arm.column, "{} has no %, but other scores do; use one format"
        )
    same_file_arms = [other_arm for other_arm in arms if other_arm.sheet.path == sheet.path]
    combined_table = pd.concat([other_arm.sheet.cells for other_arm in same_file_arms])
    combined_table = replace(sheet, cells=combined_table[~combined_table.index.duplicated()])
    return NumberParser(
        combined_table, {other_arm.column for other_arm in same_file_arms}
    ).parse_column(arm.column)[cell_texts.index]


def _resolve_fold_count(arm: ArmRows, requested_count: int | None) -> int | None:
    """Return the fold count detected in the table, or else `requested_count`.

    Detection requires recurring fold numbers; unique fold numbers may span several repeats.
    """
    if len(arm.key_columns) < 2 or not arm.sheet.cells[arm.key_columns[1]].duplicated().any():
        return requested_count
    detected_count = len({*map(parse_label, arm.sheet.cells[arm.key_columns[1]])})
    if requested_count not in (None, detected_count):
        raise BadInput(
            f"{arm.sheet.path} has {detected_count} folds, not {requested_count} as set by --folds"
        )
    return detected_count


def _require_repeats(
    arms: Sequence[ArmRows],
    scored_arms: Sequence[ScoredRows],
    layout: Layout,
    fold_count: int | None,
) -> None:
    unassigned_columns = [
        set(arm.sheet.cells) - arm.reserved_columns - {*arm.key_columns} for arm in arms
    ]
    for arm, arm_columns in zip(arms, unassigned_columns, strict=True):
        repeats.require_finished_runs(arm.sheet, arm_columns)
        for key_column_index in arm.key_columns:
            if not SEED_PATTERN.fullmatch(
                normalize_column_name(arm.sheet.header[key_column_index])
            ):
                row_types = ["steps", "tasks", "configs", *([] if fold_count else ["folds"])]
                repeats.reject_row_types(row_types, arm.sheet, key_column_index)
        if layout.task:
            repeats.reject_row_types(
                ["steps", "folds"], arm.sheet, arm.sheet.find_column(layout.task)
            )
        arm_columns -= {
            column_index
            for column_index in arm_columns
            if SEED_PATTERN.fullmatch(normalize_column_name(arm.sheet.header[column_index]))
        }
    first_arm = arms[0]
    keyed_by = None
    if any(
        SEED_PATTERN.fullmatch(normalize_column_name(first_arm.sheet.header[key_column_index]))
        for key_column_index in first_arm.key_columns
    ):
        keyed_by = "seed"
    elif first_arm.key_columns:
        keyed_by = "unit"
        if not (layout.pair or layout.task or fold_count):
            repeats.require_no_trend(scored_arms[0], first_arm.key_columns[0])
    task_labels_per_arm = [
        arm_rows.sheet.cells[arm_rows.sheet.find_column(layout.task)].map(parse_label)
        for arm_rows in scored_arms
        if layout.task
    ]
    for task_label in task_labels_per_arm[0].unique() if task_labels_per_arm else [None]:
        task_rows = [
            _select_rows(arm_rows, task_labels == task_label)
            for arm_rows, task_labels in zip(scored_arms, task_labels_per_arm, strict=False)
        ] or scored_arms
        repeats.require_repeats(task_rows, unassigned_columns, keyed_by=keyed_by)


def _select_rows(scored_rows: ScoredRows, row_mask: pd.Series) -> ScoredRows:
    return ScoredRows(
        replace(scored_rows.sheet, cells=scored_rows.sheet.cells[row_mask]),
        scored_rows.scores[row_mask],
    )


def _group_scores_by_key(arm: ArmRows, row_scores: pd.Series, layout: Layout) -> dict[str, Scores]:
    sheet = arm.sheet
    scores_by_task: dict[str, dict[tuple[Label, ...], float]] = {}
    task_column_indices = [sheet.find_column(layout.task)] if layout.task else []
    for column_index in (*arm.key_columns, *task_column_indices):
        cell_texts = sheet.cells[column_index]
        # In a sequence such as 1, 2, 3 or run1, run2, run3, a label with no digit is invalid.
        digit_mask = cell_texts.str.contains(r"\d")
        label_stems = cell_texts[digit_mask].str.lower().str.replace(r"[-\d.,]+", "", regex=True)
        is_numbered_sequence = (
            column_index not in task_column_indices
            and digit_mask.mean() > 0.5
            and label_stems.nunique() == 1
        )
        if (invalid_mask := (cell_texts == "") | (~digit_mask & is_numbered_sequence)).any():
            message = (
                f"{{}} is not a {sheet.get_column_name(column_index)}; "
                "if it is a summary, remove it"
            )
            raise sheet.make_cell_error(invalid_mask, column_index, message)
    for line_number, score, *cell_texts in zip(
        row_scores.index,
        row_scores,
        *(sheet.cells[column_index] for column_index in (*task_column_indices, *arm.key_columns)),
        strict=True,
    ):
        score_by_key = scores_by_task.setdefault(
            normalize_text(cell_texts.pop(0)) if task_column_indices else "", {}
        )
        pair_key = tuple(map(parse_label, cell_texts)) or (len(score_by_key),)
        if pair_key in score_by_key:
            key_description = ", ".join(
                f"{sheet.get_column_name(column_index)} {label}"
                for column_index, label in zip(arm.key_columns, pair_key, strict=True)
            )
            raise BadInput(
                f"{sheet.path}, line {line_number}: {key_description} of {arm.name} is repeated. "
                "If the rows are of several tasks, pass --task; if of several configs or steps, "
                "keep one with --where"
            )
        score_by_key[pair_key] = score
    return {
        task_name: {
            "/".join(map(str, pair_key)): task_scores[pair_key]
            for pair_key in sorted(task_scores, key=_get_sort_key)
        }
        for task_name, task_scores in sorted(scores_by_task.items())
    }


def _get_sort_key(pair_key: tuple[Label, ...]) -> list[tuple[bool, Label]]:
    return [(isinstance(label, str), label) for label in pair_key]
