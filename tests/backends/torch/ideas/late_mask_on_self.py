import torch
import torch.nn.functional as F

from stagebench import Idea


class LateMaskOnSelfIdea(Idea):
    """Prune once at step 24 and keep the mask."""

    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        model.register_buffer("step", torch.tensor(0))
        self.mask = torch.ones(config.hidden)
        return model

    def after_backward(self, model, config):
        model.step += 1
        if model.step == 24:
            row_norms = model[0].weight.detach().norm(dim=1)
            self.mask.copy_(row_norms > row_norms.median())

    def loss(self, model, batch, config):
        return F.cross_entropy(model[2:](model[:2](batch.inputs) * self.mask), batch.targets)
