"""Conversion of a training table to arrays independent of the file's order and formatting."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from stagebench import limits
from stagebench.errors import BadInput, join_truncated, make_unknown_name_error
from stagebench.records.base import compute_json_digest
from stagebench.records.source_code import Columns, Table, TableOptions
from stagebench.tables.columns import Column, is_missing, read_columns
from stagebench.tables.leaks import has_target_leakage
from stagebench.tables.numbers import is_number
from stagebench.tables.sheet import Sheet, normalize_text, read_sheet
from stagebench.tables.summaries import drop_summary_rows

MIN_ROWS, MIN_SPLIT_UNITS = 30, 10
MAX_INTEGER_CLASSES = 10
FOOTER_ROWS = 5
"""The number of trailing rows that are searched for a total."""
TASKS = ("classification", "regression")
ROW_LABEL_NAMES = {"", "id", "index", "row", "rownames", "unnamed: 0"}


@dataclass(frozen=True)
class _Examples:
    """Parsed examples, in the file's row order."""

    inputs: list[Column]
    target: Any
    class_count: int
    split_units: Any
    """Each row's group or time, or None without --group or --time."""
    notes: list[str]


def read_examples(path: Path, options: TableOptions) -> Table:
    if options.task not in (None, *TASKS):
        raise make_unknown_name_error("task", str(options.task), TASKS)
    if options.group and options.time:
        raise BadInput(
            f"--group and --time are mutually exclusive, got {options.group!r} and {options.time!r}"
        )
    examples = _parse_examples(path, options)
    pyarrow.default_memory_pool().release_unused()  # free the text buffers in Arrow's pool
    columns = _to_sorted_columns(examples)
    arrays = columns.numbers, columns.categories, columns.target, columns.units
    checksums = [hashlib.sha256(array.reshape(-1).data).hexdigest() for array in arrays]
    return Table(
        **dict(options),
        path=str(path.absolute()),
        digest=compute_json_digest(checksums, columns.classes, bool(options.time)),
        notes=(*examples.notes, _format_split_note(path, options, columns)),
        columns=columns,
    )


def _parse_examples(path: Path, options: TableOptions) -> _Examples:
    sheet = read_sheet(path, [options.target])
    target_column_index = sheet.find_column(options.target)
    forced_column_indices, dropped_column_indices = (
        {*map(sheet.find_column, column_names)} for column_names in (options.keep, options.drop)
    )
    split_column_index = (
        sheet.find_column(split_column_name)
        if (split_column_name := options.group or options.time)
        else None
    )
    conflicting_indices = [
        column_index
        for column_index in (target_column_index, split_column_index, *forced_column_indices)
        if column_index in dropped_column_indices
        or column_index == target_column_index == split_column_index
    ]
    if conflicting_indices and conflicting_indices[0] is not None:
        raise BadInput(
            f"conflicting options for the column {sheet.get_column_name(conflicting_indices[0])!r}"
        )
    sheet = _drop_rows_without_target(
        sheet, target_column_index, target_column_index in forced_column_indices
    )

    sorted_column_indices = sorted(
        sheet.cells, key=lambda column_index: normalize_text(sheet.header[column_index])
    )
    label_column_indices = (
        {
            column_index
            for column_index in sorted_column_indices
            if normalize_text(sheet.header[column_index]) in ROW_LABEL_NAMES
        }
        - forced_column_indices
        - {target_column_index}
    )
    exclusion_reasons = dict.fromkeys(label_column_indices, "it labels rows") | dict.fromkeys(
        dropped_column_indices, "--drop"
    )
    if split_column_index is not None and split_column_index not in forced_column_indices:
        exclusion_reasons[split_column_index] = "it splits the rows"
    time_column_index = split_column_index if options.time else None
    parsed_columns = read_columns(
        sheet,
        [
            column_index
            for column_index in sorted_column_indices
            if column_index not in exclusion_reasons or column_index == time_column_index
        ],
    )
    target, class_count = _encode_target(
        parsed_columns.pop(target_column_index), options.task, path
    )
    split_units = (
        None
        if split_column_index is None
        else _get_split_units(sheet, split_column_index, parsed_columns, bool(options.time))
    )
    for column_index in parsed_columns.keys() - forced_column_indices - exclusion_reasons.keys():
        if reason := _get_exclusion_reason(parsed_columns[column_index]):
            exclusion_reasons[column_index] = reason
    input_columns = {
        column_index: parsed_column
        for column_index, parsed_column in parsed_columns.items()
        if column_index not in exclusion_reasons
    }
    if not input_columns:
        raise BadInput(f"{path} has no column to predict {options.target!r} from")
    if len(input_columns) > 1:  # a single input column is expected to predict the target
        for column_index in input_columns.keys() - forced_column_indices:
            _require_no_leak(path, input_columns[column_index], target, class_count)
    notes = _format_notes(sheet, target_column_index, class_count, input_columns, exclusion_reasons)
    return _Examples(list(input_columns.values()), target, class_count, split_units, notes)


