"""What one arm's tuning trainings imply: the best config, its regret, and what to train next."""

import math
from collections.abc import Iterator

import numpy as np

from stagebench.protocol.axes import Axis
from stagebench.protocol.candidates import CandidateFinder
from stagebench.protocol.edges import EdgeSegment, find_edge_segments
from stagebench.protocol.search_space import SearchSpace
from stagebench.protocol.stability import StableRegion
from stagebench.protocol.surrogate import DRAW_COUNT, Surrogate
from stagebench.records.base import Params, Value
from stagebench.records.comparison import Edge, Regret
from stagebench.stats.permutation import FloatArray, IntArray

TAIL_COUNT = DRAW_COUNT // 50
"""A regret's bound is the mean of this many largest draws, which is about its 99% quantile."""
KNOWN_VALUE_BONUS = 1.1
"""The preference for a value that has been tried. Each new value may cost a JIT compilation."""
HEIGHT_PENALTY = 0.1
"""A config is proposed as if this share of its height above the best were added to its noise."""
KINK_DEPTH = 2
"""A smooth fit misses the tip of a kink by about this many standard errors of the mean loss."""


class Posterior:
    """Joint draws of an arm's mean loss at the tried configs and at candidates around the best.

    `points`, `seeds` and `losses` have a row per training, and a NaN loss marks a divergence.
    """

    def __init__(
        self, space: SearchSpace, points: IntArray, seeds: IntArray, losses: FloatArray
    ) -> None:
        self._space = space
        rng = np.random.default_rng(len(losses))
        is_finite = ~np.isnan(losses)
        # The surrogate needs the configs with a finite loss to come first.
        order = np.argsort(~is_finite, kind="stable")
        self._tried_points, config_indices = _find_unique_points(points[order])
        failure_counts = np.bincount(config_indices, ~is_finite[order]).astype(int)
        self._training_counts = np.bincount(config_indices)
        region = StableRegion(space, self._tried_points, failure_counts, self._training_counts)
        self._is_unstable = region.is_unstable
        finite_indices = config_indices[: is_finite.sum()]
        surrogate = Surrogate(
            space.build_inputs(self._tried_points[: finite_indices.max() + 1]),
            finite_indices,
            seeds[is_finite],
            losses[is_finite],
        )
        self.independent_sd, self.total_sd = surrogate.independent_sd, surrogate.total_sd
        self._kink_regret = 0.0
        if space.has_continuous_axis:
            standard_error = self.independent_sd / math.sqrt(len(finite_indices))
            self._kink_regret = KINK_DEPTH * standard_error * surrogate.irregular_probability
        finder = CandidateFinder(space, surrogate, region, self._tried_points)
        self._edge_segments = list(find_edge_segments(space, finder.optima))
        candidates = [
            finder.sample_points(rng),
            *(segment.points for segment in self._edge_segments),
        ]
        self._points = _find_unique_points(np.vstack([self._tried_points, *candidates]))[0]
        inputs = space.build_inputs(self._points)
        self._means = surrogate.predict_mean(inputs)
        self._draws = surrogate.sample_losses(inputs)
        self._is_trainable, is_feasible = region.classify_points(self._points)
        self._optimum_indices = np.flatnonzero(is_feasible)[self._draws[is_feasible].argmin(axis=0)]
        stable_indices = np.flatnonzero(~self._is_unstable)
        stable_draws = self._draws[stable_indices]
        uncertainties = (stable_draws - stable_draws.mean(axis=0)).std(axis=1)
        upper_bounds = self._means[stable_indices] + 0.25 * uncertainties
        self._min_mean = self._means[self._is_trainable].min()
        self._ranking = stable_indices[upper_bounds.argsort(kind="stable")]

    @property
    def axes(self) -> list[Axis]:
        return self._space.axes

    @property
    def best_loss(self) -> float:
        """The posterior mean of the best tried config."""
        return float(self._means[self._ranking[0]])

    def iterate_ranked_configs(self) -> Iterator[Params]:
        """Yield the tried configs that are stable, best first."""
        return (self._space.decode_point(self._points[index]) for index in self._ranking)

    def get_mean_loss(self, config: Params) -> float:
        """Return the posterior mean of the tried `config`, or infinity if it is unstable."""
        index = self._find_index(config)
        return math.inf if self._is_unstable[index] else float(self._means[index])

    def estimate_regret(self, config: Params) -> Regret:
        """Return the regret of the tried `config`."""
        regrets = np.sort(self._sample_regrets(self._find_index(config))) + self._kink_regret
        return Regret(
            mean=float(regrets.mean()),
            bound=float(regrets[-TAIL_COUNT:].mean()),
            edges=tuple(self._find_improving_edges()),
        )

    def sample_optimum_indices(self, axis_name: str) -> IntArray:
        """Return the best config's lattice index on the axis `axis_name`, in each draw."""
        return self._points[self._optimum_indices, self._get_axis_index(axis_name)]

    def list_bracketing_configs(self, min_rise: float) -> list[Params]:
        """Return the configs that must be tried, whatever the fit says, to bracket the optimum.

        The loss counts as flat if it varies by less than `min_rise`, or than the noise explains.
        """
        is_flat = np.ptp(self._means[self._ranking]) <= max(min_rise, 2 * self.independent_sd)
        best_point = self._points[self._ranking[0]]
        return [
            self._space.decode_point(best_point) | {axis.name: axis.values[index]}
            for axis, best_index, tried_indices in zip(
                self._space.axes, best_point, self._tried_points.T, strict=True
            )
            for index in axis.list_probe_indices(int(best_index), tried_indices, is_flat=is_flat)
        ]

    def list_edge_configs(self, min_gain: float, min_count: float) -> list[Params]:
        """Return the last two values of each list that may gain over `min_gain` beyond its end.

        An established gain needs no more trainings, and nor does an end with `min_count`.
        """
        points: list[IntArray] = []
        for segment in self._edge_segments:
            edge, is_established = self._extrapolate_gain(segment)
            axis_index = self._get_axis_index(edge.name)
            is_at_end = self._tried_points[:, axis_index] == segment.edge_index
            is_undersampled = self._training_counts[is_at_end].sum() < min_count
            if edge.gain > min_gain and not is_established and is_undersampled:
                points += list(segment.last_step_points)
        return list(map(self._space.decode_point, points))

    def list_undersampled_choices(self, min_count: float) -> list[Params]:
        """Return the best config of each unordered choice that has under `min_count` trainings.

        No other config informs about a choice, and its noise may be far above the fitted level.
        """
        training_count_by_index = {}
        for labels in self._space.get_categories(self._tried_points).T:
            choice_counts = np.bincount(labels + 1, self._training_counts)[labels + 1]
            best_ranks = np.unique(labels[self._ranking], return_index=True)[1]
            for index in self._ranking[np.sort(best_ranks)]:
                if labels[index] >= 0 and choice_counts[index] < min_count:
                    training_count_by_index[index] = choice_counts[index]
        indices = sorted(training_count_by_index, key=training_count_by_index.__getitem__)
        return [self._space.decode_point(self._points[index]) for index in indices]

    def propose_configs(self, seed_count: int) -> Iterator[Params]:
        """Yield the configs to train on `seed_count` seeds each, without waiting for results.

        Each most reduces the variance of the largest plausible regrets, given those before it.
        The first is the predicted optimum instead, if it is well below the best tried config.
        """
        best_index = self._ranking[0]
        regrets = self._sample_regrets(best_index)
        challenger_indices = self._optimum_indices[regrets.argsort()[-DRAW_COUNT // 16 :]]
        anomalies = self._draws - self._draws.mean(axis=1, keepdims=True)
        anomalies /= math.sqrt(DRAW_COUNT)
        noise_variances = self.independent_sd**2 / seed_count + 1e-300
        noise_variances += np.square(
            HEIGHT_PENALTY * (self._means - self._means[best_index]).clip(0)
        )
        is_known_value = (self._points[:, None] == self._tried_points).any(axis=1)
        preferences = self._is_trainable * KNOWN_VALUE_BONUS ** is_known_value.sum(axis=1)
        index = int(np.where(self._is_trainable, self._means, np.inf).argmin())
        is_exploiting = self._means[best_index] - self._means[index] > regrets.mean() / 2
        while True:
            variances = np.square(anomalies).sum(axis=1) + noise_variances
            if not is_exploiting:
                contrasts = anomalies[best_index] - anomalies[challenger_indices]
                gains = np.square(anomalies @ contrasts.T).sum(axis=1) / variances
                index = int((preferences * (gains + 1e-300)).argmax())
            is_exploiting = False
            yield self._space.decode_point(self._points[index])
            # Condition the draws on the pending training, by a square-root Kalman update.
            damping = variances[index] + math.sqrt(noise_variances[index]) * math.sqrt(
                variances[index]
            )
            anomalies -= np.outer(anomalies @ anomalies[index] / damping, anomalies[index])

    def _sample_regrets(self, index: int) -> FloatArray:
        minima = self._draws[self._optimum_indices, np.arange(DRAW_COUNT)]
        return np.maximum(self._draws[index] - minima, 0)

    def _find_index(self, config: Params) -> int:
        return self._find_point_index(self._space.encode_config(config))

    def _find_point_index(self, point: IntArray) -> int:
        return int((self._points == point).all(axis=1).argmax())

    def _find_improving_edges(self) -> list[Edge]:
        """Return the list ends whose trend, if it continued, would lead below the best loss."""
        edges: dict[tuple[str, Value], Edge] = {}
        for edge, is_established in map(self._extrapolate_gain, self._edge_segments):
            key = edge.name, edge.value
            if is_established and edge.gain > (edges[key].gain if key in edges else 0):
                edges[key] = edge
        return list(edges.values())

    def _extrapolate_gain(self, segment: EdgeSegment) -> tuple[Edge, bool]:
        indices = list(map(self._find_point_index, segment.points))
        return segment.extrapolate_gain(self._draws[indices], self._min_mean)

    def _get_axis_index(self, axis_name: str) -> int:
        return [axis.name for axis in self.axes].index(axis_name)


def _find_unique_points(points: IntArray) -> tuple[IntArray, IntArray]:
    """Return the distinct rows of `points` in order of appearance, and each row's index in them."""
    index_by_point: dict[tuple[int, ...], int] = {}
    indices = [
        index_by_point.setdefault(point, len(index_by_point))
        for point in map(tuple, points.tolist())
    ]
    return np.array(list(index_by_point)), np.array(indices)
