"""A table of text cells with a header and a record of all excluded rows."""

import operator
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stagebench.errors import BadInput, join_truncated, make_unknown_name_error
from stagebench.tables.files import read_grids

HEADER_SEARCH_ROWS = 50
EXPORT_PREFIX_PATTERN = re.compile(r"^(metrics|params|tags|config|summary|user_attrs)[./:_]")
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?%?|nan|[-+]?inf", re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    """A table's header and cells, with the source line number of each row."""

    path: Path
    header: list[str]
    cells: pd.DataFrame
    """The cell texts, with columns labelled by index and rows by source line number."""
    separator: str
    exclusions: tuple[str, ...] = ()

    def find_column(self, column_name: str) -> int:
        """Return the index of the only column matching `column_name`, or raise BadInput."""
        column_indices = find_matches(
            [*map(self.get_column_name, range(len(self.header)))], column_name
        )
        if not column_indices:
            raise BadInput(
                f"{self.path}: "
                f"{make_unknown_name_error('column', column_name, filter(None, self.header))}"
            )
        if len(column_indices) > 1:
            matching_names = join_truncated(
                repr(self.header[column_index]) for column_index in column_indices
            )
            raise BadInput(
                f"{self.path}: {column_name!r} matches multiple columns: {matching_names}"
            )
        return column_indices[0]

    def get_column_name(self, column_index: int) -> str:
        return self.header[column_index] or f"column {column_index + 1}"

    def make_cell_error(self, invalid_mask: pd.Series, column_index: int, message: str) -> BadInput:
        """Return an error for the first cell in `invalid_mask`.

        The cell's text replaces the first {} in `message`.
        """
        line_number = invalid_mask.idxmax()
        message = message.replace("{}", f"{self.cells[column_index][line_number]!r:.60}", 1)
        return BadInput(
            f"{self.path}, line {line_number}, "
            f"column {self.get_column_name(column_index)!r}: {message}"
        )

    def drop_rows(self, row_mask: Any, reason: str) -> "Sheet":
        """Return a copy without the rows in `row_mask`, recording `reason` in `exclusions`."""
        row_mask = np.asarray(row_mask, dtype=bool)
        if not row_mask.any():
            return self
        exclusion_note = f"{format_line_ranges(self.cells.index[row_mask])}: {reason}"
        return replace(
            self, cells=self.cells[~row_mask], exclusions=(*self.exclusions, exclusion_note)
        )


def format_line_ranges(line_numbers: Sequence[int]) -> str:
    """Format `line_numbers` as ranges, such as "lines 2-5, 9"."""
    line_ranges = np.split(np.asarray(line_numbers), np.flatnonzero(np.diff(line_numbers) != 1) + 1)
    ranges_text = ", ".join(
        "-".join(dict.fromkeys((str(line_range[0]), str(line_range[-1]))))
        for line_range in line_ranges[:20]
    )
    if len(line_ranges) > 20:
        return f"{len(line_numbers):,} rows, at lines {ranges_text} and on"
    return f"lines {ranges_text}" if len(line_numbers) > 1 else f"line {ranges_text}"


def normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_column_name(column_name: str) -> str:
    """Normalize `column_name` and strip any prefix added by an MLflow, W&B or Optuna export."""
    return EXPORT_PREFIX_PATTERN.sub("", normalize_text(column_name))


def find_matches(texts: Sequence[str], query: str) -> list[int]:
    """Return the indices of `query` in `texts`, preferring exact to normalized matches."""
    for normalizer in (
        str.strip,
        normalize_text,
        normalize_column_name,
        lambda text: re.sub(r"[\s_-]", "", normalize_column_name(text)),
    ):
        if match_indices := [
            i for i, text in enumerate(texts) if normalizer(text) == normalizer(query)
        ]:
            return match_indices
    return []


