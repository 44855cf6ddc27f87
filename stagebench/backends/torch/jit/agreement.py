"""Compare two lists of tensors up to rounding error, with a tolerance scaled to each tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FloatArray = NDArray[np.float64]
TOLERANCE = 1e-4
"""The relative tolerance. Rounding error in float32 is typically 1% of `TOLERANCE`."""
EPSILON = float(np.finfo(np.float32).eps)
NOISE_MARGIN = 4
"""The maximum ratio of rounding error to the change that a weight perturbation causes."""
ZERO_TOLERANCE_FACTOR = 100
"""The factor by which the tolerance grows for a tensor that is zero in theory.

For example, the gradient of a bias before a batch norm consists only of summation rounding error.
"""


@dataclass(frozen=True)
class Discrepancy:
    """The per-tensor differences between two lists of tensors, and their tolerances."""

    error_norms: FloatArray
    """The norm of each tensor's difference."""
    tolerances: FloatArray
    expected_norms: FloatArray
    """The norm of each expected tensor."""

    @property
    def is_within_tolerance(self) -> bool:
        return bool((self.error_norms <= self.tolerances).all())

    def widen_tolerances(self, noise_discrepancy: "Discrepancy") -> "Discrepancy":
        """Return a copy whose tolerances allow for numerical noise.

        `noise_discrepancy` is the change that a weight perturbation caused in the same tensors.
        """
        noise_norms = np.where(
            np.isfinite(noise_discrepancy.error_norms), noise_discrepancy.error_norms, 0
        )
        is_zero = (noise_norms > noise_discrepancy.expected_norms / 100) & (
            noise_discrepancy.expected_norms < ZERO_TOLERANCE_FACTOR * noise_discrepancy.tolerances
        )
        noise_tolerances = np.maximum(
            NOISE_MARGIN * noise_norms,
            ZERO_TOLERANCE_FACTOR * noise_discrepancy.tolerances * is_zero,
        )
        return Discrepancy(
            self.error_norms, np.maximum(self.tolerances, noise_tolerances), self.expected_norms
        )


def compute_discrepancy(
    actual_tensors: Sequence[Tensor],
    expected_tensors: Sequence[Tensor],
    initial_tensors: Sequence[Tensor] | None = None,
) -> Discrepancy:
    """Return the discrepancy between `actual_tensors` and `expected_tensors`.

    If `initial_tensors` is not None, the tolerance is relative to `expected_tensors` −
    `initial_tensors`, with the weights' precision as a lower bound.
    """
    if [tensor.shape for tensor in actual_tensors] != [tensor.shape for tensor in expected_tensors]:
        return Discrepancy(np.array([np.inf]), np.zeros(1), np.zeros(1))
    if not expected_tensors:
        return Discrepancy(*[np.zeros(0)] * 3)
    element_counts = [tensor.numel() for tensor in expected_tensors]
    actual_array, expected_array = (
        _flatten_tensors(actual_tensors),
        _flatten_tensors(expected_tensors),
    )
    difference_norms = _compute_norms(actual_array - expected_array, element_counts)
    if not np.isfinite(difference_norms).all():
        is_equal = (actual_array == expected_array) | (
            np.isnan(actual_array) & np.isnan(expected_array)
        )
        difference_norms = _compute_norms(
            np.where(is_equal, 0, actual_array - expected_array), element_counts
        )
        expected_array = np.where(np.isfinite(expected_array), expected_array, 0)
    expected_norms = _compute_norms(expected_array, element_counts)
    if initial_tensors is not None:
        update_norms = _compute_norms(
            expected_array - _flatten_tensors(initial_tensors), element_counts
        )
        return Discrepancy(
            difference_norms,
            TOLERANCE * update_norms + 2 * EPSILON * expected_norms,
            expected_norms,
        )
    # No tensor's tolerance is below the rounding error of the total norm.
    return Discrepancy(
        difference_norms,
        TOLERANCE * expected_norms + EPSILON * np.sqrt(np.square(expected_norms).sum()),
        expected_norms,
    )


def _flatten_tensors(tensors: Sequence[Tensor]) -> NDArray[Any]:
    with torch.no_grad():
        real_tensors = [
            torch.view_as_real(tensor).sum(-1) if tensor.is_complex() else tensor
            for tensor in tensors
        ]
        flat_tensor = torch.cat([tensor.reshape(-1) for tensor in real_tensors]).cpu()
        return (flat_tensor if flat_tensor.dtype == torch.float32 else flat_tensor.double()).numpy()


def _compute_norms(flat_array: NDArray[Any], element_counts: Sequence[int]) -> FloatArray:
    """Return the norm of each segment of `flat_array`.

    Accumulate in float64 without a float64 copy, which would dominate the cost for a large model.
    """
    segment_bounds = pairwise([0, *accumulate(element_counts)])
    segments = (flat_array[start:end] for start, end in segment_bounds if end > start)
    return np.sqrt([np.einsum("i,i", segment, segment, dtype=np.float64) for segment in segments])
