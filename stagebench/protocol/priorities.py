"""Select which of a command's studies takes the next look."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from scipy.special import ndtri

from stagebench.protocol.families import compute_trend
from stagebench.protocol.sequential_test import LookOutcome
from stagebench.records.comparison import LookTest
from stagebench.records.plan import Metric
from stagebench.stats.compare import ALPHA, compute_adjusted_p_value
from stagebench.stats.discoveries import q_values
from stagebench.stats.samples import get_scaled_margin


@dataclass(frozen=True)
class StudyProgress:
    """The state of a study after a look."""

    test: LookTest
    metric: Metric
    is_finished: bool
    """Whether the study would stop at this look if it ran alone."""
    remaining_cost: float
    """The estimated additional work until a decision."""

    @classmethod
    def from_look(
        cls, outcome: LookOutcome, test: LookTest, seconds_per_pair: float = 1
    ) -> "StudyProgress":
        samples = outcome.confirmation.interim_test.samples
        # The interval must shrink until it excludes zero or lies within the margin.
        target_half_width = max(
            abs(test.effect), (get_scaled_margin(samples.metric) or 0) - abs(test.effect)
        )
        half_width = -ndtri(test.alpha / 2) * samples.standard_error
        required_pair_count = (
            test.pairs * (half_width / target_half_width) ** 2 if target_half_width else math.inf
        )
        remaining_cost = seconds_per_pair * max(test.pairs, required_pair_count - test.pairs)
        return cls(test, samples.metric, bool(outcome.stop_reason), remaining_cost)


@dataclass(frozen=True)
class ContinuationGoals:
    """The goals for which studies continue after their own verdict. Studies are given by index.

    P-values and intervals are valid at any stopping time, so continuing does not invalidate them.
    """

    get_earlier_p_values: Callable[[], Sequence[float]] | None = None
    """In a screen, returns the p-values of the store's other studies. A winner needs q ≤ 0.05."""
    ladders: Sequence[tuple[int, int]] = ()
    """The indices of each ladder's first and last study, which must establish a trend."""

    def may_need_next_look(self, study_index: int, outcome: LookOutcome) -> bool:
        if outcome.stop_reason != "decided" or not outcome.benefits_from_more_seeds:
            return False
        is_winner = outcome.confirmation.interim_test.decision.practical_verdict == "helps"
        return (is_winner and self.get_earlier_p_values is not None) or any(
            study_index in endpoints for endpoints in self.ladders
        )

    def select_next_study(
        self, progress_by_study: Mapping[int, StudyProgress], waiting_indices: Sequence[int]
    ) -> int | None:
        """Return the study in `waiting_indices` closest to a decision, or None if all are done.

        Winners whose q-value is still above `ALPHA` take precedence.
        """
        winner_indices = [
            index
            for index in waiting_indices
            if progress_by_study[index].is_finished and self.get_earlier_p_values
        ]
        if winner_indices and self.get_earlier_p_values:
            p_values = [
                compute_adjusted_p_value(progress.test) for progress in progress_by_study.values()
            ]
            q_by_study = dict(
                zip(
                    progress_by_study,
                    q_values([*p_values, *self.get_earlier_p_values()]),
                    strict=False,
                )
            )
            winner_indices = [index for index in winner_indices if q_by_study[index] > ALPHA]
        undecided_indices = [
            index for index in waiting_indices if not progress_by_study[index].is_finished
        ]
        for endpoints in (
            endpoints for endpoints in self.ladders if progress_by_study.keys() >= set(endpoints)
        ):
            first_progress, last_progress = (progress_by_study[index] for index in endpoints)
            if (
                compute_trend(
                    first_progress.test, last_progress.test, first_progress.metric
                ).direction
                == "undecided"
            ):
                undecided_indices += [index for index in endpoints if index in waiting_indices]
        return min(
            winner_indices or undecided_indices,
            key=lambda index: progress_by_study[index].remaining_cost,
            default=None,
        )
