import torch

from stagebench import Idea


class GradNoiseIdea(Idea):
    track = "digits"

    def after_backward(self, model, config):
        for parameter in model.parameters():
            parameter.grad += 0.01 * torch.randn_like(parameter)
