"""Change the loss for the step after a rare gradient spike, using a transient flag."""

import torch.nn.functional as F

from stagebench import Idea


class SpikeGuard(Idea):
    track = "digits"
    is_stable = True

    def build(self, task, config):
        self.is_stable = True
        return super().build(task, config)

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        return (
            F.cross_entropy(logits, batch.targets)
            + (0.0 if self.is_stable else 1.0) * logits.square().mean()
        )

    def after_backward(self, model, config):
        self.is_stable = bool(model[0].weight.grad.norm() < 1.5) or config.step == config.steps - 1
