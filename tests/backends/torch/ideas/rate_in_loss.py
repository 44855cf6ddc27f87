"""Scale a penalty on the weights by the learning rate."""

from stagebench import Idea


class RateInLoss(Idea):
    track = "digits"

    def loss(self, model, batch, config):
        penalty = sum(weight.square().sum() for weight in model.parameters())
        return super().loss(model, batch, config) + config.lr * penalty
