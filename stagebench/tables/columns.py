"""Parsing of training table columns as numbers, dates or categories."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from stagebench.tables.numbers import NumberParser, is_number
from stagebench.tables.sheet import Sheet, normalize_text

MISSING_MARKERS = ["", "na", "n/a", "#n/a", "nan", "null", "?", "-", "–", "—"]
MAX_CATEGORICAL_NUMBERS = 10
"""A column that mixes text with at most this many distinct numbers is categorical."""
_NUMBER_WITH_UNIT_PATTERN = r"^(?P<number>.*\d)\s?(?P<unit>[^\d\s.,]\D{0,9})$"
_EXTRA_DATE_FORMATS = ("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%b %Y", "%B %Y")


@dataclass(frozen=True)
class Column:
    """A parsed table column, as floats or as category codes."""

    name: str
    values: Any
    """Floats with NaN for missing values, or category codes with −1 for missing values."""
    conversion_note: str | None = None

    @property
    def is_text(self) -> bool:
        return self.values.dtype != float


def is_missing(cell_texts: pd.Series) -> pd.Series:
    return cell_texts.str.lower().isin(MISSING_MARKERS)


def read_columns(sheet: Sheet, column_indices: list[int]) -> dict[int, Column]:
    parsed_columns = {}
    unit_by_column = {}
    cells = sheet.cells.copy(deep=False)
    for column_index in column_indices:
        cell_texts = sheet.cells[column_index]
        if is_missing(cell_texts[~is_number(cell_texts)]).all():
            unit_by_column[column_index] = ""
        elif (epoch_seconds := _parse_dates(sheet, column_index)) is not None:
            parsed_columns[column_index] = Column(
                sheet.get_column_name(column_index), epoch_seconds, "dates, as numbers"
            )
        elif numbers_and_unit := _strip_unit(cell_texts):
            cells[column_index], unit_by_column[column_index] = numbers_and_unit
        else:
            parsed_columns[column_index] = _encode_categories(sheet, column_index)
    parser = NumberParser(replace(sheet, cells=cells), unit_by_column)
    for column_index, unit in unit_by_column.items():
        cell_texts = cells[column_index]
        numeric_values = parser.parse_column(column_index).to_numpy()
        percent_mask = cell_texts.str.endswith("%")
        if (
            percent_mask.any()
            and (no_percent_mask := ~percent_mask & cell_texts.str.contains("[1-9]")).any()
        ):
            raise sheet.make_cell_error(
                no_percent_mask, column_index, "{} has no %, but other cells do; use one format"
            )
        missing_mask = ~np.isfinite(numeric_values)
        conversion_notes = [f"numbers in {unit}"] if unit else []
        if missing_mask.any():
            conversion_notes.append(
                f"{missing_mask.sum():,} gaps or infinities, as the mean with a flag"
            )
            numeric_values = np.where(missing_mask, np.nan, numeric_values)
        parsed_columns[column_index] = Column(
            sheet.get_column_name(column_index), numeric_values, ", ".join(conversion_notes) or None
        )
    return {column_index: parsed_columns[column_index] for column_index in column_indices}


def _parse_dates(sheet: Sheet, column_index: int) -> Any:
    """Return `column_index` as seconds since the epoch, or None unless most values are dates."""
    cell_texts = sheet.cells[column_index]
    text_codes, unique_texts = pd.factorize(cell_texts.mask(is_missing(cell_texts)))
    unique_texts = pd.Series(unique_texts, dtype=str)
    date_candidates = [
        pd.to_datetime(unique_texts, format=date_format, errors="coerce", utc=True)
        for date_format in _guess_date_formats(list(unique_texts[:5]))
    ]
    max_parsed_count = max((dates.notna().sum() for dates in date_candidates), default=0)
    if 2 * max_parsed_count <= len(unique_texts):
        return None
    best_dates, *tied_candidates = (
        dates for dates in date_candidates if dates.notna().sum() == max_parsed_count
    )
    if best_dates.isna().any():
        invalid_mask = cell_texts == unique_texts[best_dates.isna().idxmax()]
        raise sheet.make_cell_error(
            invalid_mask,
            column_index,
            "{} does not match the column's date format; correct the cell, or use --drop",
        )
    if conflicting_dates := [dates for dates in tied_candidates if not dates.equals(best_dates)]:
        ambiguous_mask = cell_texts == unique_texts[(conflicting_dates[0] != best_dates).idxmax()]
        raise sheet.make_cell_error(
            ambiguous_mask, column_index, "in {} the day may be the month; write 2024-12-31"
        )
    epoch_seconds = (best_dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    return np.append(epoch_seconds.to_numpy(), np.nan)[text_codes]


def _guess_date_formats(sample_texts: list[str]) -> list[str]:
    date_formats = (
        ["ISO8601"]
        if any(
            sample_text[:4].isdigit() and sample_text[4:5] == "-" for sample_text in sample_texts
        )
        else []
    )
    with warnings.catch_warnings(action="ignore"):  # pandas warns if day-first is impossible
        guessed_formats = [
            guess_datetime_format(sample_text, day_first)
            for sample_text in sample_texts
            for day_first in (True, False)
        ]
    for date_format in filter(None, (*guessed_formats, *_EXTRA_DATE_FORMATS)):
        has_year_and_month = "%y" in date_format.lower() and any(
            month_directive in date_format for month_directive in ("%m", "%b", "%B")
        )
        is_implausible = date_format.startswith(("%Y-%d", "%Y/%d", "%Y.%d", "%Y%d", "%m.%d"))
        if has_year_and_month and not is_implausible:
            date_formats.append(date_format)
    return list(dict.fromkeys(date_formats))


def _strip_unit(cell_texts: pd.Series) -> tuple[pd.Series, str] | None:
    """Return the numeric texts and their unit, or None unless all cells share one unit."""
    nonmissing_texts = cell_texts[~is_missing(cell_texts)]
    if not nonmissing_texts.head(100).str.match(_NUMBER_WITH_UNIT_PATTERN).all():
        return None
    match_groups = nonmissing_texts.str.extract(_NUMBER_WITH_UNIT_PATTERN).fillna("")
    if match_groups.unit.str.lower().nunique() > 1 or not is_number(match_groups.number).all():
        return None
    return match_groups.number.reindex(cell_texts.index).fillna(""), match_groups.unit.iloc[0]


def _encode_categories(sheet: Sheet, column_index: int) -> Column:
    cell_texts = sheet.cells[column_index]
    numeric_mask, missing_mask = is_number(cell_texts), is_missing(cell_texts)
    if (
        numeric_mask[~missing_mask].mean() > 0.5
        and cell_texts[numeric_mask].nunique() > MAX_CATEGORICAL_NUMBERS
    ):
        message = (
            "{} is not a number, but most cells are; fix it, or exclude the column with --drop"
        )
        raise sheet.make_cell_error(~numeric_mask & ~missing_mask, column_index, message)
    raw_codes, raw_names = pd.factorize(cell_texts)
    category_names = [normalize_text(raw_name) for raw_name in raw_names]
    # If several `MISSING_MARKERS` occur, a marker may be a category (NA for North America).
    missing_names = (
        set(category_names) & {*MISSING_MARKERS}
        if len(set(category_names) & {*MISSING_MARKERS}) == 1
        else {""}
    )
    code_by_name = {
        category_name: code
        for code, category_name in enumerate(sorted(set(category_names) - missing_names))
    }
    category_codes = np.array(
        [code_by_name.get(category_name, -1) for category_name in category_names], dtype=np.int64
    )[raw_codes]
    merged_count = len(category_names) - len(set(category_names))
    conversion_note = f"{len(set(category_names)):,} categories"
    if merged_count:
        conversion_note += (
            f", with {merged_count} spellings merged that differ only in case or spacing"
        )
    return Column(sheet.get_column_name(column_index), category_codes, conversion_note)
