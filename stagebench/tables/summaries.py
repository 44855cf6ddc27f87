"""Detection of summary rows such as Mean and Total, which are dropped only if unambiguous."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from stagebench.errors import BadInput
from stagebench.tables.numbers import NumberParser, is_number
from stagebench.tables.sheet import Sheet

_SUMMARY_LABEL_PATTERN = (
    r"(mean|average|avg|median|std|st?d?\.? ?(dev|err)|sd|standard (deviation|error)|sem|se|var"
    r"|variance|min|minimum|max|maximum|(grand )?total|sum|count|overall|summary|(95 ?% )?ci"
    r"|p[- ]value|25%|50%|75%|μ|σ|±)[.:]?( ?\(.*\))?"
)


def drop_summary_rows(
    sheet: Sheet,
    label_column_index: int,
    value_column_indices: Sequence[int],
    *,
    strict: bool = True,
) -> Sheet:
    """Return `sheet` without its summary rows.

    If the other labels are numeric, a summary label is sufficient. Otherwise a label such as "max"
    may be a name, so a row must also equal the mean or sum of the preceding rows. An ambiguous row
    raises BadInput in the footer and, if `strict`, at any position.
    """
    labels = sheet.cells[label_column_index]
    summary_mask = labels.str.lower().str.fullmatch(_SUMMARY_LABEL_PATTERN)
    # A recurring label is a category, not a summary.
    if not summary_mask.any() or labels[summary_mask].duplicated().any():
        return sheet
    other_labels = labels[~summary_mask]
    first_summary_line = summary_mask.idxmax()
    has_numeric_labels = is_number(other_labels[other_labels != ""]).all()
    is_footer = summary_mask.loc[first_summary_line:].all()
    footer_lines = labels.index[summary_mask] if is_footer else ()
    if not (
        has_numeric_labels
        or any(
            _is_mean_or_sum(sheet, line_number, first_summary_line, value_column_indices)
            for line_number in footer_lines
        )
    ):
        if not (strict or is_footer):
            return sheet
        message = "{} may be a summary or a row's name; remove the row, or rename it"
        raise sheet.make_cell_error(summary_mask, label_column_index, message)
    return sheet.drop_rows(summary_mask, f"a summary ({', '.join(labels[summary_mask])})")


def require_no_mean_row(sheet: Sheet, column_indices: Sequence[int]) -> None:
    """Raise BadInput if a trailing row is the mean or sum of the preceding rows.

    The check detects a summary with no label, or a name such as GLUE. The match must be unlikely
    to occur by chance.
    """
    parser = NumberParser(sheet, column_indices)
    first_column_values, *other_columns = (
        parser.parse_column(column_index) for column_index in column_indices
    )
    for line_number in sheet.cells.index[3:][-4:]:
        if _is_mean_or_sum(sheet, line_number, line_number, column_indices):
            resolution = min(
                _get_resolution(sheet.cells[column_index][line_number])
                for column_index in column_indices
            )
            standard_deviations = [
                series.loc[: line_number - 1].std()
                for series in (
                    first_column_values,
                    *(column_values - first_column_values for column_values in other_columns),
                )
            ]
            if (
                math.prod(resolution / max(resolution, 2.5 * std) for std in standard_deviations)
                < 0.01
            ):
                raise BadInput(
                    f"{sheet.path}, line {line_number} is the mean or the sum of the rows "
                    "above it; remove the row or, if it is a data row, make it the first row"
                )


def _is_mean_or_sum(
    sheet: Sheet, line_number: int, end_line_number: int, column_indices: Sequence[int]
) -> bool:
    """Return whether row `line_number` is the mean or sum of the rows before `end_line_number`.

    The comparison allows for rounding to the cell's resolution.
    """
    parser = NumberParser(sheet, column_indices)
    for column_index in column_indices:
        column_values, cell_text = (
            parser.parse_column(column_index),
            sheet.cells[column_index][line_number],
        )
        preceding_values = column_values[column_values.index < end_line_number].dropna()
        differences = np.abs(
            pd.Series([preceding_values.mean(), preceding_values.sum()])
            - column_values[line_number]
        )
        if not (
            differences
            <= max(0.51 * _get_resolution(cell_text), 1e-9 * abs(column_values[line_number]))
        ).any():
            return False
    return bool(column_indices)


def _get_resolution(cell_text: str) -> float:
    """Return the unit of the least significant digit in `cell_text`."""
    decimal_count = len(re.sub(r"^[^.,]*[.,]?|\D.*", "", cell_text)) + 2 * cell_text.endswith("%")
    return 10.0**-decimal_count
