"""Permutation tests of a shift between two arms, and the intervals that invert them.

A permutation reassigns a subset of the scores to the other arm. It is at least as extreme as the
observed data, in the upper tail, when the mean of that subset is at most the hypothesized shift.
A tail probability is therefore a count of subset means, and an interval bound is one of their
order statistics.
"""

import itertools
import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.intp]

TIE_TOLERANCE = 1e-12
"""Tolerance for equal statistics, relative to Σ|d|, so that rounding error cannot break ties."""
MAX_ENUMERATED_PAIRS = 16
MAX_EXACT_PAIRS = 32
MAX_ENUMERATED_SPLITS = 200_000
MONTE_CARLO_SAMPLES = 99_999


class PermutationTest(ABC):
    """A permutation test on one set of scores."""

    exact: bool
    permutation_count: int
    """The number of permutations, including the identity."""

    def __init__(self, observations: FloatArray) -> None:
        self._absolute_sum = float(np.abs(observations).sum())
        self._observation_count = len(observations)

    def compute_p_value(self, shift: float = 0) -> float:
        """Return the two-sided p-value for the hypothesis that the true difference is `shift`."""
        return min(
            1.0,
            2
            * min(self._count_tail_permutations(shift, sign) for sign in (1, -1))
            / self.permutation_count,
        )

    def compute_interval(self, alpha: float) -> tuple[float | None, float | None]:
        """Return the range of shifts not rejected at level `alpha`; (None, None) if unbounded."""
        rank = math.floor(alpha * self.permutation_count / 2 + 1e-9)
        if rank == 0:
            return None, None
        return self._compute_order_statistic(rank, 1), 0.0 - self._compute_order_statistic(rank, -1)

    def _compute_tolerance(self, shift: float) -> float:
        return TIE_TOLERANCE * (self._absolute_sum + self._observation_count * abs(shift)) / 2

    @abstractmethod
    def _count_tail_permutations(self, shift: float, sign: int) -> int:
        """Return the number of permutations with `sign` · (subset mean − `shift`) ≤ 0."""

    @abstractmethod
    def _compute_order_statistic(self, rank: int, sign: int) -> float:
        """Return the `rank`-th smallest value of `sign` · subset mean."""


class _EnumeratedTest(PermutationTest):
    """A test over an explicit list of permutations, each given by its subset's sum and size."""

    def __init__(
        self,
        observations: FloatArray,
        subset_sums: FloatArray,
        subset_sizes: FloatArray,
        *,
        exact: bool,
    ) -> None:
        super().__init__(observations)
        self.exact = exact
        self.permutation_count = len(subset_sums) + (not exact)
        self._subset_sums, self._subset_sizes = (
            subset_sums[subset_sizes > 0],
            subset_sizes[subset_sizes > 0],
        )
        self._identity_count = self.permutation_count - len(self._subset_sums)

    def _count_tail_permutations(self, shift: float, sign: int) -> int:
        shifted_sums = sign * (self._subset_sums - shift * self._subset_sizes)
        return self._identity_count + int(
            np.count_nonzero(shifted_sums <= self._compute_tolerance(shift))
        )

    def _compute_order_statistic(self, rank: int, sign: int) -> float:
        partition_index = max(0, rank - self._identity_count)
        return float(
            np.partition(sign * self._subset_sums / self._subset_sizes, partition_index)[
                partition_index
            ]
        )


class _MeetInTheMiddleTest(PermutationTest):
    """A test over all 2ⁿ sign flips, each a pair of subsets from the halves of the differences."""

    exact = True

    def __init__(self, differences: FloatArray) -> None:
        super().__init__(differences)
        self.permutation_count = 2 ** len(differences)
        self._differences = differences
        self._subsets_per_half = [
            _enumerate_subsets(half) for half in np.array_split(differences, 2)
        ]

    def compute_p_value(self, shift: float = 0) -> float:
        sign = 1 if self._differences.mean() >= shift else -1  # select the smaller tail
        return min(1.0, 2 * self._count_tail_permutations(shift, sign) / self.permutation_count)

    def _count_tail_permutations(self, shift: float, sign: int) -> int:
        (left_sums, left_sizes), (right_sums, right_sizes) = self._subsets_per_half
        thresholds = np.sort(
            self._compute_tolerance(shift) - sign * (left_sums - shift * left_sizes)
        )
        return int(
            np.sort(sign * (right_sums - shift * right_sizes))
            .searchsorted(thresholds, "right")
            .sum()
        )

    def _compute_order_statistic(self, rank: int, sign: int) -> float:
        signed_differences = sign * self._differences
        lower_bound, upper_bound = float(signed_differences.min()), float(signed_differences.mean())
        if self._count_tail_permutations(sign * lower_bound, sign) > rank:
            return lower_bound
        for _ in range(32):
            midpoint = (lower_bound + upper_bound) / 2
            if self._count_tail_permutations(sign * midpoint, sign) > rank:
                upper_bound = midpoint
            else:
                lower_bound = midpoint
        return upper_bound