def read_sheet(path: Path, required_names: Collection[str]) -> Sheet:
    """Read the table in `path`.

    The header is the first row with `required_names`. Earlier rows are skipped as a title.
    """
    grids, separator = read_grids(path)
    header_candidates = [
        (*_find_header(grid, required_names), grid) for grid in grids if not grid.empty
    ]
    if not header_candidates:
        raise BadInput(f"{path} is empty")
    if (
        required_names
        and sum(match_count == len(required_names) for match_count, _, _ in header_candidates) > 1
    ):
        raise BadInput(
            f"{path}: multiple tables have the columns {join_truncated(required_names)}; keep one"
        )
    _, header_line_number, grid = max(header_candidates, key=lambda candidate: candidate[0])
    header = list(grid.loc[header_line_number]) if header_line_number else [""] * grid.shape[1]
    _require_header(path, grid, header_line_number)
    last_named_index = max(
        (column_index for column_index in grid if header[column_index]), default=0
    )
    if (
        header_line_number
        and separator in ("\t", ";")
        and last_named_index + 1 in grid
        and (grid.loc[header_line_number + 1 :, last_named_index + 1] != "").all()
    ):
        header = ["", *header[:-1]]  # R writes no header cell for the row names
    nonempty_column_mask = (grid.loc[header_line_number + 1 :] != "").any()
    column_count = 1 + max(
        column_index
        for column_index in grid
        if header[column_index] or (nonempty_column_mask[column_index] and not header_line_number)
    )
    title_notes = (
        [f"{format_line_ranges(grid.index[grid.index < header_line_number])}: above the header"]
        if header_line_number > grid.index[0]
        else []
    )
    sheet = Sheet(path, header, grid.loc[header_line_number + 1 :], separator, tuple(title_notes))
    if unnamed_column_indices := [
        column_index
        for column_index in range(column_count, len(header))
        if nonempty_column_mask[column_index]
    ]:
        column_index = unnamed_column_indices[0]
        quoting_hint = f"; quote any value that contains {separator!r}" if separator else ""
        raise sheet.make_cell_error(
            sheet.cells[column_index] != "",
            column_index,
            "{} is in a column with no header" + quoting_hint,
        )
    sheet = replace(sheet, header=header[:column_count], cells=sheet.cells.iloc[:, :column_count])
    header_matches = [
        sheet.cells[column_index] == column_name
        for column_index, column_name in enumerate(sheet.header)
    ]
    return sheet.drop_rows(reduce(operator.and_, header_matches), "the header again")


def _find_header(grid: pd.DataFrame, required_names: Collection[str]) -> tuple[int, int]:
    """Return the number of `required_names` in the header, and the header's line number.

    The line number is 0 if `grid` contains only numbers.
    """
    row_by_line_number = {
        line_number: list(row) for line_number, *row in grid.head(HEADER_SEARCH_ROWS).itertuples()
    }

    def score_header_line(line_number: int) -> tuple[int, bool, bool]:
        """Return a sort key that ranks `line_number` as a header candidate.

        A name match is not sufficient: a title may equal the only required name, and a data
        cell may equal a numeric name.
        """
        name_matches = [
            find_matches(row_by_line_number[line_number], required_name)
            for required_name in required_names
        ]
        other_cells = [
            cell_text
            for i, cell_text in enumerate(row_by_line_number[line_number])
            if not any(i in match_indices for match_indices in name_matches)
        ]
        return (
            sum(map(bool, name_matches)),
            not any(map(_NUMBER_PATTERN.fullmatch, other_cells)),
            any(other_cells),
        )

    if required_names:
        line_number = max(row_by_line_number, key=score_header_line)
        return score_header_line(line_number)[0], line_number
    first_data_line = next(
        (
            line_number
            for line_number, row in row_by_line_number.items()
            if any(map(_NUMBER_PATTERN.fullmatch, row))
        ),
        0,
    )
    return 0, max(
        (line_number for line_number in row_by_line_number if line_number < first_data_line),
        default=0,
    )


def _require_header(path: Path, grid: pd.DataFrame, header_line_number: int) -> None:
    """Raise BadInput if a data row would be read as a title, or a column name as a score."""
    rows = [
        [*filter(None, row)] for row in grid.loc[: header_line_number or grid.index[0]].to_numpy()
    ]
    if not header_line_number and rows[0] == ["0"]:
        raise BadInput(
            f"{path} starts with 0, which is what pandas calls a column with no name. If 0 is a "
            "column name, pass --value 0; if 0 is a score, write 0.0"
        )
    for row in rows[:-1]:
        if len(row) >= len(rows[-1]) and all(map(_NUMBER_PATTERN.fullmatch, row)):
            raise BadInput(f"{path} has numeric rows before any column names; add a header row")
