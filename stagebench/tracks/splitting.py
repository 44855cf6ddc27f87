"""Random row splits. On fixed data, the test fold rotates with the seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from stagebench.records.plan import TEST_ROTATION_COUNT


@dataclass
class Rotation:
    index: int
    used: bool = False
    """Whether a different `index` would have produced different splits."""


_rotation: ContextVar[Rotation | None] = ContextVar("rotation", default=None)


@contextmanager
def use_rotation(rotation_index: int) -> Iterator[Rotation]:
    """Select the test fold by `rotation_index` for the splits created in this context."""
    rotation = Rotation(rotation_index)
    token = _rotation.set(rotation)
    try:
        yield rotation
    finally:
        _rotation.reset(token)


def split_rows(row_count: int, *, validation: float, test: float) -> tuple[Tensor, ...]:
    """Return train, validation and test row indices. Only the validation rows do not rotate."""
    held_out_sizes = [round(row_count * validation), round(row_count * test)]
    train_indices, validation_indices, test_indices = torch.randperm(row_count).split(
        [row_count - sum(held_out_sizes), *held_out_sizes]
    )
    rotation = _rotation.get()
    max_fold_count = (1 - validation) / (test or 1) + 1e-9
    if rotation and max_fold_count >= 2:
        rotation.used = True
        rotation_index = rotation.index % (
            TEST_ROTATION_COUNT if max_fold_count >= TEST_ROTATION_COUNT else 2
        )
        rotating_indices = torch.cat([train_indices, test_indices])
        test_size = len(test_indices)
        test_start = max(0, len(train_indices) - rotation_index * test_size)
        train_indices = torch.cat(
            [rotating_indices[:test_start], rotating_indices[test_start + test_size :]]
        )
        test_indices = rotating_indices[test_start : test_start + test_size]
    return train_indices, validation_indices, test_indices


def split_rows_by_unit(units: Tensor, *, validation: float, test: float) -> tuple[Tensor, ...]:
    """Return train, validation and test row indices, keeping each unit's rows in one split.

    `units` holds each row's zero-based unit index. Some training rows may be dropped, so that all
    rotations have equal size and can share a stack.
    """
    unit_sizes = units.bincount()
    min_train_size = len(units)
    for rotation_index in range(TEST_ROTATION_COUNT):
        with use_rotation(rotation_index), torch.random.fork_rng(devices=()):
            train_units = split_rows(len(unit_sizes), validation=validation, test=test)[0]
            min_train_size = min(min_train_size, int(unit_sizes[train_units].sum()))
    split_indices = []
    for selected_units in split_rows(len(unit_sizes), validation=validation, test=test):
        row_ranks = torch.full_like(unit_sizes, -1).scatter(
            0, selected_units, torch.arange(len(selected_units))
        )[units]
        split_indices.append(row_ranks.argsort(stable=True)[int((row_ranks < 0).sum()) :])
    return split_indices[0][torch.randperm(len(split_indices[0]))[:min_train_size]], *split_indices[
        1:
    ]


def split_rows_by_time(units: Tensor, *, validation: float, test: float) -> tuple[Tensor, ...]:
    """Split time-sorted rows into consecutive train, validation and test indices, in that order."""
    unit_count = int(units[-1]) + 1
    split_boundaries = torch.tensor(
        [round(unit_count * (1 - validation - test)), round(unit_count * (1 - test))]
    )
    return torch.arange(len(units)).tensor_split(torch.searchsorted(units, split_boundaries))
