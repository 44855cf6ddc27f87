"""The values that tuning may try for one hyperparameter, and their coordinates in the surrogate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy.special import expit, logit, wrightomega

from stagebench.records.base import Value
from stagebench.records.plan import Dimension, Range
from stagebench.records.space import is_open_ended
from stagebench.stats.permutation import FloatArray, IntArray

SUBDIVISION_COUNT = 128
"""The number of lattice steps between two listed values."""
EXTENSION_COUNT, EXTENSION_STEP = 9, math.log(3)
"""An open-ended list continues for this many steps in each direction, each a factor of 3."""
RANGE_INTERVAL_COUNT = 4
MAX_LOG_UNIT = 1.5
"""The largest length scale of the surrogate, in the natural logarithm of a value."""
PROBE_STEP_COUNTS = (2, 4)
"""The distances beyond an open-ended list, in its steps, at which a flat loss is probed."""
MAX_COARSE_VALUE_COUNT = 28
MAX_CODE_COUNT = 4
MIN_LOG_SHARE, MAX_LOG_SHARE = 1e-3, 0.1
"""A range from 0 has a logarithmic scale between these shares of its upper end."""
Transform = tuple[Callable[[Any], Any], Callable[[Any], Any]]
"""A function from values to a scale on which the loss is smooth, and its inverse."""
_LINEAR: Transform = np.asarray, np.asarray
_LOG: Transform = np.log, np.exp
_LOGIT: Transform = logit, expit


@dataclass(frozen=True)
class Axis:
    """A finite lattice of values: first the ordered values, then the unordered choices."""

    name: str
    values: Sequence[Value]
    coordinates: FloatArray
    """The position of each value, in units of the surrogate's length scale."""
    ordered_count: int
    listed_indices: Sequence[int]
    """The indices of the values that the initial design tries."""
    interval: int = 1
    """The number of lattice steps between two listed values."""
    is_open_ended: bool = False
    transform: Transform | None = None
    """The scale of a refined list whose ends are not searched beyond; otherwise None."""

    @cached_property
    def categories(self) -> IntArray:
        """A label for each value, which all ordered values share."""
        return np.maximum(np.arange(len(self.values)) - self.ordered_count, -1)

    @cached_property
    def index_by_value(self) -> dict[Value, int]:
        return {value: index for index, value in enumerate(self.values)}

    @cached_property
    def listed_bounds(self) -> tuple[int, int]:
        """The indices of the smallest and the largest listed value that is ordered."""
        ordered_indices = [index for index in self.listed_indices if index < self.ordered_count]
        return min(ordered_indices), max(ordered_indices)

    @property
    def middle_index(self) -> int:
        return self.listed_indices[(len(self.listed_indices) - 1) // 2]

    def list_candidates(self, best_index: int, tried_indices: IntArray) -> IntArray:
        """Return a coarse grid over the axis, and ever finer grids around `best_index`."""
        choices = np.arange(self.ordered_count, len(self.values))
        if not self.ordered_count:
            return choices
        low, high = self._get_search_bounds(best_index, tried_indices)
        stride = max(1, self.interval // 4)
        while high - low > stride * MAX_COARSE_VALUE_COUNT:
            stride *= 2
        indices = [*range(low + -low % stride, high + 1, stride), low, high]
        while (stride := stride // 2) and best_index < self.ordered_count:
            nearest_index = round(best_index / stride) * stride
            indices += (nearest_index - stride, nearest_index, nearest_index + stride)
        return np.unique([*np.clip(indices, low, high), *choices])

    def list_probe_indices(
        self, best_index: int, tried_indices: IntArray, *, is_flat: bool
    ) -> list[int]:
        """Return the untried values of an open-ended axis that would bracket its optimum.

        The best value needs a tried one within about a step on each side. With `is_flat`, as at
        chance level, no direction is better, so values well beyond both ends are probed instead.
        """
        if not self.is_open_ended or best_index >= self.ordered_count:
            return []
        tried_indices = tried_indices[tried_indices < self.ordered_count]
        probe_indices = []
        for edge_index, step in zip(
            self.listed_bounds, (-self.interval, self.interval), strict=True
        ):
            if is_flat:
                max_step_count = ((tried_indices - edge_index) / step).max()
                step_counts = [count for count in PROBE_STEP_COUNTS if count > max_step_count]
                probe_indices += [edge_index + step * count for count in step_counts[:1]]
            else:
                distances = (tried_indices - best_index) / step
                if not ((distances > 0) & (distances <= 1.5)).any():
                    probe_indices.append(best_index + step)
        return [index for index in probe_indices if 0 <= index < self.ordered_count]

    def extrapolate_values(self, edge_index: int, step_count: int) -> tuple[float, ...]:
        """Return `step_count` values that continue the list beyond its end at `edge_index`."""
        assert self.transform
        to_scale, from_scale = self.transform
        inner_index = edge_index + (self.interval if edge_index == 0 else -self.interval)
        edge, inner = to_scale([self.values[edge_index], self.values[inner_index]])
        positions = edge + (edge - inner) * np.arange(1, step_count + 1)
        return tuple(_round_values(from_scale, positions, abs(edge - inner) / 16))

    def _get_search_bounds(self, best_index: int, tried_indices: IntArray) -> tuple[int, int]:
        """Return the range to search. It extends past the tried values if the best is at an end."""
        if not self.is_open_ended:
            return 0, self.ordered_count - 1
        tried_indices = np.r_[tried_indices[tried_indices < self.ordered_count], self.listed_bounds]
        low, high = int(tried_indices.min()), int(tried_indices.max())
        if best_index < low + self.interval // 2:
            low -= 3 * self.interval
        if high - self.interval // 2 < best_index < self.ordered_count:
            high += 3 * self.interval
        return max(low, 0), min(high, self.ordered_count - 1)


def build_axis(name: str, dimension: Dimension, *, is_refined: bool) -> Axis:
    """Return the axis of `dimension`. With `is_refined`, a list gives only the starting points."""
    if isinstance(dimension, Range):
        return _build_range_axis(name, dimension)
    if is_refined:
        return _build_refined_axis(name, dimension)
    value_count = len(dimension)
    if _is_unordered(dimension):
        return Axis(name, dimension, np.zeros(value_count), 0, range(value_count))
    numbers = np.array(dimension, float)
    positions = np.log(numbers) if numbers.min() > 0 else np.arange(value_count)
    coordinates = positions / _get_unit(positions, is_log=numbers.min() > 0)
    return Axis(name, dimension, coordinates, value_count, range(value_count))


def _is_unordered(values: Sequence[Value]) -> bool:
    """Return whether `values` are not all numbers, or are integers that may be flags or codes."""
    value_types = set(map(type, values))
    if value_types == {int}:
        is_consecutive = np.ptp(np.array(values, float)) == len(values) - 1
        return len(values) == 2 or (bool(is_consecutive) and len(values) <= MAX_CODE_COUNT)
    return not value_types <= {int, float}


@lru_cache(maxsize=64)
def _build_range_axis(name: str, value_range: Range) -> Axis:
    low, high = value_range.low, value_range.high
    step = value_range.step or value_range.integer
    to_scale, from_scale = _LOG if value_range.log else _LINEAR
    if is_zero_based := low == 0 and not step:
        to_scale, from_scale = _build_zero_based_transform(high)
    anchors = np.linspace(to_scale(low), to_scale(high), RANGE_INTERVAL_COUNT + 1)
    positions = _subdivide_intervals(anchors, SUBDIVISION_COUNT)
    values = np.clip(_round_values(from_scale, positions, positions[1] - positions[0]), low, high)
    values[[0, -1]] = low, high
    if step:
        values = np.round(low + step * np.round((values - low) / step), 12).clip(low, high)
    lattice, indices = np.unique(values, return_inverse=True)
    return Axis(
        name,
        lattice.astype(int if value_range.integer else float).tolist(),
        to_scale(lattice) / _get_unit(anchors, is_log=value_range.log or is_zero_based),
        len(lattice),
        list(dict.fromkeys(indices[SUBDIVISION_COUNT:-1:SUBDIVISION_COUNT].tolist())),
    )


def _build_zero_based_transform(high: float) -> Transform:
    """Return the sum of a linear and a logarithmic scale for the range from 0 to `high`.

    A coefficient such as a weight decay may be best at a hundredth of `high`, and a dropout rate at
    half of it. Either scale alone would hide one of these optima.
    """
    unit, offset = MAX_LOG_SHARE * high, MIN_LOG_SHARE / MAX_LOG_SHARE
    return (
        lambda value: value / unit + offset + np.log(value / unit + offset),
        lambda position: unit * (wrightomega(position) - offset),
    )


@lru_cache(maxsize=64)
def _build_refined_axis(name: str, dimension: tuple[float, ...]) -> Axis:
    listed_values, is_open = [value for value in dimension if value], is_open_ended(name)
    # The logit resolves values near 1, such as 0.99 and 0.999, as the logarithm does near 0.
    transform = _LOG if is_open or max(listed_values) >= 1 else _LOGIT
    to_scale, from_scale = transform
    listed_positions = to_scale(listed_values)
    unit = _get_unit(listed_positions, is_log=True)
    offsets = EXTENSION_STEP * np.arange(1, EXTENSION_COUNT * is_open + 1)
    anchors = np.r_[
        listed_positions[0] - offsets[::-1], listed_positions, listed_positions[-1] + offsets
    ]
    interval = SUBDIVISION_COUNT
    while interval > 4 and interval * len(listed_values) > 16 * SUBDIVISION_COUNT:
        interval //= 2
    positions = _subdivide_intervals(anchors, interval)
    spacings = np.diff(positions)
    values = _round_values(
        from_scale, positions, np.minimum(np.r_[spacings, np.inf], np.r_[np.inf, spacings])
    )
    listed_indices = [(len(offsets) + index) * interval for index in range(len(listed_values))]
    for index, value in zip(listed_indices, listed_values, strict=True):
        values[index] = value
    ordered_count = len(values)
    if 0 in dimension:
        values.append(0.0)
        positions = np.r_[positions, listed_positions[0]]
        listed_indices.insert(0, ordered_count)
    return Axis(
        name,
        values,
        positions / (max(unit, EXTENSION_STEP) if is_open else unit),
        ordered_count,
        listed_indices,
        interval,
        is_open,
        None if is_open else transform,
    )


def _get_unit(positions: FloatArray | IntArray, *, is_log: bool) -> float:
    """Return the length scale for listed `positions`: their spacing, within limits."""
    unit = float(np.ptp(positions)) / min(max(len(positions) - 1, 2), RANGE_INTERVAL_COUNT)
    return min(unit, MAX_LOG_UNIT) if is_log else unit


def _subdivide_intervals(anchors: FloatArray, subdivision_count: int) -> FloatArray:
    step_count = (len(anchors) - 1) * subdivision_count
    return np.interp(np.arange(step_count + 1) / subdivision_count, range(len(anchors)), anchors)


def _round_values(
    from_scale: Callable[[Any], Any], positions: FloatArray, spacing: FloatArray | float
) -> list[float]:
    """Return the values at `positions`, with the fewest decimals that resolve `spacing`."""
    values = from_scale(positions)
    resolutions = np.maximum(np.abs(from_scale(positions + 0.9 * spacing) - values), 1e-300)
    decimal_counts = -np.floor(np.log10(resolutions)).astype(int)
    return list(map(round, values.tolist(), decimal_counts.tolist()))
