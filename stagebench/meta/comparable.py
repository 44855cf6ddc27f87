"""Validate that studies test the same hypothesis before they are combined."""

import pandas as pd

from stagebench.errors import BadInput, join_truncated

COMPARABILITY_COLUMNS = ("track", "metric", "scale", "better", "data", "settings")
_MISMATCH_REASONS = {
    "idea": "different ideas",
    "baseline": "different baselines",
    "on": "different base ideas",
    "code": "the arms' code differs",
    "options": "different options",
    "track": "different tracks",
    "metric": "different metrics",
    "scale": "a ratio and a difference cannot be averaged",
    "better": "the metrics have opposite directions",
    "data": "the scores are not known to come from the same data",
    "settings": "different settings",
}


def require_equal_columns(frame: pd.DataFrame, *columns: str) -> None:
    """Raise `BadInput` if `frame` is empty or any of `columns` has more than one value."""
    if frame.empty:
        raise BadInput("no study matches: the data frame has 0 rows")
    for column in (column for column in columns if column in frame):
        if len(distinct_values := frame[column].unique()) > 1:
            values_text = join_truncated((value or "none" for value in distinct_values), 3)
            raise BadInput(
                f"these studies are not comparable: {_MISMATCH_REASONS[column]} ({values_text}). "
                f"Filter on {column}"
            )
