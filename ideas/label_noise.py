"""Assign a random label to half of the training examples. A negative control."""

import torch

from stagebench import Batch, Config, Idea


class LabelNoise(Idea):
    track = "digits"
    fits = ("digits", "mnist1d", "mnist1d_shuffled")
    space = {"share": 0.5}
    neutral = {"share": 0.0}

    def prepare(self, train: Batch, config: Config) -> Batch:
        train = super().prepare(train, config)
        example_count = len(train.targets)
        is_corrupted = torch.randperm(example_count) < config.share * example_count
        return Batch(
            train.inputs,
            torch.where(is_corrupted, torch.randint(10, (example_count,)), train.targets),
        )
