import torch
from torch import nn

from stagebench import Idea


class InPlaceDropout(nn.Module):
    """A layer that randomly zeroes alternate features in place, through a view."""

    def forward(self, x):
        if self.training:
            x = x.clone()
            x.view(-1)[::2] *= torch.rand(x.numel() // 2) > 0.5
        return x


class ViewInplaceDropoutIdea(Idea):
    track = "digits"

    def build(self, task, config):
        return super().build(task, config).insert(2, InPlaceDropout())
