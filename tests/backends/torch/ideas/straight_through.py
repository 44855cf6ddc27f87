"""An autograd function with a custom backward pass."""

import torch
from torch import nn

from stagebench import Idea


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (4 * x).round() / 4

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class RoundingLayer(nn.Module):
    def forward(self, x):
        return Round.apply(x)


class StraightThrough(Idea):
    track = "digits"

    def build(self, task, config):
        return super().build(task, config).insert(2, RoundingLayer())
