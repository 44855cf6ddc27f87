"""Predict the change of state, not the state. A positive control."""

from torch import Tensor, nn

from stagebench import Config, Idea, Task, extend
from stagebench.models.rollout import RolloutGRU


class Residual(RolloutGRU):
    def predict(self, hidden_state: Tensor, state: Tensor) -> Tensor:
        return state + super().predict(hidden_state, state)


class DeltaPrediction(Idea):
    fits = ("dynamics", "dynamics_noisy")

    def build(self, task: Task, config: Config) -> nn.Module:
        return extend(super().build(task, config), Residual)
