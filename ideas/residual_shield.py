"""Penalise predictions whose distance to the barrier is below the model's prediction error."""

from collections.abc import Mapping

import torch
from torch import Tensor

from _shield import check_integrator
from stagebench import Batch, Claim, Config, Idea, outputs_of
from stagebench.models.rollout import RolloutGRU
from stagebench.tracks import pendulum


def compute_barrier_and_residual(
    model: RolloutGRU, prediction: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    predicted_barrier, actual_barrier = (
        pendulum.barrier(model.scaler.denormalise(state)).amin(-1)
        for state in (prediction, targets)
    )
    return predicted_barrier, (predicted_barrier - actual_barrier).abs().detach()


class ResidualShield(Idea):
    fits = ("dynamics", "dynamics_noisy")
    space = {"kappa": [0.25, 0.5, 1.0], "weight": 1.0}
    neutral = {"weight": 0.0}
    claims = (Claim("mean_margin_shortfall", at_most=0.5, against="ratio"),)

    def loss(self, model: RolloutGRU, batch: Batch, config: Config) -> Tensor:
        with outputs_of(model) as predictions:
            loss = super().loss(model, batch, config)
        barrier, residual = compute_barrier_and_residual(model, predictions[0], batch.targets)
        hinge_loss = (config.kappa * residual - barrier).relu().square().mean()
        return loss + config.weight * hinge_loss

    def measure(self, model: RolloutGRU, batch: Batch, config: Config) -> Mapping[str, Tensor]:
        barrier, residual = compute_barrier_and_residual(model, model(batch.inputs), batch.targets)
        margin = config.kappa * residual
        return {
            "mean_margin_shortfall": (margin - barrier).relu().mean(),
            # `margin` is proportional to `residual`, so the correlation is 1 and has no claim.
            "residual_margin_correlation": torch.corrcoef(
                torch.stack([residual, margin]).flatten(1)
            )[0, 1],
        }

    def check(self) -> Mapping[str, Tensor]:
        return check_integrator()
