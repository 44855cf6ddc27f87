"""Sample the activation's slope for each seed."""

import random

from torch import nn

from stagebench import Idea


class RandomArchitecture(Idea):
    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        model[1] = nn.LeakyReLU(random.uniform(0.1, 0.9))
        return model
