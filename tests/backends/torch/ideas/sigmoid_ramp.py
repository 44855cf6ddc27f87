"""Ramp up a penalty with `math.exp`, which requires `config.step` as a Python number."""

import math

import torch.nn.functional as F

from stagebench import Idea


class SigmoidRamp(Idea):
    track = "digits"

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        return (
            F.cross_entropy(logits, batch.targets)
            + math.exp(-5 * (1 - config.step / config.steps) ** 2) * logits.square().mean()
        )
