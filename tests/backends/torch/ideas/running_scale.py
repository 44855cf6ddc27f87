"""Divide the loss by its running mean, which is stored in a buffer."""

import torch

from stagebench import Idea


class RunningScale(Idea):
    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        model.register_buffer("scale", torch.tensor(2.0))
        return model

    def loss(self, model, batch, config):
        loss = super().loss(model, batch, config)
        model.scale.mul_(0.9).add_(0.1 * loss.detach())
        return loss / model.scale.clone()
