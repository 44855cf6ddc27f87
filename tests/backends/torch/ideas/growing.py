"""Append a layer halfway through training, and add its parameters to the optimizer."""

from torch import nn

from stagebench import Idea


class Growing(Idea):
    track = "digits"

    def optimizer(self, model, config):
        self.adam = super().optimizer(model, config)
        return self.adam

    def after_backward(self, model, config):
        if config.step == config.steps // 2:
            model.append(nn.Linear(10, 10))
            self.adam.add_param_group({"params": list(model[-1].parameters())})
