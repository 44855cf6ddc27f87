import torch
from torch import nn

from stagebench import Idea


class EmbeddingNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(17 * 64, 10, sparse=True)

    def forward(self, x):
        return self.embedding((x * 16).long() + 17 * torch.arange(64)).mean(1)


class SparseEmbeddingIdea(Idea):
    track = "digits"

    def build(self, task, config):
        return EmbeddingNet()

    def optimizer(self, model, config):
        return torch.optim.SparseAdam(model.parameters(), lr=config.lr)
