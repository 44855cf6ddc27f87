"""Mixup with a NumPy generator that is stored on the idea."""

import numpy as np
import torch.nn.functional as F

from stagebench import Idea


class OwnGenerator(Idea):
    track = "digits"

    def build(self, task, config):
        self.rng = np.random.default_rng(0)
        return super().build(task, config)

    def loss(self, model, batch, config):
        mixup_weight = self.rng.beta(0.4, 0.4)
        x, y = batch
        logits = model(mixup_weight * x + (1 - mixup_weight) * x.flip(0))
        return mixup_weight * F.cross_entropy(logits, y) + (1 - mixup_weight) * F.cross_entropy(
            logits, y.flip(0)
        )
