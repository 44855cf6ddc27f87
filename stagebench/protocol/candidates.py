"""The points over which an arm's regret is computed, placed by the surrogate's mean."""

import numpy as np

from stagebench.protocol.search_space import SearchSpace
from stagebench.protocol.stability import StableRegion
from stagebench.protocol.surrogate import Surrogate
from stagebench.stats.permutation import FloatArray, IntArray

RANDOM_POINTS_PER_AXIS, MAX_RANDOM_POINT_COUNT = 30, 180
"""The number of random points for each axis after the first, and in all."""
MAX_CHOICE_COUNT = 16
"""The number of unordered choices whose own optimum is located."""


class CandidateFinder:
    """Locates the predicted optimum, overall and for each unordered choice."""

    def __init__(
        self, space: SearchSpace, surrogate: Surrogate, region: StableRegion, tried_points: IntArray
    ) -> None:
        self._space, self._surrogate = space, surrogate
        self._region, self._tried_points = region, tried_points
        self._refined_indices = [
            index for index, axis in enumerate(space.axes) if axis.interval > 1
        ]
        center = self._select_best(tried_points[~region.is_unstable])
        for axis_index in [*range(len(space.axes))] * (1 + (len(space.axes) > 1)):
            center = self._select_best(np.vstack([center, self._build_line(center, axis_index)]))
        self.optima = [center, *self._find_choice_optima(center)]
        """The predicted optimum, then that of each other choice."""

    def sample_points(self, rng: np.random.Generator) -> IntArray:
        """Return lines through the optima, and random points at every distance from the first."""
        center, *choice_optima = self.optima
        lines = [self._build_line(center, axis_index) for axis_index in range(len(center))]
        point_count = min(RANDOM_POINTS_PER_AXIS * (len(center) - 1), MAX_RANDOM_POINT_COUNT)
        radii = np.geomspace(0.1, 4, point_count)[:, None]
        columns = []
        for axis_index, (axis, line) in enumerate(zip(self._space.axes, lines, strict=True)):
            indices, center_index = line[:, axis_index], center[axis_index]
            targets = axis.coordinates[center_index] + radii * rng.standard_normal(radii.shape)
            distances = np.abs(axis.coordinates[indices] - targets)
            is_other_choice = axis.categories[indices] != axis.categories[center_index]
            distances += is_other_choice * rng.uniform(-1, 1, distances.shape)
            columns.append(indices[distances.argmin(axis=1)])
        coarse_lines = []
        for optimum in choice_optima:
            for axis_index in self._refined_indices:
                line = self._build_line(optimum, axis_index)
                stride = self._space.axes[axis_index].interval // 2
                coarse_lines.append(line[line[:, axis_index] % stride == 0])
        return np.vstack([*lines, np.column_stack(columns), *choice_optima, *coarse_lines])

    def _find_choice_optima(self, center: IntArray) -> list[IntArray]:
        """Return the best point of each choice but those of `center`, along the refined axes.

        An optimizer may need a learning rate far from that of the best one so far, even off the
        list. One that has only diverged is placed at the lowest rate.
        """
        optima = []
        for axis_index, axis in enumerate(self._space.axes if self._refined_indices else ()):
            if axis.ordered_count == len(axis.values):
                continue
            line = self._build_line(center, axis_index)
            line = line[self._predict_means(line).argsort(kind="stable")]
            labels = axis.categories[line[:, axis_index]]
            best_indices = np.sort(np.unique(labels, return_index=True)[1])
            is_other_choice = labels[best_indices] != axis.categories[center[axis_index]]
            optima += list(line[best_indices[is_other_choice]])
        return [self._descend_refined_axes(point) for point in optima[:MAX_CHOICE_COUNT]]

    def _descend_refined_axes(self, point: IntArray) -> IntArray:
        for axis_index in self._refined_indices:
            axis = self._space.axes[axis_index]
            if point[axis_index] < axis.ordered_count:
                line = self._build_line(point, axis_index)
                line = line[line[:, axis_index] < axis.ordered_count]
                is_diverging = axis.is_open_ended and self._region.has_only_failures(point[None])[0]
                point = line[0] if is_diverging else self._select_best(line)
        return point

    def _select_best(self, points: IntArray) -> IntArray:
        """Return the trainable point with the lowest posterior mean."""
        is_trainable = self._region.classify_points(points)[0]
        return points[np.where(is_trainable, self._predict_means(points), np.inf).argmin()]

    def _predict_means(self, points: IntArray) -> FloatArray:
        return self._surrogate.predict_mean(self._space.build_inputs(points))

    def _build_line(self, center: IntArray, axis_index: int) -> IntArray:
        """Return the points that differ from `center` only on one axis."""
        indices = self._space.axes[axis_index].list_candidates(
            int(center[axis_index]), self._tried_points[:, axis_index]
        )
        points = np.tile(center, (len(indices), 1))
        points[:, axis_index] = indices
        return points
