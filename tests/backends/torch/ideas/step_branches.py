"""Add a loss term, weighted by epoch, at every third step of the second half of training."""

import math

import torch
import torch.nn.functional as F

from stagebench import Idea


class StepBranches(Idea):
    track = "digits"
    space = {"weight": [0.1, 0.3]}

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        loss = F.cross_entropy(logits, batch.targets)
        if config.step >= config.steps // 2 and config.step % 3 == 0:
            phase = torch.tensor(math.pi * config.step / config.steps)
            return loss + config.weight * phase.sin() * logits.square().mean() / (1 + config.epoch)
        return loss
