"""The surrogate's prior covariance: a quadratic trend plus a Matérn 3/2 residual."""

from dataclasses import dataclass

import numpy as np

from stagebench.stats.permutation import FloatArray, IntArray

RESIDUALS = ((0.04, 1.0), (0.15, 1.0), (0.5, 1.0), (0.3, 0.3))
"""The residual's possible amplitudes, relative to the trend's, and length scales."""
RESIDUAL_PRIOR = np.array([0.4, 0.4, 0.17, 0.03])
OFFSET_VARIANCE = 100
QUADRATIC_VARIANCE = 0.25
"""The variance of each second-order coefficient, beyond a curvature that all axes share."""
CATEGORY_CORRELATION = 0.5
"""The correlation of the loss between two values of an unordered hyperparameter."""
INTERACTION_SHARE = 0.2
"""The share of the residual's variance that is not a sum over the axes."""
_AMPLITUDES = np.array([amplitude for amplitude, _ in RESIDUALS])
_LENGTHS, _LENGTH_INDICES = np.unique([length for _, length in RESIDUALS], return_inverse=True)


@dataclass(frozen=True)
class Inputs:
    """The configs at which the model is evaluated. Both arrays have shape [configs, axes]."""

    coordinates: FloatArray
    categories: IntArray
    """The label of each unordered value, and −1 for an ordered value."""


def compute_covariances(
    row_inputs: Inputs, column_inputs: Inputs, center: FloatArray
) -> FloatArray:
    """Return the covariances [RESIDUALS, rows, columns], with the trend centered at `center`."""
    rows, columns = row_inputs.coordinates - center, column_inputs.coordinates - center
    products = rows @ columns.T
    row_squares, column_squares = np.square(rows).sum(axis=1), np.square(columns).sum(axis=1)
    trend = 1 + products + QUADRATIC_VARIANCE * products**2 + np.outer(row_squares, column_squares)
    distances = np.sqrt(np.maximum(row_squares[:, None] + column_squares - 2 * products, 0))
    correlations = _compute_matern(distances)
    if (axis_count := rows.shape[1]) > 1:
        additive_sum = sum(map(_compute_axis_matern, rows.T, columns.T))
        correlations *= INTERACTION_SHARE
        correlations += (1 - INTERACTION_SHARE) / axis_count * additive_sum
    covariances = trend + _AMPLITUDES[:, None, None] ** 2 * correlations[_LENGTH_INDICES]
    for row_labels, column_labels in zip(
        row_inputs.categories.T, column_inputs.categories.T, strict=True
    ):
        if max(row_labels.max(), column_labels.max()) >= 0:
            covariances *= np.where(row_labels[:, None] == column_labels, 1, CATEGORY_CORRELATION)
    return covariances + OFFSET_VARIANCE


def _compute_matern(distances: FloatArray) -> FloatArray:
    """Return the correlations [length scales, rows, columns] at `distances`."""
    scaled_distances = np.sqrt(3) * (distances / _LENGTHS[:, None, None])
    return (1 + scaled_distances) * np.exp(-scaled_distances)


def _compute_axis_matern(row_positions: FloatArray, column_positions: FloatArray) -> FloatArray:
    """Return the correlations along one axis, computed once for each distinct row."""
    distinct_positions, row_indices = np.unique(row_positions, return_inverse=True)
    return _compute_matern(np.abs(distinct_positions[:, None] - column_positions))[:, row_indices]
