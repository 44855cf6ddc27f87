"""Orthogonalise the updates of the blocks' matrices. Other weights use the track's optimizer."""

from typing import Any

import torch

from stagebench import Config, Idea


class Muon(Idea):
    track = "text"
    fits = ("text",)
    learning_rates = (0.005, 0.01, 0.02, 0.04, 0.08)

    def optimizer(self, model: Any, config: Config) -> Any:
        base_optimizer = super().optimizer(model, config)
        block_matrices = [weight for weight in model.blocks.parameters() if weight.dim() == 2]
        for parameter_group in base_optimizer.param_groups:
            parameter_group["params"] = [
                weight
                for weight in parameter_group["params"]
                if not any(weight is matrix for matrix in block_matrices)
            ]
        return [torch.optim.Muon(block_matrices, lr=config.lr), base_optimizer]
