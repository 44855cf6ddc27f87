"""One optimizer for the matrices and one for the other parameters, each with a scheduler."""

import torch

from stagebench import Idea


class TwoOptimizers(Idea):
    track = "digits"

    def optimizer(self, model, config):
        matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
        non_matrix_parameters = [
            parameter for parameter in model.parameters() if parameter.dim() != 2
        ]
        return [
            torch.optim.AdamW(matrices, config.lr),
            torch.optim.SGD(non_matrix_parameters, config.lr, 0.9),
        ]

    def schedule(self, optimizer, steps, config):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
