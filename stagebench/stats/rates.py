"""Exact binomial test of binary scores against a target rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from scipy.special import bdtr, bdtrc, betaincinv

from stagebench.records.comparison import Interval
from stagebench.stats.samples import Samples, ShiftTest


@dataclass(frozen=True)
class BinomialTest:
    """An exact binomial test of a success rate against `target`."""

    success_count: int
    trial_count: int
    target: float

    def compute_p_value(self, shift: float = 0) -> float:
        null_rate = min(1.0, max(0.0, self.target + shift))
        tail_probabilities = (
            bdtr(self.success_count, self.trial_count, null_rate),
            bdtrc(self.success_count - 1, self.trial_count, null_rate),
        )
        return min(1.0, 2 * float(min(tail_probabilities)))

    def compute_interval(self, alpha: float) -> Interval:
        """Return the Clopper–Pearson interval for the success rate minus `target`."""
        success_count, failure_count = self.success_count, self.trial_count - self.success_count
        lower_bound = (
            betaincinv(success_count, failure_count + 1, alpha / 2) if success_count else 0
        )
        upper_bound = (
            betaincinv(success_count + 1, failure_count, 1 - alpha / 2) if failure_count else 1
        )
        return float(lower_bound - self.target), float(upper_bound - self.target)


@dataclass(frozen=True)
class RateSamples(Samples):
    """Binary scores compared with a target rate.

    The sign-flip test does not apply, because binary scores are not symmetric about their mean.
    """

    @property
    def is_binary(self) -> bool:
        return True

    @cached_property
    def tests(self) -> Sequence[ShiftTest]:
        return [BinomialTest(int(self.idea.sum()), len(self.idea), float(self.baseline[0]))]

    @property
    def method(self) -> str:
        return "exact binomial test"
