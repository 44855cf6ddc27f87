import random

import torch.nn.functional as F

from stagebench import Idea


class MiddleLayerdropIdea(Idea):
    track = "digits"
    space = {"drop": ["none", "layer", "unit"]}

    def loss(self, model, batch, config):
        hidden_state = model[:2](batch.inputs)
        if config.drop == "unit":
            hidden_state = F.dropout(hidden_state, 0.1)
        if config.drop != "layer" or random.random() > 0.5:
            hidden_state = hidden_state + model[2:4](hidden_state)
        return F.cross_entropy(model[4](hidden_state), batch.targets)
