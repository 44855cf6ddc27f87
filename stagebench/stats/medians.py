"""Distribution-free confidence bounds for a median."""

import math
from collections.abc import Sequence

from scipy.special import bdtr

ALPHA = 0.05


def compute_median_bounds(values: Sequence[float | None]) -> tuple[float, float]:
    """Return the one-sided 95% bounds of the median, which are order statistics of `values`.

    None is skipped. Fewer than five values give infinite bounds.
    """
    sorted_values = sorted(value for value in values if value is not None)
    value_count = len(sorted_values)
    rank = sum(bdtr(index, value_count, 0.5) <= ALPHA for index in range(value_count))
    return (sorted_values[rank - 1], sorted_values[-rank]) if rank else (-math.inf, math.inf)
