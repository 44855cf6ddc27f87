from torch import nn

from stagebench import Idea


class TiedNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.head = (
            nn.Linear(64, 32),
            nn.Linear(32, 64),
            nn.Linear(64, 10),
        )
        self.decoder.weight = nn.Parameter(self.encoder.weight.t())

    def forward(self, x):
        return self.head(self.decoder(self.encoder(x).relu()).relu())


class TiedTransposedIdea(Idea):
    track = "digits"

    def build(self, task, config):
        return TiedNet()
