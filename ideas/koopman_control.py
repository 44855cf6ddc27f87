"""A Koopman HJB critic with learned features, trained at its optimal torque and run as a policy."""

import math

import torch
from torch import Tensor, nn

from _koopman import Critic, KoopmanCritic, add_critic
from stagebench import Batch, Config, Task
from stagebench.tracks import pendulum

LEARNED_FEATURE_COUNT = 13


class FeatureMap(nn.Module):
    """The feature map (1, x, MLP(x)). Including x prevents a complete feature collapse."""

    def __init__(self) -> None:
        super().__init__()
        self.learned = nn.Sequential(
            nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, LEARNED_FEATURE_COUNT)
        )

    def forward(self, state: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(state[:, :1]), state, self.learned(state)], dim=-1)


class KoopmanControl(KoopmanCritic):
    space = {"lambda_hjb": [0.0001, 0.001, 0.01, 0.1], "hidden": [32, 64]}
    optimal = True

    def build(self, task: Task, config: Config) -> nn.Module:
        return add_critic(
            super().build(task, config), FeatureMap(), feature_count=3 + LEARNED_FEATURE_COUNT
        )

    def measure(self, model: Critic, batch: Batch, config: Config) -> dict[str, Tensor]:
        state = 0.3 * pendulum.uniform(16, 2)
        angles, costs = [], []
        for _ in range(400):
            torque = model.compute_residual(state)[1].detach()
            state = pendulum.step(state, torque, torch.randn(16, 3) if self.track.noisy else None)
            angles.append(state[:, 0])
            costs.append(pendulum.cost(state, torque))
        return super().measure(model, batch, config) | {
            "controller_return": -torch.stack(costs).sum(0).mean(),
            "bounded_fraction": (torch.stack(angles).abs() < math.pi).all(0).float().mean(),
        }
