"""Extrapolate the loss beyond the end of a list that is not searched beyond."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stagebench.protocol.axes import Axis
from stagebench.protocol.search_space import SearchSpace
from stagebench.records.comparison import Edge
from stagebench.stats.permutation import FloatArray, IntArray

STEP_COUNT = 2
MIN_SLOPE_Z_SCORE, MIN_STEP_Z_SCORE = 2, 3
"""An improvement is established if the slope at the end, or the last step, has this z-score."""
MAX_GROWTH = 4
"""The largest factor by which the extrapolated improvement grows from one step to the next."""
_QUARTER_STEPS = np.array([0, 1, 4, 8])


@dataclass(frozen=True)
class EdgeSegment:
    """The end of a list, as the points of the axis that are `_QUARTER_STEPS` inside it."""

    axis: Axis
    edge_index: int
    points: IntArray

    @property
    def last_step_points(self) -> IntArray:
        return self.points[[0, 2]]

    def extrapolate_gain(self, draws: FloatArray, min_loss: float) -> tuple[Edge, bool]:
        """Return the gain over `min_loss` beyond the end, and whether it is established.

        `draws` are the losses at `points`. If the last step gains more than the one before, as when
        a model leaves chance level, that growth is taken to continue.
        """
        slopes, last_gains = 4 * (draws[1] - draws[0]), draws[2] - draws[0]
        growth = 1
        if len(draws) == len(_QUARTER_STEPS) and (last_gain := last_gains.mean()) > 0:
            previous_gain = (draws[3] - draws[2]).mean()
            growth = max(1, last_gain / max(previous_gain, last_gain / MAX_GROWTH))
        improvement = slopes.mean() * sum(growth**step for step in range(1, STEP_COUNT + 1))
        edge = Edge(
            name=self.axis.name,
            value=self.axis.values[self.edge_index],
            next_values=self.axis.extrapolate_values(self.edge_index, STEP_COUNT),
            gain=float(min_loss - draws[0].mean() + improvement),
        )
        is_slope_clear = slopes.mean() > MIN_SLOPE_Z_SCORE * slopes.std()
        return edge, bool(is_slope_clear or last_gains.mean() > MIN_STEP_Z_SCORE * last_gains.std())


def find_edge_segments(space: SearchSpace, optima: Sequence[IntArray]) -> Iterator[EdgeSegment]:
    """Yield each end of a closed, refined list at which one of `optima` lies."""
    for optimum, (axis_index, axis) in itertools.product(optima, enumerate(space.axes)):
        if axis.transform and optimum[axis_index] < axis.ordered_count:
            step = axis.interval // 4
            offsets = _QUARTER_STEPS[step * _QUARTER_STEPS < axis.ordered_count]
            for edge_index, inward_step in zip(axis.listed_bounds, (step, -step), strict=True):
                if abs(optimum[axis_index] - edge_index) < step:
                    points = np.tile(optimum, (len(offsets), 1))
                    points[:, axis_index] = edge_index + inward_step * offsets
                    yield EdgeSegment(axis, edge_index, points)
