"""Detect scores that repeat across seeds, as those of a script that uses `seed % 3` do.

Discrete scores also repeat, but in random order. So the test is for repeats at a fixed lag.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc

from stagebench.stats.permutation import FloatArray, IntArray

MAX_P_VALUE = 0.05
"""The level of the test. A false detection only widens the interval of one look."""
MIN_TESTED_PAIRS = 8
"""With fewer pairs the test has no power, so equal pairs are always treated as dependent."""


@dataclass(frozen=True)
class Repeats:
    """The groups of pairs with equal scores."""

    labels: IntArray
    """The group index of each pair."""
    p_value: float
    """The p-value of the hypothesis that the pairs are independent."""

    @property
    def distinct_count(self) -> int:
        return int(self.labels.max()) + 1


def find_repeats(baseline_scores: FloatArray, idea_scores: FloatArray) -> Repeats | None:
    """Return the groups of equal pairs, in seed order, or None if chance explains them."""
    score_pairs = np.nan_to_num(baseline_scores) + 1j * np.nan_to_num(idea_scores)
    _, labels, group_sizes = np.unique(score_pairs, return_inverse=True, return_counts=True)
    pair_count = len(labels)
    if len(group_sizes) == pair_count:
        return None
    match_probability = (group_sizes * (group_sizes - 1)).sum() / (pair_count * (pair_count - 1))
    lags = np.arange(1, pair_count)
    match_counts = np.array([np.count_nonzero(labels[lag:] == labels[:-lag]) for lag in lags])
    min_p_value = bdtrc(match_counts - 1, pair_count - lags, match_probability).min()
    p_value = min(1.0, float(min_p_value) * len(lags))
    is_dependent = p_value <= MAX_P_VALUE or pair_count < MIN_TESTED_PAIRS
    return Repeats(labels, p_value) if is_dependent else None
