import torch
from torch import nn

from stagebench import Idea


class WindowDropoutIdea(Idea):
    """Dropout in the middle of training only."""

    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        self.dropout = nn.Dropout(0.0)
        return model.insert(2, self.dropout)

    def schedule(self, optimizer, steps, config):
        def update_dropout_rate(step):
            self.dropout.p = 0.5 if 0.3 < step / steps < 0.9 else 0.0
            return 1.0

        return torch.optim.lr_scheduler.LambdaLR(optimizer, update_dropout_rate)
