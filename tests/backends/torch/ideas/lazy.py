from torch import nn

from stagebench import Idea


class LazyIdea(Idea):
    track = "digits"

    def build(self, task, config):
        return nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.LazyLinear(10))
