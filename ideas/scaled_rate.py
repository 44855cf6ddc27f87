"""Scale the learning rate. A null control, with no effect once both arms are tuned."""

from typing import Any

from torch import nn

from stagebench import Config, Idea
from stagebench.idea.base import as_list


class ScaledRate(Idea):
    space = {"factor": 1.7}
    neutral = {"factor": 1.0}

    def optimizer(self, model: nn.Module, config: Config) -> Any:
        optimizers = super().optimizer(model, config)
        for parameter_group in (
            parameter_group
            for optimizer in as_list(optimizers)
            for parameter_group in optimizer.param_groups
        ):
            parameter_group["lr"] *= config.factor
        return optimizers
