from torch import nn

from stagebench import Idea


class HyperInplaceIdea(Idea):
    track = "digits"
    space = {"weight": [0.01, 0.1]}

    def loss(self, model, batch, config):
        linear_layers = [layer for layer in model if isinstance(layer, nn.Linear)]
        penalty_weight = config.weight
        penalty_weight /= len(linear_layers)
        return super().loss(model, batch, config) + penalty_weight * sum(
            layer.weight.square().sum() for layer in linear_layers
        )
