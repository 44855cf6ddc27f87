"""Store state in `loss` that `finish` reads."""

import torch.nn.functional as F

from stagebench import Idea


class NotedForFinish(Idea):
    track = "digits"

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        self.mean_logits = logits.detach().mean(0)
        return F.cross_entropy(logits, batch.targets)

    mean_logits = 0.0

    def finish(self, model, task, config):
        model[-1].bias.data -= self.mean_logits
