"""The test score of a constant prediction, which any model that has learned something beats."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from stagebench.backends.torch.evaluation import compute_scores
from stagebench.backends.torch.job_context import open_job_context
from stagebench.backends.torch.setup import ArmCode
from stagebench.records.base import Params, to_finite_or_none
from stagebench.tracks.data import Splits


def score_constant_prediction(
    code: ArmCode, config: Params, seeds: Sequence[int], metric_name: str
) -> float | None:
    """Return the mean score over the data of `seeds`, or None if the track cannot score it."""
    with open_job_context(code) as loaded_idea:
        try:
            scores = []
            for seed in seeds:
                splits = loaded_idea.get_splits(config, seed)
                prediction = _predict_constant(splits)
                scores.append(compute_scores(loaded_idea.track, prediction, splits.test.targets))
            return to_finite_or_none(statistics.fmean(score[metric_name] for score in scores))
        except Exception:  # the track's predictions are neither targets nor logits
            return None


def _predict_constant(splits: Splits) -> Tensor:
    """Return the training targets' mean, or the logits of their class frequencies."""
    train_targets, test_targets = splits.task.train.targets, splits.test.targets
    if train_targets.is_floating_point():
        return train_targets.mean(0).expand(test_targets.shape)
    class_count = int(max(train_targets.max(), test_targets.max())) + 1
    class_sizes = torch.bincount(train_targets.flatten(), minlength=class_count)
    return (class_sizes + 0.5).log().expand(*test_targets.shape, class_count)
