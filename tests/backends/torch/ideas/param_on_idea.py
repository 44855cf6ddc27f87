import torch
import torch.nn.functional as F
from torch import nn

from stagebench import Idea


class ParamOnIdeaIdea(Idea):
    """As in ArcFace, the loss has parameters that are optimized with the model's."""

    track = "digits"

    def build(self, task, config):
        self.auxiliary_head = nn.Linear(config.hidden, 10)
        return super().build(task, config)

    def optimizer(self, model, config):
        return torch.optim.Adam(
            [*model.parameters(), *self.auxiliary_head.parameters()], lr=config.lr
        )

    def loss(self, model, batch, config):
        hidden_state = model[:2](batch.inputs)
        return F.cross_entropy(model[2:](hidden_state), batch.targets) + F.cross_entropy(
            self.auxiliary_head(hidden_state), batch.targets
        )