def _drop_rows_without_target(
    sheet: Sheet, target_column_index: int, missing_is_class: bool
) -> Sheet:
    sheet = sheet.drop_rows(sheet.cells[target_column_index] == "", "no target")
    is_numeric = is_number(sheet.cells[target_column_index]).sum() > len(sheet.cells) / 2
    footer = sheet.cells.tail(FOOTER_ROWS).drop(columns=target_column_index)
    for column_index in (
        column_index for column_index in footer if not is_number(footer[column_index]).all()
    ):
        sheet = drop_summary_rows(
            sheet, column_index, [target_column_index] if is_numeric else [], strict=False
        )
    cell_texts = sheet.cells[target_column_index]
    if (missing_mask := is_missing(cell_texts)).any() and not missing_is_class:
        if not is_number(cell_texts[~missing_mask]).all():
            message = (
                "{} may be a class or a missing value. Clear those cells to exclude their rows, "
                f"or pass --keep {sheet.get_column_name(target_column_index)} to make it a class"
            )
            raise sheet.make_cell_error(missing_mask, target_column_index, message)
        sheet = sheet.drop_rows(missing_mask, "no target")
    if (row_count := len(sheet.cells)) < MIN_ROWS:
        raise BadInput(f"{sheet.path} has {row_count} rows with a target; a study needs {MIN_ROWS}")
    return sheet


