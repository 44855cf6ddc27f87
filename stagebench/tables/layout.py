"""Location of each arm's scores: a column, a set of labelled rows, or a file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from stagebench.errors import BadInput, join_truncated, make_unknown_name_error
from stagebench.tables import repeats
from stagebench.tables.numbers import is_number
from stagebench.tables.repeats import parse_label
from stagebench.tables.sheet import (
    Sheet,
    find_matches,
    normalize_column_name,
    normalize_text,
    read_sheet,
)

SEED_PATTERN = re.compile(r"(.*[\W_])?seeds?([\W_]*(id|no|number))?\W*|random_state")
_PAIRING_COLUMN_NAMES = (
    "pair",
    "replicate",
    "repeat",
    "repetition",
    "subject",
    "id",
    "run",
    "trial",
)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The user's options that locate the scores in a table."""

    baseline: str | None = None
    idea: str | None = None
    arm: str | None = None
    value: str | None = None
    pair: str | None = None
    task: str | None = None
    where: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    folds: int | None = None
    paired: bool = True
    one_arm: bool = False
    """Whether a fixed target replaces the baseline."""


@dataclass(frozen=True)
class ArmRows:
    """The rows and the column that contain one arm's scores."""

    name: str
    sheet: Sheet
    column: int
    """The index of the score column."""
    reserved_columns: set[int]
    """The indices of the columns that `Layout` assigns a role to."""
    key_columns: tuple[int, ...] = ()


def find_arms(paths: Sequence[Path], layout: Layout) -> list[ArmRows]:
    arms = (
        _find_arms_in_two_files(paths, layout)
        if paths[1:]
        else _find_arms_in_one_file(paths[0], layout)
    )
    if len({arm.name for arm in arms}) < len(arms):
        raise BadInput(f"the baseline and the idea are both {arms[0].name!r}")
    return [replace(arm, key_columns=_find_key_columns(arm, layout)) for arm in arms]


def _find_arms_in_one_file(path: Path, layout: Layout) -> list[ArmRows]:
    if layout.one_arm and not layout.arm:
        return [_read_single_arm(path, None, replace(layout, value=layout.idea or layout.value))]
    requested_names = [layout.idea] if layout.one_arm else [layout.baseline, layout.idea]
    arm_names = [arm_name for arm_name in requested_names if arm_name is not None]
    if arm_names != requested_names:
        raise BadInput("select the arms with --baseline and --idea, or pass a file for each")
    if (layout.arm is None) != (layout.value is None):
        raise BadInput(
            "a long-format table requires both --arm and --value, got "
            f"arm={layout.arm!r}, value={layout.value!r}"
        )
    if layout.arm is None or layout.value is None:
        sheet, reserved_columns = _apply_filters(read_sheet(path, arm_names), layout)
        column_indices = [sheet.find_column(arm_name) for arm_name in arm_names]
        if column_indices[0] == column_indices[1]:
            raise BadInput(f"the baseline and the idea are both {layout.idea!r}")
        reserved_columns |= {*column_indices}
        return [
            ArmRows(arm_name, sheet, column_index, reserved_columns)
            for arm_name, column_index in zip(arm_names, column_indices, strict=True)
        ]
    sheet, reserved_columns = _apply_filters(read_sheet(path, [layout.arm, layout.value]), layout)
    label_column_index, column_index = (
        sheet.find_column(layout.arm),
        sheet.find_column(layout.value),
    )
    mask_by_arm = {
        arm_name: _match_rows(sheet, label_column_index, arm_name) for arm_name in arm_names
    }
    match_counts = pd.DataFrame(mask_by_arm).sum(axis=1)
    if len(mask_by_arm) < len(arm_names) or (match_counts > 1).any():
        raise BadInput(f"the baseline and the idea are both {layout.idea!r}")
    other_labels = join_truncated(
        repr(label) for label in sheet.cells[label_column_index][match_counts == 0].unique()
    )
    sheet = sheet.drop_rows(match_counts == 0, f"of neither arm ({other_labels})")
    sheet_by_arm = {
        arm_name: replace(sheet, cells=sheet.cells.loc[row_mask[row_mask].index])
        for arm_name, row_mask in mask_by_arm.items()
    }
    return [
        ArmRows(
            arm_name, arm_sheet, column_index, reserved_columns | {label_column_index, column_index}
        )
        for arm_name, arm_sheet in sheet_by_arm.items()
    ]


