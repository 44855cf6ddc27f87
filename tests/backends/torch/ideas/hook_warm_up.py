"""A hook that reads the step and a hyperparameter."""

import math

from torch import nn

from stagebench import Idea


class HookWarmUp(Idea):
    track = "digits"
    space = {"limit": [0.1, 0.3]}

    def after_backward(self, model, config):
        nn.utils.clip_grad_norm_(model.parameters(), config.limit * math.sqrt(1 + config.step))
