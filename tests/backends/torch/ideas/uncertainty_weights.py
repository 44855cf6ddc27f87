import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Idea


class UncertaintyWeightsIdea(Idea):
    """Kendall et al.: learn the weight of each loss term."""

    track = "digits"

    def build(self, task, config):
        self.log_var = nn.Parameter(torch.zeros(2))
        return super().build(task, config)

    def optimizer(self, model, config):
        return torch.optim.Adam([*model.parameters(), self.log_var], lr=config.lr)

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        loss_terms = torch.stack(
            [F.cross_entropy(logits, batch.targets), 0.1 * logits.square().mean()]
        )
        return (loss_terms * (-self.log_var).exp() + self.log_var).sum()
