import torch
from torch import nn

from stagebench import Idea


class SpectralNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.spectral_weight = nn.Parameter(torch.randn(33, dtype=torch.cfloat))
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(torch.fft.irfft(torch.fft.rfft(x) * self.spectral_weight).relu())


class ComplexFnoIdea(Idea):
    track = "digits"

    def build(self, task, config):
        return SpectralNet()
