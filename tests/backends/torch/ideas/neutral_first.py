"""A counter-dependent loss term that the first value of `weight` disables."""

import torch.nn.functional as F

from stagebench import Idea


class NeutralFirst(Idea):
    track = "digits"
    space = {"weight": [0.0, 0.3]}
    call_count = 0

    def loss(self, model, batch, config):
        self.call_count += 1
        logits = model(batch.inputs)
        return (
            F.cross_entropy(logits, batch.targets)
            + config.weight * (self.call_count > 40) * logits.square().mean()
        )
