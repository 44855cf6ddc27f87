"""Mutate a class-level list that all instances share."""

import torch.nn.functional as F

from stagebench import Idea


class ClassHistory(Idea):
    track = "digits"
    history = []

    def loss(self, model, batch, config):
        self.history.append(None)
        logits = model(batch.inputs)
        return (
            F.cross_entropy(logits, batch.targets)
            + 0.002 * len(self.history) * logits.square().mean()
        )
