"""A single verdict across tasks, from the Wilcoxon signed-rank test of per-task effects."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stagebench.records.comparison import Interval
from stagebench.stats.permutation import FloatArray
from stagebench.stats.samples import Samples, ShiftTest


class SignedRankTest:
    """The Wilcoxon signed-rank test of per-task effects.

    Tasks with zero effect are excluded from the test, the effect and the interval.
    """

    def __init__(self, effects: FloatArray) -> None:
        self._all_effects = _round_effects(effects)
        self._nonzero_effects = _round_effects(effects[effects != 0])
        row_indices, column_indices = np.triu_indices(len(self._nonzero_effects))
        self._walsh_averages = (
            np.sort(self._nonzero_effects[row_indices] + self._nonzero_effects[column_indices]) / 2
        )

    @property
    def effect(self) -> float:
        """The Hodges–Lehmann estimate: the median of all pairwise means (Walsh averages)."""
        return float(np.median(self._walsh_averages)) if len(self._walsh_averages) else 0.0

    def compute_p_value(self, shift: float = 0) -> float:
        from scipy.stats import wilcoxon  # imported lazily, because scipy.stats doubles import time

        shifted_effects = (
            _round_effects(self._nonzero_effects - shift) if shift else self._all_effects
        )
        return (
            float(wilcoxon(shifted_effects).pvalue)
            if np.count_nonzero(shifted_effects) > 1
            else 1.0
        )

    def compute_interval(self, alpha: float) -> Interval:
        """Return the range of shifts not rejected at level `alpha`.

        Ranks change only at Walsh averages, so one shift between each adjacent pair is tested.
        """
        breakpoints = np.unique(self._walsh_averages)
        if 2 ** len(self._nonzero_effects) * alpha < 2:
            return None, None
        test_shifts = (breakpoints[:-1] + breakpoints[1:]) / 2
        effect_index = int(test_shifts.searchsorted(self.effect))

        def is_accepted(shift: float) -> bool:
            return self.compute_p_value(shift) > alpha

        low_index = bisect.bisect_left(test_shifts, True, hi=effect_index, key=is_accepted)
        high_index = bisect.bisect_left(
            test_shifts, True, lo=effect_index, key=lambda shift: not is_accepted(shift)
        )
        return float(breakpoints[low_index]), float(breakpoints[high_index])


@dataclass(frozen=True)
class TaskSamples(Samples):
    """One pair per task: the baseline's mean score, and that mean shifted by the task's effect."""

    @classmethod
    def from_tasks(cls, samples_per_task: Sequence[Samples]) -> "TaskSamples":
        metric = samples_per_task[0].metric
        task_effects = np.array([task_samples.effect for task_samples in samples_per_task])
        finite_scores = (
            task_samples.baseline[np.isfinite(task_samples.baseline)]
            for task_samples in samples_per_task
        )
        baseline_means = np.array(
            [scores.mean() if len(scores) else 1.0 for scores in finite_scores]
        )
        idea_means = (
            baseline_means * np.exp(task_effects)
            if metric.scale == "log"
            else baseline_means + task_effects
        )
        return cls(baseline_means, idea_means, metric)

    @cached_property
    def _signed_rank_test(self) -> SignedRankTest:
        return SignedRankTest(self.differences)

    @cached_property
    def effect(self) -> float:
        return self._signed_rank_test.effect

    @cached_property
    def tests(self) -> Sequence[ShiftTest]:
        return [self._signed_rank_test]

    @property
    def method(self) -> str:
        return "Wilcoxon signed-rank test"


def _round_effects(effects: FloatArray) -> FloatArray:
    """Round `effects` to 10 significant digits, so that subtraction error cannot break ties."""
    return np.array([float(f"{effect:.10g}") for effect in effects])
