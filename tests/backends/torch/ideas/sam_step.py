"""Sharpness-aware minimisation, implemented as a custom `train_step`."""

from torch import nn

from stagebench import Idea


class SamStep(Idea):
    track = "digits"

    def train_step(self, model, batch, optimizer, config):
        optimizer.zero_grad()
        self.loss(model, batch, config).backward()
        weights = list(model.parameters())
        gradient_norm = nn.utils.get_total_norm([weight.grad for weight in weights])
        perturbations = [0.2 * weight.grad / gradient_norm for weight in weights]
        for weight, perturbation in zip(weights, perturbations, strict=True):
            weight.data += perturbation
        optimizer.zero_grad()
        loss = self.loss(model, batch, config)
        loss.backward()
        for weight, perturbation in zip(weights, perturbations, strict=True):
            weight.data -= perturbation
        optimizer.step()
        return loss