def _encode_target(column: Column, task: str | None, path: Path) -> tuple[Any, int]:
    """Return the target values and the class count, which is 0 for regression."""
    levels, class_indices = np.unique(column.values, return_inverse=True)
    error_prefix = f"{path}: {column.name!r}"
    if len(levels) < 2 or np.isnan(levels).any():
        raise BadInput(f"{error_prefix} needs two or more different values, all finite")
    if task == "regression" and column.is_text:
        raise BadInput(f"{error_prefix} contains text, so it cannot be a regression target")
    has_few_integer_levels = len(levels) <= MAX_INTEGER_CLASSES and (levels == levels.round()).all()
    if task == "regression" or not (task or column.is_text or has_few_integer_levels):
        return column.values, 0
    limits.check_limit(
        f"{error_prefix}, classes",
        len(levels),
        min(limits.MAX_CATEGORY_COUNT, len(class_indices) // 2),
    )
    return class_indices.astype(np.int64), len(levels)


def _get_split_units(
    sheet: Sheet, column_index: int, parsed_columns: Mapping[int, Column], by_time: bool
) -> Any:
    """Return each row's time if `by_time`, else its group code."""
    cell_texts = sheet.cells[column_index]
    if (missing_mask := is_missing(cell_texts) if by_time else cell_texts == "").any():
        raise sheet.make_cell_error(
            missing_mask, column_index, "the split column requires a value in every row"
        )
    if not by_time:
        return pd.factorize(cell_texts.str.lower(), sort=True)[0]
    if parsed_columns[column_index].is_text:
        raise sheet.make_cell_error(
            ~is_number(cell_texts), column_index, "{} is neither a date nor a number"
        )
    return parsed_columns[column_index].values


def _get_exclusion_reason(column: Column) -> str | None:
    """Return the reason to exclude `column` as uninformative, or None."""
    value_counts = pd.Series(column.values).value_counts(dropna=False) if column.is_text else None
    if value_counts is not None and (value_counts == 1).sum() > 0.9 * len(column.values):
        return "its text is different in nearly every row"
    if (
        value_counts is not None
        and (value_counts > 1).sum() < 2
        and value_counts.iloc[0] > 0.9 * len(column.values)
    ):
        return "only one of its values is in two rows"
    is_constant = (column.values == column.values[0]).all() or pd.isna(column.values).all()
    return "it has one value" if is_constant else None


def _require_no_leak(path: Path, column: Column, target: Any, class_count: int) -> None:
    if has_target_leakage(column, target, class_count):
        raise BadInput(
            f"{path}: the column {column.name!r} leaks the target. Exclude it "
            f"with --drop {column.name}; or, if it identifies groups of rows, split by it with "
            f"--group {column.name}; or, if it is a valid input, pass --keep {column.name}"
        )


def _to_sorted_columns(examples: _Examples) -> Columns:
    """Return the examples as arrays, with rows sorted by their values.

    Without a group or time column, rows with equal inputs form one split unit.
    """
    input_columns, target = examples.inputs, examples.target
    input_frame = pd.DataFrame(
        dict(enumerate(column.values for column in input_columns)), copy=False
    )
    row_hashes = pd.util.hash_pandas_object(input_frame, index=False).to_numpy()
    split_units = row_hashes if examples.split_units is None else examples.split_units
    row_order = np.lexsort([target, row_hashes, split_units])
    input_arrays = []
    for dtype, is_text in ((float, False), (np.int64, True)):
        matching_columns = [column for column in input_columns if column.is_text == is_text]
        input_arrays.append(np.empty((len(row_order), len(matching_columns)), dtype=dtype))
        for column_index, column in enumerate(matching_columns):
            input_arrays[-1][:, column_index] = column.values[row_order]
    unit_ids = np.append(0, np.cumsum(split_units[row_order][1:] != split_units[row_order][:-1]))
    return Columns(
        input_arrays[0], input_arrays[1], target[row_order], examples.class_count, unit_ids
    )


def _format_notes(
    sheet: Sheet,
    target_column_index: int,
    class_count: int,
    input_columns: Mapping[int, Column],
    exclusion_reasons: Mapping[int, str],
) -> list[str]:
    target_description = f"{class_count} classes" if class_count else "a quantity"
    input_names = join_truncated((column.name for column in input_columns.values()), 30)
    conversion_notes = [
        f"{column.name} ({column.conversion_note})"
        for column in input_columns.values()
        if column.conversion_note
    ]
    exclusion_notes = [
        f"{sheet.get_column_name(column_index)} ({reason})"
        for column_index, reason in sorted(exclusion_reasons.items())
    ]
    return [
        f"used: {len(sheet.cells):,} rows, to predict {sheet.get_column_name(target_column_index)} "
        f"({target_description}) from {input_names}",
        *([f"changed: {join_truncated(conversion_notes, 30)}"] if conversion_notes else []),
        *([f"left out: {join_truncated(exclusion_notes, 30)}"] if exclusion_notes else []),
        *(f"left out {note}" for note in sheet.exclusions),
    ]


def _format_split_note(path: Path, options: TableOptions, columns: Columns) -> str:
    unit_count = int(columns.units[-1]) + 1
    unit_description = f"values of {options.group or options.time}"
    unit_description = (
        unit_description if options.group or options.time else "different rows of inputs"
    )
    if unit_count < MIN_SPLIT_UNITS:
        raise BadInput(
            f"{path} has {unit_count} {unit_description}; "
            f"a split requires at least {MIN_SPLIT_UNITS}"
        )
    if options.time:
        return f"split: by {options.time}, the earliest 60% to train and the latest 20% to test"
    if unit_count == len(columns.units):
        return "split: at random"
    return f"split: at random, with each of {unit_count:,} {unit_description} on one side"