def build_sign_flip_test(differences: FloatArray) -> PermutationTest:
    """Return a test for paired `differences`, symmetric about the shift under the null."""
    differences = differences[np.lexsort((differences, np.abs(differences)))]
    if len(differences) <= MAX_ENUMERATED_PAIRS:
        return _EnumeratedTest(differences, *_enumerate_subsets(differences), exact=True)
    if len(differences) <= MAX_EXACT_PAIRS:
        return _MeetInTheMiddleTest(differences)
    rng = np.random.default_rng(0)
    subset_sums, subset_sizes = np.zeros(MONTE_CARLO_SAMPLES), np.zeros(MONTE_CARLO_SAMPLES)
    for chunk_start in range(0, len(differences), 12):
        chunk_sums, _ = _enumerate_subsets(differences[chunk_start : chunk_start + 12])
        subset_indices = rng.integers(len(chunk_sums), size=MONTE_CARLO_SAMPLES, dtype=np.uint16)
        subset_sums += chunk_sums[subset_indices]
        subset_sizes += np.bitwise_count(subset_indices)
    return _EnumeratedTest(differences, subset_sums, subset_sizes, exact=False)


def build_two_sample_test(baseline_scores: FloatArray, idea_scores: FloatArray) -> PermutationTest:
    """Return a test for two independent samples that differ only by a location shift."""
    pooled_scores = np.concatenate([np.sort(idea_scores), np.sort(baseline_scores)])
    pooled_scores -= np.median(pooled_scores)
    score_count = len(pooled_scores)
    smaller_arm_size = min(len(idea_scores), len(baseline_scores))
    is_exact = (
        smaller_arm_size <= 10
        and math.comb(score_count, smaller_arm_size) * smaller_arm_size
        <= 10 * MAX_ENUMERATED_SPLITS
    )
    if is_exact:
        subset_indices = np.array(
            list(itertools.combinations(range(score_count), smaller_arm_size))
        )
        index_blocks = iter([subset_indices])
    else:
        rng = np.random.default_rng(0)
        sample_count = int(np.clip(5e7 // score_count, 999, MONTE_CARLO_SAMPLES))
        index_rows = np.tile(np.arange(score_count), (max(1, 10**6 // score_count), 1))
        block_count = math.ceil(sample_count / len(index_rows))
        index_blocks = (
            rng.permuted(index_rows, axis=1)[:, :smaller_arm_size] for _ in range(block_count)
        )
    # Each row of an index block holds the indices of the smaller arm after one permutation.
    idea_is_smaller = len(idea_scores) == smaller_arm_size
    observed_sum = (
        pooled_scores[: len(idea_scores)].sum()
        if idea_is_smaller
        else pooled_scores[len(idea_scores) :].sum()
    )
    block_statistics = [
        (
            observed_sum - pooled_scores[index_block].sum(1),
            ((index_block >= len(idea_scores)) == idea_is_smaller).sum(1),
        )
        for index_block in index_blocks
    ]
    subset_sums, subset_sizes = (
        np.concatenate(statistic_blocks).astype(float)
        for statistic_blocks in zip(*block_statistics, strict=True)
    )
    return _EnumeratedTest(
        pooled_scores,
        subset_sums if idea_is_smaller else -subset_sums,
        subset_sizes,
        exact=is_exact,
    )


def compute_flipped_means(differences: FloatArray) -> FloatArray:
    """Return the mean of each non-empty subset of each row of `differences` [sets, pairs]."""
    pair_count = differences.shape[1]
    flip_mask = (np.arange(1, 2**pair_count) >> np.arange(pair_count)[:, None]) & 1
    # Use einsum: after `@`, the BLAS threads continue to busy-wait on a core.
    return np.einsum("sp,pf->sf", differences, flip_mask / flip_mask.sum(axis=0))


def _enumerate_subsets(differences: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the sum and size of every subset. Bit i of the index selects `differences[i]`."""
    subset_sums = np.zeros(1)
    for difference in differences:
        subset_sums = np.concatenate([subset_sums, subset_sums + difference])
    return subset_sums, np.bitwise_count(np.arange(len(subset_sums))).astype(float)
