"""Penalise negative pre-activations, so that the ReLU layer acts as an affine map."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from _relu import CLAIMS, check_shift, compute_positivity_loss, measure_affine_regime
from stagebench import Batch, Config, Idea, Task, extend, outputs_of
from stagebench.models.rollout import RolloutGRU


class ReluHead(RolloutGRU):
    layer: nn.Linear

    def predict(self, hidden_state: Tensor, state: Tensor) -> Tensor:
        return super().predict(self.layer(hidden_state).relu(), state)


class WithRelu(Idea):
    """The baseline: a GRU has no ReLU, so both arms add a ReLU layer."""

    def build(self, task: Task, config: Config) -> nn.Module:
        model = super().build(task, config)
        return extend(model, ReluHead, layer=nn.Linear(model.width, model.width))


class PositiveReLU(WithRelu):
    baseline = WithRelu
    fits = ("dynamics", "dynamics_noisy")
    space = {"penalty": [0.01, 0.1, 1.0]}
    reference = {"n_train": 1200, "n_test": 400}
    neutral = {"penalty": 0.0}
    claims = CLAIMS

    def loss(self, model: ReluHead, batch: Batch, config: Config) -> Tensor:
        with outputs_of(model, "rollout") as rollouts:
            loss = super().loss(model, batch, config)
        return loss + config.penalty * compute_positivity_loss(
            model.layer(torch.cat(rollouts[0].memories))
        )

    def measure(self, model: ReluHead, batch: Batch, config: Config) -> Mapping[str, Tensor]:
        return measure_affine_regime(
            model, batch, model.layer(torch.cat(model.rollout(batch.inputs).memories))
        )

    def check(self) -> Mapping[str, Tensor]:
        return check_shift()
