"""Store each seed's mask in a global variable in `build`."""

import torch
import torch.nn.functional as F

from stagebench import Idea

MASK = None


class GlobalMask(Idea):
    track = "digits"

    def build(self, task, config):
        global MASK
        MASK = torch.rand(64) > 0.3
        return super().build(task, config)

    def loss(self, model, batch, config):
        return F.cross_entropy(model(batch.inputs * MASK), batch.targets)
