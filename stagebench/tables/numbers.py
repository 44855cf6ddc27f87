"""Parsing of numbers in spreadsheet formats, in any locale."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pandas as pd

from stagebench.tables.sheet import Sheet

_SPACE_PATTERN = "[ \u00a0\u202f\u2009]"
_THOUSANDS_MARKS = {",": ".", ".": ","}
_AMBIGUOUS_PATTERNS = {mark: rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}" for mark in ",."}
"""Patterns in which the mark could be either a decimal or a thousands separator."""
_NUMBER_PATTERNS = {
    mark: rf"[-+]?(([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?"
    for mark, group in _THOUSANDS_MARKS.items()
}
"""Number patterns, keyed by decimal mark."""


def is_number(cell_texts: pd.Series) -> pd.Series:
    """Return a mask of the numeric cells, with either decimal mark, including `nan` and `inf`."""
    if _parse_plain_floats(cell_texts) is not None:
        return cell_texts != ""
    pattern = "|".join([*_NUMBER_PATTERNS.values(), "[-+]?(nan|inf|infinity)"])
    unique_texts = pd.Series(cell_texts.unique())
    return cell_texts.isin(
        unique_texts[_normalize_number_texts(unique_texts).str.fullmatch(f"({pattern})")]
    )


class NumberParser:
    """A parser for numeric columns.

    Other cells affect the parsing of a cell only if the cell is ambiguous, such as 1,234.
    """

    def __init__(self, sheet: Sheet, column_indices: Iterable[int]) -> None:
        self._sheet = sheet
        self._plain_floats_by_column = {
            column_index: _parse_plain_floats(sheet.cells[column_index])
            for column_index in column_indices
        }

    def parse_column(self, column_index: int) -> pd.Series:
        """Return `column_index` as floats, with NaN for non-numeric cells and 0.5 for 50%."""
        cell_texts = self._sheet.cells[column_index]
        if (
            not self._may_have_commas
            and (float_values := self._plain_floats_by_column[column_index]) is not None
        ):
            return float_values
        normalized_texts = _normalize_number_texts(cell_texts).where(is_number(cell_texts), "")
        decimal_comma_mask = ~normalized_texts.str.fullmatch(f"({_NUMBER_PATTERNS['.']}|[-+a-z]*)")
        for mark in ",.":
            if (ambiguous_mask := normalized_texts.str.fullmatch(_AMBIGUOUS_PATTERNS[mark])).any():
                decimal_comma_mask = decimal_comma_mask.mask(
                    ambiguous_mask,
                    self._infer_decimal_mark(column_index, ambiguous_mask, mark) == ",",
                )
        decimal_point_texts = normalized_texts.str.replace(".", "").str.replace(",", ".")
        float_values = _parse_plain_floats(
            normalized_texts.str.replace(",", "").mask(decimal_comma_mask, decimal_point_texts)
        )
        assert float_values is not None
        percent_mask = cell_texts.str.endswith("%").to_numpy(bool)
        float_values[percent_mask] = [
            float(f"{percentage / 100:.15g}") for percentage in float_values[percent_mask]
        ]
        return float_values

    @cached_property
    def _may_have_commas(self) -> bool:
        unparsed_columns = (
            self._sheet.cells[column_index]
            for column_index, float_values in self._plain_floats_by_column.items()
            if float_values is None
        )
        return self._sheet.separator == ";" or any(
            cell_texts.str.contains(",").any() for cell_texts in unparsed_columns
        )

    @cached_property
    def _decimal_mark_examples(self) -> dict[str, str]:
        """The decimal marks used in unambiguous cells, each mapped to an example cell."""
        example_by_mark = {}
        for column_index in self._plain_floats_by_column:
            normalized_texts = _normalize_number_texts(self._sheet.cells[column_index])
            match_masks = {
                mark: normalized_texts.str.fullmatch(_NUMBER_PATTERNS[mark]) for mark in ",."
            }
            for mark, other_mark in _THOUSANDS_MARKS.items():
                if (unambiguous_mask := match_masks[mark] & ~match_masks[other_mark]).any():
                    example_by_mark[mark] = normalized_texts[unambiguous_mask.idxmax()]
        return example_by_mark

    def _infer_decimal_mark(
        self, column_index: int, ambiguous_mask: pd.Series, ambiguous_mark: str
    ) -> str:
        # A semicolon separator implies a locale with decimal commas.
        decimal_marks = set(self._decimal_mark_examples) or (
            {","} if self._sheet.separator == ";" else set()
        )
        if ambiguous_mark == "." and "," not in decimal_marks:
            return "."
        has_thousands_point = (
            _normalize_number_texts(self._sheet.cells[column_index])
            .str.contains(r"\.\d{3}[,.]")
            .any()
        )
        if len(decimal_marks) == 1 and (ambiguous_mark == "," or has_thousands_point):
            return decimal_marks.pop()
        mark_names = {",": "comma", ".": "point"}
        examples_description = "".join(
            f", and {example!r} has a decimal {mark_names[example_mark]}"
            for example_mark, example in self._decimal_mark_examples.items()
        )
        raise self._sheet.make_cell_error(
            ambiguous_mask,
            column_index,
            f"in {{}} the {mark_names[ambiguous_mark]} could mark decimals or thousands"
            f"{examples_description}; "
            "write all decimals with a point or all with a comma, and no thousands mark",
        )


def _parse_plain_floats(cell_texts: pd.Series) -> pd.Series | None:
    """Return `cell_texts` as floats, or None if a nonempty cell is not in Python float syntax."""
    try:
        empty_mask = cell_texts == ""
        float_values = (cell_texts.mask(empty_mask) if empty_mask.any() else cell_texts).astype(
            "float64[pyarrow]"
        )
    except ValueError:
        return None
    float_array = float_values.to_numpy(float, na_value=np.nan) + 0.0  # normalizes −0 to 0
    return pd.Series(float_array, cell_texts.index, copy=False)


def _normalize_number_texts(cell_texts: pd.Series) -> pd.Series:
    """Strip currency symbols, percent signs, and spaces or apostrophes between thousands."""
    cell_texts = cell_texts.str.lower().str.replace("−", "-").str.replace("∞", "inf")
    cell_texts = cell_texts.str.replace(
        f"{_SPACE_PATTERN}?([$€£]|%$){_SPACE_PATTERN}?", "", regex=True
    )
    parenthesized_mask = cell_texts.str.fullmatch(r"\(.*\)")  # accounting notation for negatives
    cell_texts = cell_texts.mask(parenthesized_mask, "-" + cell_texts.str.strip("()"))
    separator_pattern = f"(?:{_SPACE_PATTERN}|['’])"
    digit_group_mask = cell_texts.str.fullmatch(
        rf"[-+]?\d{{1,3}}(?:{separator_pattern}\d{{3}})+(?:[.,]\d*)?"
    )
    return cell_texts.mask(
        digit_group_mask, cell_texts.str.replace(separator_pattern, "", regex=True)
    )
