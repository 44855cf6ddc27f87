"""Encode time as sines and cosines at random frequencies for the MLP. A positive control."""

import math

import torch
from torch import Tensor, nn

from stagebench import Config, Idea, Task

FREQUENCY_COUNT = 64


class FourierEncoding(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(2 * math.pi * scale * torch.randn(FREQUENCY_COUNT))

    def forward(self, time: Tensor) -> Tensor:
        phase = time * self.frequencies
        return torch.cat([phase.sin(), phase.cos()], dim=-1)


class FourierFeatures(Idea):
    track = "co2"
    fits = ("co2",)
    space = {"scale": [10.0, 30.0, 100.0]}

    def build(self, task: Task, config: Config) -> nn.Module:
        remaining_layers = super().build(task, config)[1:]
        return nn.Sequential(
            FourierEncoding(config.scale),
            nn.Linear(2 * FREQUENCY_COUNT, config.hidden),
            *remaining_layers,
        )
