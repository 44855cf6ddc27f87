"""The scores of two arms on the test scale, with diverged trainings imputed as losses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Protocol

import numpy as np

from stagebench.errors import BadInput
from stagebench.records.base import to_finite_or_none
from stagebench.records.comparison import Interval, RowNoise
from stagebench.records.plan import Metric
from stagebench.stats import t_tests
from stagebench.stats.permutation import (
    FloatArray,
    PermutationTest,
    build_sign_flip_test,
    build_two_sample_test,
)
from stagebench.stats.repeats import Repeats, find_repeats
from stagebench.stats.t_tests import TTest


class ShiftTest(Protocol):
    """A test of a shift between the arms, and the interval that inverts it."""

    def compute_p_value(self, shift: float = 0) -> float: ...

    def compute_interval(self, alpha: float) -> Interval: ...


def get_scaled_margin(metric: Metric) -> float | None:
    """Return `metric.margin` on the test scale, or None if the metric has no margin."""
    if metric.margin is None:
        return None
    return math.log1p(metric.margin) if metric.scale == "log" else metric.margin


def scale_scores(scores: FloatArray, metric: Metric, arm_name: str) -> FloatArray:
    """Return `scores` on the test scale, with NaN for each diverged training."""
    scores = np.where(np.isfinite(scores), scores, np.nan)
    if metric.scale == "raw":
        return scores
    if (scores <= 0).any():
        min_score = np.nanmin(scores)
        raise BadInput(f"the log scale requires positive scores; the {arm_name} has {min_score:g}")
    return np.log(scores)


def compute_hull(first_interval: Interval, second_interval: Interval) -> Interval:
    """Return the smallest interval that contains `first_interval` and `second_interval`."""
    (first_low, first_high), (second_low, second_high) = first_interval, second_interval
    return (
        None if first_low is None or second_low is None else min(first_low, second_low),
        None if first_high is None or second_high is None else max(first_high, second_high),
    )


@dataclass(frozen=True)
class Samples:
    """The raw scores of both arms. A non-finite score denotes a diverged training."""

    baseline: FloatArray
    idea: FloatArray
    metric: Metric
    paired: bool = True
    rows: RowNoise | None = None
    folds: int | None = None
    """The fold count, if the pairs come from (possibly repeated) cross-validation."""
    t_test: bool = False
    """Whether a t-test replaces the permutation test."""
    has_consecutive_seeds: bool = False
    """Whether the pairs are in seed order, so that a pattern of repeated scores can be detected."""

    @cached_property
    def repeats(self) -> Repeats | None:
        """The groups of equal pairs, if they are not independent."""
        return find_repeats(self.baseline, self.idea) if self.has_consecutive_seeds else None

    @property
    def diverged(self) -> tuple[int, int]:
        """The number of diverged trainings in the baseline and in the idea."""
        return int((~np.isfinite(self.baseline)).sum()), int((~np.isfinite(self.idea)).sum())

    @property
    def identical(self) -> bool:
        return np.array_equal(self.baseline, self.idea, equal_nan=True)

    @property
    def worse_sign(self) -> int:
        """The sign of a difference for which the idea is worse than the baseline."""
        return 1 if self.metric.better == "lower" else -1

    @cached_property
    def differences(self) -> FloatArray:
        """The per-pair differences, idea − baseline, with divergence imputed as a loss.

        Dropping diverged pairs would favor an arm that diverges on its worst seeds.
        """
        baseline_scores, idea_scores = self._scaled_scores
        differences = idea_scores - baseline_scores
        penalty = self._compute_penalty(np.abs(differences))
        divergence_signs = np.isnan(idea_scores).astype(float) - np.isnan(baseline_scores)
        return np.where(
            np.isnan(differences), self.worse_sign * penalty * divergence_signs, differences
        )

    @cached_property
    def arms(self) -> tuple[FloatArray, FloatArray]:
        """The scores for an unpaired test, with divergence imputed as worse than every score."""
        oriented_scores = self.worse_sign * np.concatenate(self._scaled_scores)
        worst_score = np.nanmax(oriented_scores)
        imputed_score = self.worse_sign * (
            worst_score + self._compute_penalty(worst_score - oriented_scores)
        )
        baseline_scores, idea_scores = (
            np.nan_to_num(arm_scores, nan=imputed_score) for arm_scores in self._scaled_scores
        )
        return baseline_scores, idea_scores

    @cached_property
    def effect(self) -> float:
        if self.paired:
            return math.fsum(self.differences) / len(self.differences)
        baseline_mean, idea_mean = (
            math.fsum(arm_scores) / len(arm_scores) for arm_scores in self.arms
        )
        return idea_mean - baseline_mean

    @property
    def standard_error(self) -> float:
        score_arrays = [self.differences] if self.paired else self.arms
        return math.sqrt(
            sum(t_tests.estimate_mean_variance(score_array)[0] for score_array in score_arrays)
        )

    @property
    def arm_sd(self) -> float:
        """The pooled standard deviation of one training's score on the test scale."""
        return math.sqrt(sum(arm_scores.var(ddof=1) for arm_scores in self.arms) / 2)

    @property
    def row_variance_fraction(self) -> float:
        """The fraction of the effect's variance that is due to the sampling of test rows."""
        if self.rows is None or self.rows.variance is None:
            return float(self.rows is not None)
        return self.rows.variance / (self.rows.variance + self.standard_error**2 or 1)

    @property
    def is_binary(self) -> bool:
        """Whether every score is 0 or the maximum (1 or 100)."""
        distinct_scores = {*self.baseline.tolist(), *self.idea.tolist()}
        return self.metric.scale == "raw" and (
            distinct_scores <= {0, 1} or distinct_scores == {0, 100}
        )

    @cached_property
    def test(self) -> PermutationTest:
        return (
            build_sign_flip_test(self.differences)
            if self.paired
            else build_two_sample_test(*self.arms)
        )

    @cached_property
    def tests(self) -> Sequence[ShiftTest]:
        """The tests that must all reject for a significant result. See also `method`."""
        if self.folds:
            return [
                TTest(
                    self.effect,
                    (t_tests.estimate_cross_validation_variance(self.differences, self.folds),),
                )
            ]
        variance_components: list[t_tests.VarianceComponent] = []
        if self.is_binary:
            max_score = max(1, self.baseline.max(), self.idea.max())
            outcome_arrays = [self.differences] if self.paired else self.arms
            outcome_bounds = -max_score * self.paired, max_score
            variance_components = [
                t_tests.estimate_binary_variance(outcome_array, outcome_bounds)
                for outcome_array in outcome_arrays
            ]
        elif not self.paired:
            variance_components = [
                t_tests.estimate_mean_variance(arm_scores) for arm_scores in self.arms
            ]
        if self.repeats:
            variance_components = [
                t_tests.estimate_cluster_variance(self.differences, self.repeats.labels)
            ]
        if not variance_components and (self.rows or self.t_test):
            variance_components = [t_tests.estimate_mean_variance(self.differences)]
        if self.t_test and not self._has_spread:
            variance_components = [(math.inf, 1)]
        if self.rows:
            variance_components.append(t_tests.get_row_variance(self.rows))
        if not variance_components:
            return [self.test]
        t_test = TTest(self.effect, tuple(variance_components))
        return [t_test] if self.t_test else [self.test, t_test]

    @property
    def method(self) -> str | None:
        """The display name of the tests, or None for the default permutation method."""
        if self.folds:
            return f"t-test corrected for {self.folds}-fold cross-validation"
        if self.t_test:
            return "t-test" if self.paired else "Welch's test"
        if self.rows or self.paired:
            return None
        return f"{'exact' if self.test.exact else 'sampled'} permutation test and Welch's test"

    def compute_p_value(self, shift: float = 0) -> float:
        """Return the largest two-sided p-value of `shift` among `tests`."""
        return max(test.compute_p_value(shift) for test in self.tests)

    def compute_directional_p_value(self, shift: float, direction: int) -> float:
        """Return the p-value if `shift` lies in `direction` from the effect, otherwise 1.

        `direction` is 1 for above the effect and −1 for below it.
        """
        return self.compute_p_value(shift) if direction * (shift - self.effect) > 0 else 1.0

    def compute_interval(self, alpha: float, padding: tuple[float, float] = (0, 0)) -> Interval:
        """Return the shifts not rejected at level `alpha`, extended by `padding` at each end.

        The bounds are adjusted to agree with the p-value at 0 and at ±margin, so that rounding
        error cannot affect the verdict.
        """
        lower_bound, upper_bound = reduce(
            compute_hull, (test.compute_interval(alpha) for test in self.tests)
        )
        if lower_bound is None or upper_bound is None:
            return None, None
        lower_bound, upper_bound = lower_bound - padding[0], upper_bound + padding[1]
        margin = get_scaled_margin(self.metric)
        for shift in (0.0, -margin, margin) if margin else (0.0,):
            nearest_shift = min(max(self.effect, shift - padding[1]), shift + padding[0])
            if self.compute_p_value(nearest_shift) > alpha:
                lower_bound, upper_bound = min(shift, lower_bound), max(shift, upper_bound)
            elif shift < self.effect:
                lower_bound = max(lower_bound, math.nextafter(shift, math.inf))
            else:
                upper_bound = min(upper_bound, math.nextafter(shift, -math.inf))
        return to_finite_or_none(lower_bound), to_finite_or_none(upper_bound)

    def require_variation(self) -> None:
        """Raise `BadInput` if no training diverged and each arm's scores are constant."""
        score_arrays = self.baseline, self.idea
        if not any(self.diverged) and all(np.ptp(arm_scores) == 0 for arm_scores in score_arrays):
            raise BadInput(
                f"no verdict: neither arm's score varies with the seed (the baseline always scores "
                f"{score_arrays[0][0]:g} and the idea {score_arrays[1][0]:g}), "
                f"so this is one measurement, not {len(score_arrays[1])}. "
                "Use the seed to initialize the training's random state."
            )

    def to_raw(self) -> "Samples":
        """Return these samples on the raw scale, without the variance due to test rows."""
        if self.metric.scale == "raw" and self.rows is None:
            return self
        metric = self.metric
        if metric.scale == "log":
            metric = Metric(metric.name, better=metric.better)
        return Samples(self.baseline, self.idea, metric, self.paired)

    @property
    def _has_spread(self) -> bool:
        """Whether the differences, or the unpaired scores, vary by more than rounding error."""
        score_arrays = [self.differences] if self.paired else self.arms
        max_magnitude = np.nanmax(np.abs(np.concatenate(self._scaled_scores)))
        return any(np.ptp(score_array) > 1e-12 * max_magnitude for score_array in score_arrays)

    @cached_property
    def _scaled_scores(self) -> list[FloatArray]:
        return [
            scale_scores(self.baseline, self.metric, "baseline"),
            scale_scores(self.idea, self.metric, "idea"),
        ]

    def _compute_penalty(self, distances: FloatArray) -> float:
        """Return the magnitude of an imputed loss: the maximum of `distances` and the margin.

        If the maximum is 0, return 1, since any positive value gives the same p-value.
        """
        return max(np.nan_to_num(distances).max(), get_scaled_margin(self.metric) or 0) or 1.0
