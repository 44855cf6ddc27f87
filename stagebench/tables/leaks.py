"""Detection of target leakage through one column, such as a copy, sorted id or patient id."""

from typing import Any

import numpy as np
import pandas as pd

from stagebench.tables.columns import Column

MAX_SAMPLE_ROWS = 20_000
MAX_CLASS_ERROR_RATIO, MAX_RANK_ERROR_RATIO = 0.02, 0.001
"""A column leaks if its nearest-neighbour error is at most this fraction of the chance error."""
MIN_CHANCE_ERRORS = 10
"""With fewer errors than this expected by chance, zero errors is no evidence of leakage."""


def has_target_leakage(column: Column, target: Any, class_count: int) -> bool:
    """Return whether rows adjacent in `column` predict each other's `target` almost exactly."""
    row_indices = np.random.default_rng(0).choice(
        len(target), min(MAX_SAMPLE_ROWS, len(target)), replace=False
    )
    row_indices = row_indices[~pd.isna(column.values[row_indices])]
    if 2 * len(row_indices) < min(MAX_SAMPLE_ROWS, len(target)):
        return False
    row_indices = row_indices[np.argsort(column.values[row_indices], kind="stable")]
    column_values, target = column.values[row_indices], target[row_indices]
    # Categories have no order, so only rows of the same category are neighbours.
    neighbour_mask = (
        column_values[1:] == column_values[:-1]
        if column.is_text
        else np.full(len(row_indices) - 1, True)
    )
    if neighbour_mask.mean() < 0.4:
        return False
    if class_count:
        class_frequencies = np.bincount(target) / len(target)
        chance_error = neighbour_mask.sum() * (1 - class_frequencies @ class_frequencies)
        boundary_count = 0 if column.is_text else np.count_nonzero(class_frequencies) - 1
        neighbour_error = (target[1:] != target[:-1])[neighbour_mask].sum() - boundary_count
        return (
            chance_error >= MIN_CHANCE_ERRORS
            and neighbour_error <= MAX_CLASS_ERROR_RATIO * chance_error
        )
    target_ranks = pd.Series(target).rank().to_numpy()
    min_error = np.square(np.diff(np.sort(target_ranks))).sum() * (not column.is_text)
    neighbour_error = np.square(np.diff(target_ranks))[neighbour_mask].sum() - min_error
    return (
        bool(target_ranks.var())
        and neighbour_error <= MAX_RANK_ERROR_RATIO * neighbour_mask.sum() * 2 * target_ranks.var()
    )
