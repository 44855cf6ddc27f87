"""Reading of a file as grids of text, one per worksheet or possible orientation."""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
from bs4.dammit import UnicodeDammit
from pandas.api.types import is_integer_dtype

from stagebench import limits
from stagebench.errors import BadInput

TEXT_DTYPE = pd.ArrowDtype(pyarrow.string())
CHUNK_ROWS = 100_000


def read_grids(path: Path) -> tuple[list[pd.DataFrame], str]:
    """Return the grids in `path` and the field separator ("" except for delimited text).

    Each grid includes its header row and is indexed by line number.
    """
    limits.check_file_size(path, limits.MAX_TABLE_BYTES)
    try:
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            return _read_workbook(path), ""
        if path.suffix.lower() == ".parquet":
            return [_read_parquet(path)], ""
        content_bytes = read_text(path).encode()
        if re.match(rb"\s*(\{|\[\s*[\[{\d.-])", content_bytes) or ".json" in path.name.lower():
            return [*map(_convert_to_grid, _parse_json_frames(content_bytes))], ""
        return _parse_delimited(path, content_bytes)
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    except BadInput:
        raise
    except (ValueError, KeyError, OSError, zipfile.BadZipFile, csv.Error) as error:
        raise BadInput(f"{path} cannot be read as a table: {error}") from None


def read_text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            raw_bytes = file.read(limits.MAX_TABLE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path} cannot be read: {error}") from None
    limits.check_limit(f"unpacked bytes in {path}", len(raw_bytes), limits.MAX_TABLE_BYTES)
    return UnicodeDammit(raw_bytes, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _parse_delimited(path: Path, content_bytes: bytes) -> tuple[list[pd.DataFrame], str]:
    sample_lines = [
        line.decode(errors="ignore") for line in content_bytes[: 2**20].splitlines()[:200]
    ]

    def get_row_widths(separator: str) -> list[int]:
        return [len(row) for row in csv.reader(sample_lines, delimiter=separator)]

    def count_equal_width_lines(separator: str) -> int:
        return max(
            Counter(row_width for row_width in get_row_widths(separator) if row_width > 1).values(),
            default=0,
        )

    # Choose the separator that gives the most lines of equal width. The comma has the lowest
    # priority in a tie, because a comma may be a decimal separator.
    separator = max("\t;|,", key=count_equal_width_lines)
    if not content_bytes.strip():
        return [], separator
    comma_lines = [line for line in sample_lines if "," in line]
    if "," not in sample_lines[0] and all(
        re.fullmatch(r"-?\d+,\d+\s*", line) for line in comma_lines
    ):
        separator = ";" if comma_lines else separator  # one column with decimal commas
    chunks = pd.read_csv(
        io.BytesIO(content_bytes),
        sep=separator,
        header=None,
        names=range(max(get_row_widths(separator)) + 1),
        dtype=TEXT_DTYPE,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        chunksize=CHUNK_ROWS,
    )
    grid = pd.concat(
        _index_by_line_number(chunk, 1 + CHUNK_ROWS * i) for i, chunk in enumerate(chunks)
    )
    return [grid], separator if comma_lines or count_equal_width_lines(separator) else ""


def _read_workbook(path: Path) -> list[pd.DataFrame]:
    with zipfile.ZipFile(path) as archive:
        uncompressed_bytes = sum(member.file_size for member in archive.infolist())
    limits.check_limit(f"unpacked bytes in {path}", uncompressed_bytes, limits.MAX_TABLE_BYTES)
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, keep_default_na=False)
    return [_index_by_line_number(sheet.astype(TEXT_DTYPE)) for sheet in sheets.values()]


def _read_parquet(path: Path) -> pd.DataFrame:
    frame = pd.read_parquet(path, dtype_backend="pyarrow")
    if any(frame.index.names):
        return _convert_to_grid(frame.reset_index())
    return _convert_to_grid(
        frame if is_integer_dtype(frame.index) else _move_index_to_column(frame)
    )


def _parse_json_frames(content_bytes: bytes) -> list[pd.DataFrame]:
    """Parse JSON records, JSON Lines or any pandas orientation, keeping numbers as text."""
    parse_options: Any = dict.fromkeys(("parse_float", "parse_int", "parse_constant"), str)
    try:
        json_document = json.loads(content_bytes, **parse_options)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        json_document = [
            json.loads(line, **parse_options) for line in content_bytes.splitlines() if line.strip()
        ]
    if isinstance(json_document, list):
        if all(isinstance(row, dict) for row in json_document):
            return [pd.json_normalize(json_document)]
        return [
            pd.DataFrame(json_document).rename(
                columns=lambda column_index: f"column {column_index + 1}"
            )
        ]
    if not isinstance(json_document, dict):
        raise ValueError(
            f"the top-level JSON value is neither a list nor an object, got {json_document!r:.60}"
        )
    if isinstance(json_document.get("columns"), list) and isinstance(
        json_document.get("data"), list
    ):
        return [
            _move_index_to_column(
                pd.DataFrame(
                    json_document["data"], json_document.get("index"), json_document["columns"]
                )
            )
        ]
    list_fields = {
        field_name: field_value
        for field_name, field_value in json_document.items()
        if isinstance(field_value, list)
    }
    if record_lists := [
        field_value
        for field_value in list_fields.values()
        if field_value and isinstance(field_value[0], dict)
    ]:
        return [pd.json_normalize(field_value) for field_value in record_lists]
    if list_fields:
        return [
            pd.DataFrame(
                {
                    field_name: pd.Series(field_value)
                    for field_name, field_value in list_fields.items()
                }
            )
        ]
    object_fields = {
        field_name: field_value
        for field_name, field_value in json_document.items()
        if isinstance(field_value, dict)
    }
    frame = pd.DataFrame(object_fields or {"score": json_document})
    return [_move_index_to_column(frame), _move_index_to_column(frame.T)]


def _move_index_to_column(frame: pd.DataFrame) -> pd.DataFrame:
    is_id_index = all(str(row_label).isdigit() for row_label in frame.index) and "id" not in frame
    return frame.reset_index(names="id" if is_id_index else "")


def _convert_to_grid(frame: pd.DataFrame) -> pd.DataFrame:
    header = pd.DataFrame([[*map(str, frame.columns)]], dtype=TEXT_DTYPE)
    text_columns = {
        column_index: _convert_to_text(column)
        for column_index, (_, column) in enumerate(frame.items())
    }
    return _index_by_line_number(pd.concat([header, pd.DataFrame(text_columns)]))


def _convert_to_text(column: pd.Series) -> pd.Series:
    is_arrow_scalar = (
        isinstance(column.dtype, pd.ArrowDtype) and not column.dtype.pyarrow_dtype.num_fields
    )
    return (column if is_arrow_scalar else column.map(str, na_action="ignore")).astype(TEXT_DTYPE)


def _index_by_line_number(grid: pd.DataFrame, first_line_number: int = 1) -> pd.DataFrame:
    """Return `grid` indexed by line number, with cells stripped and blank rows removed."""
    grid = pd.DataFrame(
        {column_index: grid[column_index].fillna("").str.strip() for column_index in grid}
    )
    grid.index = pd.RangeIndex(first_line_number, first_line_number + len(grid))
    return grid[(grid != "").any(axis=1)]