def _find_arms_in_two_files(paths: Sequence[Path], layout: Layout) -> list[ArmRows]:
    if len(paths) > 2 or layout.arm or layout.one_arm:
        raise BadInput(
            f"pass one file, or one for each arm with neither --arm nor --target, got {len(paths)}"
        )
    file_stems = [path.name.partition(".")[0] for path in paths]
    arm_names = [*map(str, paths)] if file_stems[0] == file_stems[1] else file_stems
    arm_names = [layout.baseline or arm_names[0], layout.idea or arm_names[1]]
    arms = [
        _read_single_arm(path, arm_name, layout)
        for path, arm_name in zip(paths, arm_names, strict=True)
    ]
    baseline_header, idea_header = (
        normalize_column_name(arm.sheet.header[arm.column]) for arm in arms
    )
    if (
        baseline_header != idea_header
        and baseline_header
        and idea_header
        and {baseline_header, idea_header} != {*map(normalize_column_name, file_stems)}
    ):
        raise BadInput(
            f"{paths[0]} has scores of {baseline_header!r}, and {paths[1]} of {idea_header!r}"
        )
    return arms


def _read_single_arm(path: Path, arm_name: str | None, layout: Layout) -> ArmRows:
    sheet, reserved_columns = _apply_filters(
        read_sheet(path, [layout.value] if layout.value else []), layout
    )
    if layout.value:
        column_indices = [sheet.find_column(layout.value)]
    else:
        key_columns = {*_find_key_columns(ArmRows("", sheet, -1, reserved_columns), layout)}
        column_indices = [
            column_index
            for column_index in sheet.cells
            if column_index not in reserved_columns | key_columns
        ]
        # A first column that is unnamed or named "id" is an index.
        if len(column_indices) > 1 and normalize_column_name(sheet.header[0]) in ("", "id"):
            column_indices = [column_index for column_index in column_indices if column_index != 0]
        column_indices = [
            column_index
            for column_index in column_indices
            if is_number(sheet.cells[column_index]).any()
        ]
    if len(column_indices) != 1:
        candidate_names = join_truncated(map(sheet.get_column_name, column_indices)) or "none"
        raise BadInput(
            f"{path}: select the scores with --value; its numeric columns are: {candidate_names}"
        )
    return ArmRows(
        arm_name or sheet.get_column_name(column_indices[0]),
        sheet,
        column_indices[0],
        reserved_columns | {*column_indices},
    )


def _apply_filters(sheet: Sheet, layout: Layout) -> tuple[Sheet, set[int]]:
    """Return the rows that match `layout.where`, and the columns that the options reserve."""
    for column_name, required_label in layout.where.items():
        row_mask = _match_rows(sheet, sheet.find_column(column_name), required_label)
        sheet = sheet.drop_rows(~row_mask, f"not {column_name}={required_label}")
    reserved_names = (*layout.where, *layout.ignore, *filter(None, [layout.task]))
    return sheet, {sheet.find_column(column_name) for column_name in reserved_names}


def _match_rows(sheet: Sheet, column_index: int, label: str) -> pd.Series:
    """Return a mask of the rows whose cell in `column_index` matches `label`."""
    unique_texts = list(sheet.cells[column_index].unique())
    matching_texts = [
        cell_text for cell_text in unique_texts if parse_label(cell_text) == parse_label(label)
    ]
    if (
        len({normalize_text(cell_text).replace(",", ".") for cell_text in matching_texts}) > 1
        and "." in label
    ):
        raise BadInput(
            f"{sheet.path}: {label} matches each of {join_truncated(matching_texts)}; rename them"
        )
    if not (
        matching_texts := matching_texts
        or [unique_texts[text_index] for text_index in find_matches(unique_texts, label)]
    ):
        error = make_unknown_name_error(
            sheet.get_column_name(column_index), label, filter(None, unique_texts)
        )
        raise BadInput(f"{sheet.path}: {error}")
    return sheet.cells[column_index].isin(matching_texts)


def _find_key_columns(arm: ArmRows, layout: Layout) -> tuple[int, ...]:
    """Return the columns that identify an arm's rows and pair the rows across arms."""
    sheet = arm.sheet
    name_by_column = {
        column_index: normalize_column_name(column_name)
        for column_index, column_name in enumerate(sheet.header)
        if column_index not in arm.reserved_columns
    }
    fold_column_indices = [
        column_index
        for column_index in name_by_column
        if repeats.is_fold_column(sheet, column_index)
    ]
    seed_column_indices = [
        column_index
        for column_index, column_name in name_by_column.items()
        if SEED_PATTERN.fullmatch(column_name)
    ]
    if layout.pair:
        seed_column_indices = [sheet.find_column(layout.pair)]
    if (
        len(
            {
                tuple(map(parse_label, sheet.cells[column_index]))
                for column_index in seed_column_indices
            }
        )
        > 1
    ):
        seed_names = join_truncated(map(sheet.get_column_name, seed_column_indices))
        raise BadInput(
            f"{sheet.path} has several seed columns ({seed_names}); choose one with --pair"
        )
    unit_column_indices = [
        column_index
        for unit_name in _PAIRING_COLUMN_NAMES
        for column_index, column_name in name_by_column.items()
        if column_name == unit_name and layout.paired
    ]
    return tuple(
        dict.fromkeys([*(seed_column_indices + unit_column_indices)[:1], *fold_column_indices[:1]])
    )
