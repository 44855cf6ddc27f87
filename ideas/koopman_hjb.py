"""Add the HJB residual of a Koopman-generator critic, on a fixed dictionary, to the loss."""

import torch
from torch import Tensor, nn

from _koopman import KoopmanCritic, add_critic
from stagebench import Config, Task


def evaluate_dictionary(state: Tensor) -> Tensor:
    theta, omega = state.chunk(2, dim=-1)
    return torch.cat(
        [
            torch.ones_like(theta),
            theta,
            omega,
            theta.sin(),
            theta.cos(),
            theta * theta,
            theta * omega,
            omega * omega,
        ],
        dim=-1,
    )


class KoopmanHJB(KoopmanCritic):
    space = {"lambda_hjb": 0.001}

    def build(self, task: Task, config: Config) -> nn.Module:
        return add_critic(super().build(task, config), evaluate_dictionary, feature_count=8)
