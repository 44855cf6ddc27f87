"""Store past outputs in a ring buffer."""

import torch
import torch.nn.functional as F

from stagebench import Idea


class FeatureQueue(Idea):
    track = "digits"

    def build(self, task, config):
        self.queue = torch.zeros(8, 10)
        self.write_index = 0
        return super().build(task, config)

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        similarity_penalty = (logits @ self.queue.clone().T).square().mean()
        self.queue[self.write_index] = logits.detach().mean(0)
        self.write_index = (self.write_index + 1) % 8
        return F.cross_entropy(logits, batch.targets) + 0.01 * similarity_penalty
