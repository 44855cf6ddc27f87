"""Compute a model's predictions and score them with a track's metrics."""

import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagebench.errors import BadInput
from stagebench.tracks.base import Track
from stagebench.tracks.data import (
    Batch,
    Nested,
    Splits,
    concatenate_examples,
    list_tensors,
    map_tensors,
)

MAX_BLOCK_COUNT = 40


def get_chunk_slices(example_count: int, chunk_size: int | None) -> list[slice]:
    """Return slices of `chunk_size` rows, or a single slice if `chunk_size` is None."""
    slice_length = chunk_size or example_count
    return [slice(start, start + slice_length) for start in range(0, example_count, slice_length)]


@torch.no_grad()
def predict(
    model: nn.Module, examples: Batch, device: torch.device, chunk_size: int | None
) -> Nested:
    """Return the model's predictions for `examples`, on the CPU."""
    outputs = []
    for row_slice in get_chunk_slices(examples.size, chunk_size):
        # Copy the inputs, since `model` may modify them in place.
        output = model(
            map_tensors(
                lambda tensor: tensor.to(device, copy=True), examples.rows(row_slice).inputs
            )
        )
        outputs.append(output if device.type == "cpu" else map_tensors(Tensor.cpu, output))
    return concatenate_examples(outputs)


@torch.no_grad()
def compute_scores(track: Track, prediction: Nested, targets: Nested) -> dict[str, float]:
    metric_names = [metric.name for metric in track.metrics]
    if has_diverged(prediction):  # the accuracy of a NaN prediction would be finite
        return dict.fromkeys(metric_names, math.nan)
    return _select_scores(track.score(prediction, map_tensors(Tensor.clone, targets)), metric_names)


def compute_jackknife_scores(
    track: Track, prediction: Nested, splits: Splits, predict_examples: Callable[[Batch], Nested]
) -> dict[str, Sequence[float]]:
    """Return the leave-one-block-out scores of `prediction`.

    Blocks are contiguous, since adjacent rows are correlated.
    """
    examples, row_count, unit_count = splits.test, splits.test.size, int(splits.test_units[-1]) + 1
    block_count = min(MAX_BLOCK_COUNT, unit_count)
    block_index_by_row = splits.test_units * block_count // unit_count
    is_per_row = all(tensor.shape[:1] == (row_count,) for tensor in list_tensors(prediction))
    if is_per_row and all(metric.name in track.row_means for metric in track.metrics):
        return _compute_jackknife_means(
            track, Batch(prediction, examples.targets), block_index_by_row
        )
    scores_by_metric: dict[str, array[float]] = {
        metric.name: array("d") for metric in track.metrics
    }
    try:
        for block_index in range(block_count):
            remaining_row_indices = (block_index_by_row != block_index).nonzero().squeeze(1)
            if is_per_row:
                remaining_prediction, targets = Batch(prediction, examples.targets).rows(
                    remaining_row_indices
                )
            else:
                remaining_examples = examples.rows(remaining_row_indices)
                remaining_prediction, targets = (
                    predict_examples(remaining_examples),
                    remaining_examples.targets,
                )
            with torch.no_grad():
                for metric_name, score in _select_scores(
                    track.score(remaining_prediction, targets), scores_by_metric
                ).items():
                    scores_by_metric[metric_name].append(float(f"{score:.9g}"))
    except Exception:  # scoring requires all rows, so only seed variance is estimated
        return {}
    return dict(scores_by_metric)


def _compute_jackknife_means(
    track: Track, predictions_and_targets: Batch, block_index_by_row: Tensor
) -> dict[str, Sequence[float]]:
    """Return the leave-one-block-out means from per-block sums, scoring each block once."""
    block_sizes = block_index_by_row.bincount().numpy()
    block_bounds = itertools.pairwise([0, *block_sizes.cumsum()])
    means_by_block = [
        compute_scores(track, *predictions_and_targets.rows(slice(start, end)))
        for start, end in block_bounds
    ]
    scores_by_metric: dict[str, Sequence[float]] = {}
    for metric_name in means_by_block[0]:
        block_sums = block_sizes * [block_means[metric_name] for block_means in means_by_block]
        remaining_means = (block_sums.sum() - block_sums) / (block_sizes.sum() - block_sizes)
        scores_by_metric[metric_name] = array(
            "d", (float(f"{score:.9g}") for score in remaining_means)
        )
    return scores_by_metric


@torch.no_grad()
def compute_costly_scores(
    track: Track, model: Any, examples: Batch, costly_metric_names: Sequence[str]
) -> dict[str, float]:
    return _select_scores(
        track.evaluate(model, examples.clone(), costly_metric_names), costly_metric_names
    )


def has_diverged(prediction: Nested) -> bool:
    """Return whether `prediction` contains NaN or +inf. Models use -inf to mask a class."""
    nonempty_tensors = (tensor for tensor in list_tensors(prediction) if tensor.numel())
    # `amax` propagates NaN.
    return not all(tensor.real.amax() < math.inf for tensor in nonempty_tensors)


def _select_scores(scores: Mapping[str, Any], metric_names: Iterable[str]) -> dict[str, float]:
    for metric_name in metric_names:
        if metric_name not in scores:
            raise BadInput(f"the track declares the metric {metric_name!r} but does not score it")
    return {metric_name: float(scores[metric_name]) for metric_name in metric_names}
