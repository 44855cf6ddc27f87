"""The region of a search space in which trainings neither diverge nor fail."""

import numpy as np
from numpy.typing import NDArray

from stagebench.protocol.search_space import SearchSpace
from stagebench.stats.permutation import FloatArray, IntArray

BoolArray = NDArray[np.bool_]
MIN_UNSTABLE_SHARE = 0.25
"""A config is unstable if at least this share of its trainings diverged or failed."""
MIN_FAILURE_COUNT = 2
"""A single failure may be an accident of its seed, so it rules nothing out."""


class StableRegion:
    """Classifies points by the failures at the `tried_points`."""

    def __init__(
        self,
        space: SearchSpace,
        tried_points: IntArray,
        failure_counts: IntArray,
        training_counts: IntArray,
    ) -> None:
        self._space, self._tried_points = space, tried_points
        failure_shares = failure_counts / training_counts
        self.is_unstable = failure_shares >= MIN_UNSTABLE_SHARE
        """Whether each tried point is unstable. At least one is not."""
        if self.is_unstable.all():
            self.is_unstable = failure_shares > failure_shares.min()
        self._failure_counts = failure_counts * self.is_unstable

    def classify_points(self, points: IntArray) -> tuple[BoolArray, BoolArray]:
        """Return which `points` may be trained, and which may be the optimum.

        A point is not trained if its nearest tried config is unstable, so the boundary is bisected.
        It is ruled out if it lies beyond unstable configs.
        """
        if not self.is_unstable.any():
            return np.ones(len(points), bool), np.ones(len(points), bool)
        distances = self._compute_distances(points)
        stable_distances = distances[:, ~self.is_unstable].min(axis=1)
        is_trainable = distances.min(axis=1) >= stable_distances * (1 - 1e-9)
        gaps = self._compute_distances(self._tried_points)[:, ~self.is_unstable].min(axis=1)
        is_beyond = (distances < stable_distances[:, None]) & (gaps <= stable_distances[:, None])
        is_feasible = is_beyond @ self._failure_counts < MIN_FAILURE_COUNT
        is_trainable |= (distances.min(axis=1) == 0) & is_feasible
        is_below_failures = self._find_points_below_failures(points)
        return is_trainable | is_below_failures, is_feasible | is_below_failures

    def has_only_failures(self, points: IntArray) -> BoolArray:
        """Return whether each point's unordered choices have been tried, and were never stable."""
        has_same_choices = np.asarray(self._compare_categories(points).all(axis=2))
        has_stable_config = (has_same_choices & ~self.is_unstable).any(axis=1)
        return np.asarray(has_same_choices.any(axis=1) & ~has_stable_config)

    def _find_points_below_failures(self, points: IntArray) -> BoolArray:
        """Return the points of choices that have only failed, at lower rates than were tried."""
        has_same_choices = np.asarray(self._compare_categories(points).all(axis=2))
        is_lower = np.zeros(len(points), bool)
        for axis_index, axis in enumerate(self._space.axes):
            if axis.is_open_ended:
                steps = self._tried_points[:, axis_index] - points[:, axis_index, None]
                is_lower |= ((steps >= axis.interval) | ~has_same_choices).all(axis=1)
        return is_lower & self.has_only_failures(points)

    def _compare_categories(self, points: IntArray) -> BoolArray:
        get_categories = self._space.get_categories
        return get_categories(points)[:, None] == get_categories(self._tried_points)

    def _compute_distances(self, points: IntArray) -> FloatArray:
        """Return the distances [points, tried points]. A different choice counts as 1."""
        get_coordinates = self._space.get_coordinates
        offsets = get_coordinates(points)[:, None] - get_coordinates(self._tried_points)
        return np.sqrt((np.square(offsets) + ~self._compare_categories(points)).sum(axis=2))
