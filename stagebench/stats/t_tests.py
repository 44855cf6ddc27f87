"""t-tests for sources of variance that a permutation test over seeds does not capture."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from stagebench.records.base import to_finite_or_none
from stagebench.records.comparison import Interval, RowNoise
from stagebench.stats.permutation import FloatArray, IntArray

VarianceComponent = tuple[float, float]
"""One component of an effect's variance, and its degrees of freedom."""


@dataclass(frozen=True)
class TTest:
    """A t-test of an effect whose variance is a sum of independent components."""

    effect: float
    components: tuple[VarianceComponent, ...]

    def compute_p_value(self, shift: float = 0) -> float:
        if not self.variance:
            return float(math.isclose(shift, self.effect, abs_tol=1e-15))
        t_statistic = abs(self.effect - shift) / math.sqrt(self.variance)
        return float(2 * stdtr(self._degrees_of_freedom, -t_statistic))

    def compute_interval(self, alpha: float) -> Interval:
        half_width = stdtrit(self._degrees_of_freedom, 1 - alpha / 2) * math.sqrt(self.variance)
        return to_finite_or_none(self.effect - half_width), to_finite_or_none(
            self.effect + half_width
        )

    @property
    def variance(self) -> float:
        return sum(variance for variance, _ in self.components)

    @property
    def _degrees_of_freedom(self) -> float:
        """The Satterthwaite approximation of the degrees of freedom."""
        if not 0 < self.variance < math.inf:
            return 1.0
        return 1 / sum(
            (variance / self.variance) ** 2 / degrees_of_freedom
            for variance, degrees_of_freedom in self.components
        )


def estimate_mean_variance(observations: FloatArray) -> VarianceComponent:
    """Return the variance of the mean of `observations`; infinite for a single observation."""
    observation_count = len(observations)
    return (
        float(np.sort(observations).var(ddof=1)) / observation_count
        if observation_count > 1
        else math.inf
    ), observation_count - 1


def estimate_cluster_variance(values: FloatArray, cluster_labels: IntArray) -> VarianceComponent:
    """Return the cluster-robust variance of the mean of `values`."""
    cluster_sums = np.bincount(cluster_labels, values - values.mean())
    degrees_of_freedom = len(cluster_sums) - 1
    if not degrees_of_freedom:
        return math.inf, 1
    variance = np.square(cluster_sums).sum() / len(values) ** 2
    return float(variance) * len(cluster_sums) / degrees_of_freedom, degrees_of_freedom


def get_row_variance(row_noise: RowNoise) -> VarianceComponent:
    return math.inf if row_noise.variance is None else row_noise.variance, row_noise.blocks - 1


def estimate_cross_validation_variance(
    differences: FloatArray, fold_count: int
) -> VarianceComponent:
    """Return the variance of the mean, Nadeau–Bengio corrected for overlapping training sets."""
    variance, degrees_of_freedom = estimate_mean_variance(differences)
    return variance * (1 + len(differences) / (fold_count - 1)), degrees_of_freedom


def estimate_binary_variance(
    outcomes: FloatArray, outcome_bounds: tuple[float, float]
) -> VarianceComponent:
    """Return the variance of the mean of `outcomes`, with both `outcome_bounds` appended once.

    Without these pseudo-observations, ties would underestimate the variance of rare outcomes.
    """
    padded_outcomes = np.append(outcomes, outcome_bounds)
    return float(np.sort(padded_outcomes).var()) / len(padded_outcomes), len(padded_outcomes) - 1


def estimate_jackknife_variance(differences: FloatArray) -> RowNoise:
    """Return the jackknife estimate of the effect's variance due to the sampling of test rows.

    `differences` has shape [seeds, blocks]: the difference between the arms with that block of rows
    omitted. If the test split rotates with the seed, a block includes rows from every split.
    """
    jackknife_effects = differences.mean(axis=0)
    block_count = len(jackknife_effects)
    return RowNoise(
        variance=to_finite_or_none((block_count - 1) * jackknife_effects.var()), blocks=block_count
    )
