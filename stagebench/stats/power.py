"""Power analysis: detectable effects and required seed counts, assuming normal noise."""

import bisect
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import stdtrit

from stagebench.stats.permutation import FloatArray, compute_flipped_means
from stagebench.stats.samples import Samples

MAX_SEEDS = 10**7
SIMULATION_COUNT = 8000
MAX_SIMULATED_PAIRS = 10
"""Up to this pair count, the sign-flip test has substantially less power than a t-test."""


def compute_half_width(standard_error: float, seed_count: int) -> float:
    """Return the half-width of a 95% t interval."""
    return float(stdtrit(seed_count - 1, 0.975)) * standard_error


@dataclass(frozen=True)
class NoiseModel:
    """The variance components of a study's scores."""

    sd: float
    """The standard deviation of the per-seed difference between the arms."""
    rows_variance: float = 0.0
    paired: bool = True

    @classmethod
    def from_samples(cls, samples: Samples) -> "NoiseModel":
        seed_std = samples.standard_error * math.sqrt(min(len(samples.baseline), len(samples.idea)))
        row_variance = samples.rows.variance if samples.rows else 0.0
        return cls(seed_std, math.inf if row_variance is None else row_variance, samples.paired)

    def compute_detectable_effect(
        self, seed_count: int, *, alpha: float = 0.05, power: float = 0.8
    ) -> float:
        """Return the true effect that a two-sided test detects with probability `power`."""
        t_test_effect = self._compute_t_test_effect(seed_count, alpha, power)
        if not self.paired or not 2 <= seed_count <= MAX_SIMULATED_PAIRS:
            return t_test_effect
        if 2**seed_count * alpha < 2:  # no p-value can reach alpha
            return math.inf
        return max(
            t_test_effect,
            self.sd
            * float(np.quantile(_simulate_min_significant_effects(seed_count, alpha), power)),
        )

    def compute_required_seeds(
        self, effect: float, *, alpha: float = 0.05, power: float = 0.8
    ) -> int | None:
        """Return the seed count that detects `effect` with probability `power`.

        Return None if `effect` is 0 or no count below `MAX_SEEDS` is sufficient.
        """

        def has_sufficient_power(seed_count: int) -> bool:
            return self.compute_detectable_effect(seed_count, alpha=alpha, power=power) <= abs(
                effect
            )

        def has_sufficient_t_test_power(seed_count: int) -> bool:
            return self._compute_t_test_effect(seed_count, alpha, power) <= abs(effect)

        min_seed_count = math.ceil(math.log2(2 / alpha))
        required_seed_count = bisect.bisect_left(
            range(MAX_SEEDS), True, lo=min_seed_count, key=has_sufficient_t_test_power
        )
        while required_seed_count <= MAX_SIMULATED_PAIRS and not has_sufficient_power(
            required_seed_count
        ):
            required_seed_count += 1
        return required_seed_count if required_seed_count < MAX_SEEDS and effect else None

    def _compute_t_test_effect(self, seed_count: int, alpha: float, power: float) -> float:
        if seed_count < 2:
            return math.inf
        standard_error = math.sqrt(self.sd**2 / seed_count + self.rows_variance)
        return (
            float(stdtrit(seed_count - 1, 1 - alpha / 2) + stdtrit(seed_count - 1, power))
            * standard_error
        )


@cache
def _simulate_min_significant_effects(seed_count: int, alpha: float) -> FloatArray:
    """Return the minimum significant effect for each simulated set of standard normal errors."""
    simulated_errors = np.random.default_rng(0).normal(size=(SIMULATION_COUNT, seed_count))
    rank = math.floor(alpha * 2**seed_count / 2) - 1
    order_statistics = (
        np.partition(compute_flipped_means(error_chunk), rank)[:, rank]
        for error_chunk in np.split(simulated_errors, 40)
    )
    return -np.concatenate(list(order_statistics))
