"""A track built from a user's table. All preprocessing is fitted on the training rows only."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stagebench.records.config import Config
from stagebench.records.plan import Metric
from stagebench.records.source_code import Table
from stagebench.tracks.base import ACCURACY, Classification, Track
from stagebench.tracks.data import Splits, standardize_values
from stagebench.tracks.splitting import split_rows_by_time, split_rows_by_unit

MAX_CATEGORIES = 32
"""The number of most frequent categories that are one-hot encoded. The rest encode as zeros."""
RARE_CLASS_FRACTION = 0.2
"""A class is rare if its row count is below this fraction of the mean count per class."""


def create_table_track(table: Table) -> Track:
    assert table.columns is not None
    track = _TableTrack()
    if table.columns.classes:
        class_counts = np.bincount(table.columns.target)
        track = (
            _ImbalancedTableClassification()
            if class_counts.min() < RARE_CLASS_FRACTION * class_counts.mean()
            else _TableClassification()
        )
    track.table = table
    track.name = Path(table.path).name.removesuffix(".gz").rpartition(".")[0]
    return track


class _TableTrack(Track):
    table: Table

    def data(self, config: Config) -> Splits:
        columns = self.table.columns
        assert columns is not None
        numeric_features, category_codes, targets, unit_indices = map(
            torch.tensor, (columns.numbers, columns.categories, columns.target, columns.units)
        )
        split_function = split_rows_by_time if self.table.time else split_rows_by_unit
        split_indices = split_function(unit_indices, validation=0.2, test=0.2)
        train_indices = split_indices[0]
        is_missing = numeric_features.isnan()
        # The feature count must not depend on `train_indices`, which vary with the rotation.
        inputs = torch.cat(
            [
                standardize_values(numeric_features, numeric_features[train_indices])
                .nan_to_num(0.0)
                .float(),
                (is_missing & is_missing[train_indices].any(0))[:, is_missing.any(0)].float(),
                *(
                    _encode_one_hot(column, column[train_indices])
                    for column in category_codes.unbind(1)
                ),
            ],
            dim=1,
        )
        targets = (
            targets if columns.classes else standardize_values(targets, targets[train_indices])
        )
        splits = Splits(
            *((inputs[row_indices], targets[row_indices]) for row_indices in split_indices),
            classes=columns.classes,
        )
        splits.test_units = unit_indices[split_indices[2]].unique_consecutive(return_inverse=True)[
            1
        ]
        return splits


class _TableClassification(_TableTrack, Classification):
    pass


class _ImbalancedTableClassification(_TableClassification):
    """Imbalanced classification, scored by cross-entropy.

    A model that never predicts a rare class has near-optimal accuracy, but not optimal loss.
    """

    metrics = (Metric("cross_entropy", better="lower", scale="log", margin=0.05), ACCURACY)

    def score(self, prediction: Tensor, targets: Tensor) -> Mapping[str, Tensor | float]:
        loss = functional.cross_entropy(prediction.double(), targets).clamp(min=1e-12)
        return {**super().score(prediction, targets), "cross_entropy": loss}


def _encode_one_hot(category_codes: Tensor, train_codes: Tensor) -> Tensor:
    train_categories, category_counts = train_codes.unique(return_counts=True)
    frequency_order = category_counts.argsort(descending=True, stable=True)[:MAX_CATEGORIES]
    one_hot = (
        category_codes.unsqueeze(1)
        == train_categories[frequency_order][category_counts[frequency_order] > 1]
    ).float()
    column_count = min(
        MAX_CATEGORIES, int((category_codes.unique(return_counts=True)[1] > 1).sum())
    )
    return functional.pad(one_hot, (0, column_count - one_hot.shape[1]))
