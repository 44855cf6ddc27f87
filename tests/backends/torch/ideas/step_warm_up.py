"""A warm-up that reads `config.step` instead of a counter."""

import torch.nn.functional as F

from stagebench import Idea


class StepWarmUp(Idea):
    track = "digits"

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        return (
            F.cross_entropy(logits, batch.targets)
            + 0.1 * min(1.0, config.step / 20) * logits.square().mean()
        )
