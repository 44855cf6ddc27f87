"""An optimizer that uses different weights for training and evaluation."""

import torch

from stagebench import Idea


class InterpolatingOptimizer(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})
        self.weights = self.param_groups[0]["params"]
        self.training = False
        self.step_count = 0
        self.fast_weights = [weight.detach().clone() for weight in self.weights]
        self.mean_weights = [weight.detach().clone() for weight in self.weights]

    @torch.no_grad()
    def interpolate_weights(self, fast_fraction):
        for weight, mean_weight, fast_weight in zip(
            self.weights, self.mean_weights, self.fast_weights, strict=True
        ):
            weight.copy_(mean_weight.lerp(fast_weight, fast_fraction))

    def train(self):
        self.training = True
        self.interpolate_weights(0.1)

    def eval(self):
        self.training = False
        self.interpolate_weights(0.0)

    def step(self):
        assert self.training
        self.step_count += 1
        for weight, mean_weight, fast_weight in zip(
            self.weights, self.mean_weights, self.fast_weights, strict=True
        ):
            mean_weight.lerp_(
                fast_weight.sub_(self.defaults["lr"] * weight.grad), 1 / self.step_count
            )
        self.train()


class ScheduleFree(Idea):
    track = "digits"

    def optimizer(self, model, config):
        return InterpolatingOptimizer(model.parameters(), 10 * config.lr)
