"""A model that mutates its inputs in place, and masks a class with a logit of -inf."""

import math

import torch.nn.functional as F
from torch import nn

from stagebench import Idea


class InPlaceCentering(nn.Module):
    def forward(self, x):
        return x.sub_(0.3)


class LogitMask(nn.Module):
    def forward(self, x):
        return F.pad(x, (0, 1), value=-math.inf)


class InPlaceInputs(Idea):
    track = "digits"

    def build(self, task, config):
        return nn.Sequential(InPlaceCentering(), *super().build(task, config), LogitMask())
