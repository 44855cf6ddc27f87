"""Increment a global step counter that is never reset."""

import torch.nn.functional as F

from stagebench import Idea

STEP = 0


class GlobalStep(Idea):
    track = "digits"

    def loss(self, model, batch, config):
        global STEP
        STEP += 1
        logits = model(batch.inputs)
        return F.cross_entropy(logits, batch.targets) + 0.1 * (STEP > 30) * logits.square().mean()
