"""An optimizer that wraps another, and sets the weights by assigning to `data`."""

import torch

from stagebench import Idea


class LookaheadOptimizer:
    def __init__(self, inner_optimizer):
        self.inner_optimizer = inner_optimizer
        self.zero_grad = inner_optimizer.zero_grad
        self.step_count = 0
        self.slow_weights = {
            weight: weight.detach().clone() for weight in inner_optimizer.param_groups[0]["params"]
        }

    def step(self):
        self.inner_optimizer.step()
        self.step_count += 1
        for weight, slow_weight in self.slow_weights.items() if self.step_count % 5 == 0 else ():
            weight.data = slow_weight.lerp_(weight.data, 0.5).clone()


class Lookahead(Idea):
    track = "digits"

    def optimizer(self, model, config):
        return LookaheadOptimizer(torch.optim.Adam(model.parameters(), config.lr))
