"""An arm's configs as points: arrays with one lattice index for each hyperparameter that varies."""

import itertools
import math
from functools import cached_property

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from stagebench.protocol.axes import Axis, build_axis
from stagebench.protocol.kernel import Inputs
from stagebench.records.base import Params
from stagebench.records.plan import ArmPlan, Range
from stagebench.records.space import count_configs, get_median_config
from stagebench.stats.permutation import FloatArray, IntArray

MAX_GRID_SIZE = 24
"""The initial design tries every config of a finite space up to this size."""
MAX_REFINED_GRID_SIZE = 8


class SearchSpace:
    """The configs that tuning may try for one arm."""

    def __init__(self, arm_plan: ArmPlan) -> None:
        self._arm_plan, self._median_config = arm_plan, get_median_config(arm_plan.space)
        self.axes = [
            build_axis(name, dimension, is_refined=name in arm_plan.refined)
            for name, dimension in arm_plan.space.items()
            if count_configs({name: dimension}) > 1
        ]

    @property
    def has_continuous_axis(self) -> bool:
        return bool(self._arm_plan.refined) or any(
            isinstance(dimension, Range) for dimension in self._arm_plan.space.values()
        )

    @cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        """The Optuna distribution of each axis."""
        return {axis.name: self._build_distribution(axis) for axis in self.axes}

    def complete_config(self, params: Params) -> Params:
        """Return `params` with the hyperparameters that do not vary."""
        return self._median_config | params

    def decode_point(self, point: IntArray) -> Params:
        return self.complete_config(
            {axis.name: axis.values[index] for axis, index in zip(self.axes, point, strict=True)}
        )

    def encode_config(self, config: Params) -> IntArray:
        return np.array([axis.index_by_value[config[axis.name]] for axis in self.axes], int)

    def get_coordinates(self, points: IntArray) -> FloatArray:
        return np.column_stack([axis.coordinates[points[:, i]] for i, axis in enumerate(self.axes)])

    def get_categories(self, points: IntArray) -> IntArray:
        return np.column_stack([axis.categories[points[:, i]] for i, axis in enumerate(self.axes)])

    def build_inputs(self, points: IntArray) -> Inputs:
        return Inputs(self.get_coordinates(points), self.get_categories(points))

    def build_initial_design(self, first_pair_count: int) -> list[Params]:
        """Return a small grid in full, or else its middle with one value changed at a time.

        A finite grid is also small if it costs no more than a first look of `first_pair_count`.
        """
        listed_indices = [axis.listed_indices for axis in self.axes]
        grid_size = math.prod(map(len, listed_indices))
        max_finite_size = max(MAX_GRID_SIZE, first_pair_count)
        if grid_size <= (MAX_REFINED_GRID_SIZE if self.has_continuous_axis else max_finite_size):
            points = list(itertools.product(*listed_indices))
        else:
            middle = tuple(axis.middle_index for axis in self.axes)
            points = [
                (*middle[:axis_index], index, *middle[axis_index + 1 :])
                for axis_index, indices in enumerate(listed_indices)
                for index in indices
            ]
        return [self.decode_point(np.array(point, int)) for point in dict.fromkeys(points)]

    def _build_distribution(self, axis: Axis) -> BaseDistribution:
        dimension = self._arm_plan.space[axis.name]
        if isinstance(dimension, Range):
            if dimension.integer:
                return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
            return FloatDistribution(dimension.low, dimension.high, log=dimension.log)
        if axis.name not in self._arm_plan.refined:
            return CategoricalDistribution(dimension)
        low, high = float(min(axis.values)), float(max(axis.values))
        return FloatDistribution(low, high, log=low > 0)
